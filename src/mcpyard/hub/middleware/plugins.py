"""Stage: the user's own middleware, held to what it may change. One that fails denies the call."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from mcpyard.core.background import Background
from mcpyard.core.call import Call, Handler, InputRequired, Middleware, Outcome, Result
from mcpyard.core.parking import LiveCall, Parking
from mcpyard.core.questions import finish_task, is_task
from mcpyard.hub.middleware.record import exchange_of
from mcpyard.hub.policy import Refusal
from mcpyard.hub.router import Route, route_of
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import as_raw, plain

log = logging.getLogger("mcpyard")


class Plugin(Struct, frozen=True):
    label: str
    middleware: Middleware


class Plugins:
    """A `Middleware`. Those that a program gave come first, and then those of the file."""

    def __init__(self, given: Sequence[Middleware]) -> None:
        self._given = [
            Plugin(getattr(each, "__name__", type(each).__name__), each) for each in given
        ]
        self._loaded: list[Plugin] = []
        self._next: tuple[list[Plugin], Handler] | None = None
        self._tasks = Parking()
        self._following = Background()

    def __call__(self, inner: Handler) -> Handler:
        self._inner = inner
        self._rest: Handler = self._pass_on
        self._first = _chain(self._given, lambda call: self._rest(call))
        return self._handle

    def prepare(self, loaded: list[Plugin]) -> None:
        """If they are the same as before, they keep whatever state they have built up."""
        self._next = loaded, self._rest if loaded == self._loaded else _chain(loaded, self._pass_on)

    def commit(self) -> None:
        if self._next:
            (self._loaded, self._rest), self._next = self._next, None

    async def close(self) -> None:
        self._tasks.close()
        await self._following.close()

    def _handle(self, call: Call) -> Awaitable[Outcome]:
        return self._through_plugins(call) if self._given or self._loaded else self._inner(call)

    async def _through_plugins(self, call: Call) -> Outcome:
        outcome = await self._first(replace(call, params=dict(call.params)))
        return outcome if isinstance(outcome, InputRequired) else dict(outcome)

    async def _pass_on(self, call: Call) -> Outcome:
        """What the innermost plug-in calls. It gets plain JSON values back."""
        route = route_of(call)
        if call.method != route.method or any(call.param(k) != v for k, v in route.naming.items()):
            raise ValueError("Middleware may change a call's arguments, but not what it is for.")
        if route.kept and "task" in route.kept:
            outcome = await self._tasks.resume(replace(call, state=route.kept["task"]))
        else:
            outcome = await self._inner(call)
            if isinstance(outcome, InputRequired):
                return outcome
            if is_task(outcome):
                outcome = await self._follow(route, call, outcome)
        if isinstance(outcome, InputRequired):
            return replace(outcome, state=None, kept={"task": outcome.state})
        result: Result = plain(outcome)
        return result

    async def _follow(self, route: Route, call: Call, task: Result) -> Outcome:
        """A client that polled for the result itself would get it past the plug-ins."""

        def poll(request: Call) -> Awaitable[Outcome]:
            target = replace(route, method=request.method, offer=None, rules=None, kept=None)
            return self._inner(replace(request, target=target, exchange=exchange_of(live.call)))

        async def follow() -> None:
            try:
                live.settle(await finish_task(poll, call, task, live.ask))
            except MCPError as error:
                live.settle(error)

        work: asyncio.Task[None] = self._following.spawn(follow())
        live = LiveCall(call, work.cancel)
        self._tasks.timeout = route.upstream.question_timeout
        return await self._tasks.attend(live)


def applied(plugin: Plugin, inner: Handler) -> Handler:
    handler = plugin.middleware(inner)
    if inspect.iscoroutine(handler):
        handler.close()
    if not callable(handler):
        remedy = "must be a plain function that takes a handler and returns one"
        raise TypeError(f"{plugin.label} {remedy}.")
    return handler


def _chain(plugins: list[Plugin], inner: Handler) -> Handler:
    for plugin in reversed(plugins):
        inner = partial(_guarded, plugin.label, applied(plugin, inner))
    return inner


async def _guarded(label: str, handler: Handler, call: Call) -> Outcome:
    try:
        outcome = await handler(call)
        if isinstance(outcome, InputRequired):
            return outcome
        if isinstance(outcome, Struct):  # Such as a `ToolResult`.
            outcome = plain(outcome)
        if not isinstance(outcome, dict):
            raise TypeError(f"It returned {type(outcome).__name__}, and not the call's result.")
        as_raw(outcome)  # It must be JSON.
    except MCPError:
        raise
    except (Exception, SystemExit):
        log.exception("The middleware %s failed.", label)
        has_run = exchange_of(call).forwarded is not None
        effect = "its result is withheld. It has run" if has_run else "the call is denied"
        raise Refusal(f"The hub's middleware failed, so {effect}. See the hub's log.") from None
    return outcome
