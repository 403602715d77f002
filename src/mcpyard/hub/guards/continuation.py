"""What the hub needs to know about a request when its next round comes, sealed to its caller."""

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.call import Call
from mcpyard.core.sealing import Sealer
from mcpyard.core.stamps import unstamped
from mcpyard.wire.fields import Fields, encode


class Ticket(Struct, array_like=True):
    """Good for one use of one approval."""

    id: str
    claimant: str


class Continuation(Struct, omit_defaults=True):
    exchange: str
    round: int
    server: str
    state: str | None = None  # The server's own.
    asking: Ticket | None = None  # The hub asked for approval, and the server has seen nothing.
    approved: Ticket | None = None
    answers: dict[str, Fields] = {}  # Those that the hub gave in the client's place.

    def sealed(self, sealer: Sealer, call: Call, lifetime: float) -> str:
        return sealer.seal(encode(self), call, lifetime)


_decode = msgspec.json.Decoder(Continuation).decode


def continuation_of(call: Call, sealer: Sealer) -> Continuation | None:
    if call.state is None:
        return None
    continuation = _decode(sealer.open(replace(call, state=unstamped(call.state))))
    if call.exchange:
        call.exchange.id, call.exchange.round = continuation.exchange, continuation.round + 1
    return continuation
