"""`/metrics`."""

from mcpyard.core.call import Identity
from mcpyard.transport.http.asgi import Refused, Request
from mcpyard.web.station import Station


async def serve_metrics(station: Station, request: Request, identity: Identity) -> None:
    raise Refused(404, "There are no metrics.")
