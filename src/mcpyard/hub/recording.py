"""Making the record of each exchange, and handing it to whoever listens."""

import asyncio
import itertools
import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from time import perf_counter, time

from mcpyard.core.call import Call, Emit, Handler, InputRequired, Outcome, Result
from mcpyard.core.exchange import Event, Exchange
from mcpyard.core.masking import Masker
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import Fields, RawFields, field, plain
from mcpyard.wire.methods import LOG, PROGRESS

log = logging.getLogger("mcpyard")


class Recorder:
    """Listeners run on the call path, so they only take note, and do their work later."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self.on_begin: list[Callable[[Exchange], None]] = []
        self.on_end: list[Callable[[Exchange], None]] = []
        self.on_event: list[Callable[[Event], None]] = []
        self.before_forwarding: list[Callable[[Exchange], Awaitable[None]]] = []
        """Each sees `forwarded` and may change its `meta`. One that raises stops the call."""
        self._prefix = os.urandom(6).hex()
        self._numbers = itertools.count(1)

    async def record(self, handler: Handler, call: Call) -> Outcome:
        number, emit = next(self._numbers), call.emit
        exchange = call.exchange = Exchange(
            call, f"{self._prefix}-{number}", time(), perf_counter()
        )
        try:
            for listener in self.on_begin:
                listener(exchange)
            call.emit = partial(self._emit, emit)
            outcome = await handler(call)
            if isinstance(outcome, dict) and ("isError" in outcome or "taskId" in outcome):
                outcome = self._masker.known_in(outcome) if _is_failure(outcome) else outcome
            exchange.outcome = outcome
        except MCPError as error:
            exchange.outcome = self._masker.clean(error)
            raise
        except Exception as error:
            exchange.outcome = MCPError(f"Unexpected {type(error).__name__}.")
            raise
        finally:
            call.emit = emit
            call.exchange = None  # A cycle would leave each record to the garbage collector.
            if exchange.continues:
                exchange.continues.add_done_callback(lambda task: self._end_late(exchange, task))
            else:
                self._end(exchange)
        return outcome

    def _emit(self, emit: Emit, method: str, params: Fields) -> None:
        emit(method, self._masker.known_in(params) if method in (LOG, PROGRESS) else params)

    def announce(self, event: Event) -> None:
        for listener in self.on_event:
            listener(event)

    def _end_late(self, exchange: Exchange, task: asyncio.Task[Outcome | MCPError]) -> None:
        failed = task.cancelled() or task.exception()
        exchange.outcome, exchange.continues = None if failed else task.result(), None
        self._end(exchange)

    def _end(self, exchange: Exchange) -> None:
        exchange.seconds = perf_counter() - exchange.tick
        outcome = exchange.outcome
        if exchange.forwarded:
            exchange.forwarded.exchange = None
        if outcome is None:
            exchange.verdict = "cancelled"
        elif isinstance(outcome, InputRequired):
            exchange.verdict = "asked"
        elif isinstance(outcome, MCPError):
            exchange.verdict = "failed" if exchange.forwarded else "refused"
            outcome.__traceback__ = None  # It would keep every frame of the call alive.
        elif "isError" in outcome and plain(outcome["isError"]) is True:
            exchange.verdict = "error" if exchange.forwarded else "refused"
        else:
            exchange.verdict = "ok"
        for listener in self.on_end:
            try:
                listener(exchange)
            except Exception:
                log.exception("Unexpected error while recording a call.")


def _is_failure(result: Result) -> bool:
    """Any other result is the user's data, which masking would corrupt."""
    with suppress(MCPError):
        if "taskId" not in result:
            return field(result, "isError", bool, False)
        return "result" not in result or _is_failure(field(result, "result", RawFields, {}))
    return False
