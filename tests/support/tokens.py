"""Named tokens for a running hub."""

from tests.support.wire import Http


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def new_token(hub, name, **keys):
    """`keys` are `bundles` (leave it out for everything), `admin` and `expires`."""
    with Http(f"{hub.origin}/api/tokens") as http:
        response = http.post({"name": name, **keys})
        reply = response.json()
    assert response.status == 200, reply
    return reply["token"]


def revoke(hub, name):
    with Http(f"{hub.origin}/api/tokens/{name}") as http:
        assert http.send("DELETE").status == 200
