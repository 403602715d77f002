"""A client's connection: made again when it is next needed, after a login if one is demanded."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from mcpyard.core.call import Call, Outcome
from mcpyard.core.caller import Caller
from mcpyard.era.outbound.channel import HttpRefusal
from mcpyard.era.outbound.connection import ClientOptions, Connection
from mcpyard.era.questions import asking_for_urls
from mcpyard.transport.authorizing import LoginRequired
from mcpyard.transport.dialing import Destination, dial
from mcpyard.transport.supervisor import Supervisor
from mcpyard.wire.errors import ConnectionFailed
from mcpyard.wire.methods import LISTEN, WITHOUT_EFFECTS

if TYPE_CHECKING:
    from mcpyard.auth.oauth.keeper import TokenManager
    from mcpyard.auth.oauth.options import OAuth

T = TypeVar("T")


class ClientConnection(Supervisor):
    def __init__(
        self,
        target: Destination,
        options: ClientOptions,
        cache: Path | None,
        auth: "OAuth | None",
        on_login: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__(target.name)
        self._token_manager: TokenManager | None = None
        if auth:
            from mcpyard.auth.oauth.attaching import token_manager_of

            self._token_manager = token_manager_of(target, auth)
            target = replace(target, authorizer=self._token_manager)
        self.is_open = False
        self.latest: Connection | None = None  # It still says what the server was like.
        self._dial = partial(dial, target, options, cache)
        self._on_login = on_login

    async def open(self) -> None:
        self.is_open = True
        self._fire("reopen")
        try:
            await self._logging_in(self.connected)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self.is_open = False
        if self._token_manager:
            await self._token_manager.abandon()
        await self.stop("close")

    async def __call__(self, call: Call) -> Outcome:
        send = partial(asking_for_urls, self.send, call)
        # No browser opens for background work.
        return await (
            self._logging_in(send) if self._token_manager and call.method != LISTEN else send()
        )

    async def _logging_in(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A person logs in between attempts, so that no timeout runs meanwhile."""
        answered: set[int] = set()  # Once for a token, and once for its scopes.
        while True:
            try:
                return await attempt()
            except LoginRequired as demand:
                if not self._token_manager or demand.status in answered or not self.is_open:
                    raise
                answered.add(demand.status)
                await self._token_manager.answer(demand)
                self._on_login()

    async def connected(self, caller: Caller | None = None) -> Connection:
        if not self.is_open:
            reason = "The client is not connected. Use it inside `async with Client(…) as client`."
            raise ConnectionFailed(reason, sent=False)
        return await super().connected(caller)

    def _why_closed(self) -> str:
        return "The client was closed while it was connecting."

    def _may_resend(self, call: Call, error: ConnectionFailed, connection: Connection) -> bool:
        is_harmless = not error.sent or (call.method in WITHOUT_EFFECTS and call.state is None)
        is_denied = isinstance(error, HttpRefusal) and error.status in (401, 403)
        return is_harmless and self.is_open and not is_denied

    async def _run(self) -> None:
        connection = self.latest = await self._dial()
        try:
            self._become_ready(connection)
            raise await asyncio.shield(connection.link.ended)
        finally:
            await connection.close()
