"""Where an issuer publishes its metadata, for those who check its tokens and those who get them."""


def metadata_places(origin: str, path: str) -> list[str]:
    """In the order to try: RFC 8414, then both forms of OpenID Connect. `path` ends in no slash."""
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    return list(dict.fromkeys(places))
