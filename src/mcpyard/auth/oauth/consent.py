"""The authorization code flow, in which a person agrees in their browser."""

import asyncio
import base64
import hashlib
import inspect
import secrets
from typing import Any
from urllib.parse import quote, urlencode

from yarl import URL

from mcpyard.auth.oauth import issuing
from mcpyard.auth.oauth.browser import show_link
from mcpyard.auth.oauth.landing import RedirectListener, listen_for_redirect
from mcpyard.auth.oauth.options import OAuth, is_local_redirect
from mcpyard.auth.oauth.records import Authority, Login, Metadata
from mcpyard.wire.errors import MCPError

_PATIENCE_MINUTES = 15
_OFFLINE = "offline_access"


async def ask_consent(options: OAuth, authority: Authority, scopes: list[str]) -> Login:
    metadata = authority.metadata
    if not metadata.authorization_endpoint:
        raise MCPError("The issuer lets no person log in. Use the grant client_credentials.")
    if "S256" not in (metadata.code_challenge_methods_supported or ()):
        raise MCPError("The issuer does not offer PKCE with S256, without which a login is unsafe.")
    endpoint = issuing.ssrf_guard_of(authority).checked(metadata.authorization_endpoint)
    # Alone, this scope would take the place of those that the issuer grants by default.
    if scopes and not options.scopes and _OFFLINE in (metadata.scopes_supported or ()):
        scopes = list(dict.fromkeys([*scopes, _OFFLINE]))
    verifier = secrets.token_urlsafe(48)
    async with listen_for_redirect(options.redirect_uri) as redirect:
        client = issuing.known_client(options, authority)
        # An earlier registration may be forgotten, or held to another port or to fewer scopes, and
        # the issuer would tell only the browser.
        client = client or await issuing.register(authority, redirect.uri, scopes)
        digest = hashlib.sha256(verifier.encode()).digest()
        request = {
            "response_type": "code",
            "client_id": client.client_id,
            "redirect_uri": redirect.uri,
            "state": redirect.state,
            "code_challenge": base64.urlsafe_b64encode(digest).rstrip(b"=").decode(),
            "code_challenge_method": "S256",
            "resource": authority.resource,
        }
        if scopes:
            request["scope"] = " ".join(scopes)
        if _OFFLINE in scopes:
            request["prompt"] = "consent"  # OpenID Connect ignores that scope otherwise.
        query = urlencode({**endpoint.query, **request}, quote_via=quote)
        link = f"{endpoint.with_query(None).with_fragment(None)}?{query}"
        answer = await _answer(options, link, redirect)
    return await issuing.with_tokens(
        Login(authority, client, scopes),
        options,
        "authorization_code",
        code=_code(answer, metadata),
        code_verifier=verifier,
        redirect_uri=redirect.uri,
    )


async def _answer(options: OAuth, link: str, redirect: RedirectListener) -> dict[str, str]:
    """From the browser or from the callback, whichever has it first."""

    async def ask() -> None:
        said = (options.on_login or show_link)(link)
        landed = await said if inspect.isawaitable(said) else said
        if isinstance(landed, str) and not _takes(redirect, landed):
            raise MCPError("That address is not the answer to this login. Log in again.")
        if not (redirect.answer.done() or is_local_redirect(redirect.uri)):
            raise MCPError(
                f"Nothing here listens at {redirect.uri}, so its full URL must be given."
            )

    asking = asyncio.create_task(ask())
    try:
        async with asyncio.timeout(60 * _PATIENCE_MINUTES):
            either: list[asyncio.Future[Any]] = [asking, redirect.answer]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not redirect.answer.done():
                asking.result()
            return await redirect.answer
    except TimeoutError:
        raise MCPError(f"Nobody logged in within {_PATIENCE_MINUTES} minutes.") from None
    finally:
        asking.cancel()
        await asyncio.gather(asking, return_exceptions=True)


def _takes(redirect: RedirectListener, text: str) -> bool:
    try:
        return redirect.take(URL(text.strip()))
    except ValueError:
        return False


def _code(answer: dict[str, str], metadata: Metadata) -> str:
    """Not even an error is believed from another issuer (RFC 9207)."""
    is_checked = "iss" in answer or metadata.authorization_response_iss_parameter_supported
    if is_checked and answer.get("iss") != metadata.issuer:
        raise MCPError("The answer does not name the issuer that was asked, so it is not used.")
    if "error" in answer or not answer.get("code"):
        said = f"{answer.get('error', 'no code came')} {answer.get('error_description', '')}"
        raise MCPError(f"The login was refused: {issuing.one_line(said)}.")
    return answer["code"]
