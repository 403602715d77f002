"""`/metrics`."""

import asyncio

from mcpyard.app.runtime import Runtime
from mcpyard.config.model import Config
from mcpyard.core.caller import Identity
from mcpyard.hub.catalogue.bundles import Selection
from mcpyard.hub.catalogue.patterns import Spellings
from mcpyard.hub.rules import Policy
from mcpyard.monitor.statistics import OTHER, Tallies
from mcpyard.transport.http.asgi import HttpError, Request


async def serve_metrics(hub: Runtime, request: Request, identity: Identity) -> None:
    from mcpyard.monitor.metrics import Metrics

    if request.scope["method"] not in ("GET", "HEAD"):
        raise HttpError(405, "Metrics are read with GET.", headers=[(b"allow", b"GET, HEAD")])
    tallies = hub.monitor.statistics.totals()
    if not identity.admin:
        tallies = _seen_by(identity, hub.config, tallies)
    metrics = Metrics(tallies, hub.dispatcher.statuses() if identity.granted is None else None)
    body, kind = await asyncio.to_thread(metrics.render, request.headers.get("accept", ""))
    headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
    await request.send({"type": "http.response.start", "status": 200, "headers": headers})
    await request.send({"type": "http.response.body", "body": body})


def _seen_by(identity: Identity, config: Config, tallies: Tallies) -> Tallies:
    """Those of the tools and prompts that it would be offered."""
    selection = None if identity.granted is None else Selection(identity.granted, config)
    policy = Policy(config, identity.principal)

    def is_offered(server: str, name: str) -> bool:
        if name in ("", OTHER):
            return selection is None
        spellings = Spellings.of_name(name)
        matched_rules = policy.matched_rules(server, spellings)
        is_denied = matched_rules is not None and matched_rules.always_denies
        return not is_denied and (selection is None or selection.has(server, spellings))

    return {series: tally for series, tally in tallies.items() if is_offered(*series[1:])}
