"""Stage: in strict mode, forward nothing until its record is in the database."""

from collections.abc import Awaitable, Callable

from mcpyard.core.call import Call, Handler, Outcome


def strict_audit(inner: Handler, commit: Callable[[Call], Awaitable[None] | None]) -> Handler:
    """`commit` gives None if there is nothing to wait for."""

    async def after(committed: Awaitable[None], call: Call) -> Outcome:
        await committed
        return await inner(call)

    def handle(call: Call) -> Awaitable[Outcome]:
        committed = commit(call)
        return after(committed, call) if committed else inner(call)

    return handle
