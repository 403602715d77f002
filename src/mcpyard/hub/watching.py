"""A client's listen call, fed from the hub's own changes and from the servers that it watches."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from mcpyard.core.call import Call, Emit, Result
from mcpyard.core.subscriptions import MAX_WATCHED, Interests, Subscription, keep_listening
from mcpyard.hub.upstream.supervisor import Upstream
from mcpyard.hub.workspace import BundleEndpoint
from mcpyard.wire.errors import ConnectionFailed, MCPError
from mcpyard.wire.fields import Fields, required
from mcpyard.wire.methods import ACKNOWLEDGED, LISTEN, RESOURCE_UPDATED

_SUBSCRIBE_SECONDS = 30


async def listen(endpoint: BundleEndpoint, call: Call) -> Result:
    """Servers are subscribed to first, so that the acknowledgement is true when it is sent."""
    wanted = Interests.of(call.params)
    relay = _Relay(call.emit)
    # Each own URI, with its public one.
    spellings: dict[tuple[Upstream, bool], dict[str, str]] = {}
    for uri in wanted.uris:
        for upstream, own_uri in (await endpoint.locate(uri))[:1]:
            if endpoint.view.has_resource(upstream.key, own_uri):
                spellings.setdefault((upstream, own_uri != uri), {})[own_uri] = uri
    subscriptions: list[tuple[Subscription, dict[str, str]]] = []
    try:
        for (upstream, qualified), uris in spellings.items():
            respell = partial(_public_uri, endpoint, upstream.key, qualified)
            params = Interests(uris=tuple(uris)).as_params()
            inner = Call(LISTEN, params, call.caller, None, partial(relay.updated, respell))
            subscriptions.append(
                (Subscription(partial(_watch, endpoint, upstream.key), inner), uris)
            )
        accepted: set[str | None] = set()
        for subscription, uris in subscriptions:
            accepted.update(map(uris.get, await _accepted_uris(subscription)))
        granted = Interests(wanted.changes, tuple(uri for uri in wanted.uris if uri in accepted))
        return await endpoint.broadcast.serve(replace(call, emit=relay.emit), granted)
    finally:
        for subscription, _ in subscriptions:
            subscription.cancel()


async def _watch(endpoint: BundleEndpoint, key: str, call: Call) -> Result:
    """By the server's key, so that it outlasts the server being switched off and on again."""

    async def watch_current(attempt: Call) -> Result:
        if key not in endpoint.workspace.upstreams:
            raise ConnectionFailed(f"{key} is no longer configured.", sent=False)
        return await endpoint.workspace.upstreams[key].watch(attempt)

    return await keep_listening(watch_current, call, lambda: True)


def _public_uri(endpoint: BundleEndpoint, key: str, qualified: bool, uri: str) -> str | None:
    """None if it is not shown: rules may have changed, or it may lie inside what is watched."""
    view = endpoint.view
    if key not in view.markers or not view.has_resource(key, uri):
        return None
    return view.catalogue.qualified(uri, key) if qualified else uri


async def _accepted_uris(subscription: Subscription) -> tuple[str, ...]:
    try:
        async with asyncio.timeout(_SUBSCRIBE_SECONDS):
            return (await subscription.accepted()).uris
    except (MCPError, TimeoutError):
        return ()


class _Relay:
    """Holds updates back until the acknowledgement has gone out."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._early: dict[str, Fields] | None = {}

    def emit(self, method: str, params: Fields) -> None:
        self._emit(method, params)
        if method == ACKNOWLEDGED and self._early is not None:
            early, self._early = self._early, None
            for update in early.values():
                self._emit(RESOURCE_UPDATED, update)

    def updated(self, respell: Callable[[str], str | None], method: str, params: Fields) -> None:
        if method != RESOURCE_UPDATED:
            return
        uri = respell(required(params, "uri", str))
        if uri is None:
            return
        if self._early is None:
            self._emit(method, {**params, "uri": uri})
        elif len(self._early) < MAX_WATCHED:
            self._early[uri] = {**params, "uri": uri}
