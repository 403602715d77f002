"""A connection that comes back by itself, and never repeats a call that may have had effects."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from mcpyard.core.call import Call, Outcome
from mcpyard.era.outbound.channel import HttpRefusal
from mcpyard.era.outbound.connection import Connection, Introduction
from mcpyard.era.questions import asking_for_urls
from mcpyard.transport.authorizing import LoginRequired
from mcpyard.transport.dialing import Target, dial
from mcpyard.wire.errors import ConnectionFailed
from mcpyard.wire.methods import LISTEN, WITHOUT_EFFECTS

if TYPE_CHECKING:
    from mcpyard.auth.oauth.keeper import Keeper
    from mcpyard.auth.oauth.options import OAuth

T = TypeVar("T")


class Redialing:
    def __init__(
        self,
        target: Target,
        introduction: Introduction,
        cache: Path | None,
        auth: "OAuth | None",
        on_login: Callable[[], None] = lambda: None,
    ) -> None:
        self._keeper: Keeper | None = None
        if auth:
            from mcpyard.auth.oauth.attaching import keeper_of

            self._keeper = keeper_of(target, auth)
            target = replace(target, authorizer=self._keeper)
        self.is_open = False
        self.current: Connection | None = None
        self._target = target
        self._introduction = introduction
        self._cache = cache
        self._on_login = on_login
        self._dialing: asyncio.Task[Connection | ConnectionFailed] | None = None

    async def open(self) -> None:
        self.is_open = True
        try:
            await self._logging_in(self.connection)
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self.is_open = False
        if self._keeper:
            await self._keeper.abandon()
        if dialing := self._dialing:
            dialing.cancel()
            await asyncio.wait([dialing])
        if self.current:
            await self.current.close()

    async def __call__(self, call: Call) -> Outcome:
        if self._keeper and call.method != LISTEN:  # No browser opens for background work.
            return await self._logging_in(partial(self._send, call))
        return await self._send(call)

    async def _logging_in(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """A person logs in between attempts, so that no timeout runs meanwhile."""
        answered: set[int] = set()  # Once for a token, and once for its scopes.
        while True:
            try:
                return await attempt()
            except LoginRequired as demand:
                if not self._keeper or demand.status in answered or not self.is_open:
                    raise
                answered.add(demand.status)
                await self._keeper.answer(demand)
                self._on_login()

    async def _send(self, call: Call) -> Outcome:
        connection = await self.connection()
        try:
            return await asking_for_urls(connection, call)
        except ConnectionFailed as error:
            harmless = not error.sent or (call.method in WITHOUT_EFFECTS and call.state is None)
            is_denied = isinstance(error, HttpRefusal) and error.status in (401, 403)
            if is_denied or not (harmless and self.is_open):
                raise
        return await asking_for_urls(await self.connection(), call)

    async def connection(self) -> Connection:
        if not self.is_open:
            reason = "The client is not connected. Use it inside `async with Client(…) as client`."
            raise ConnectionFailed(reason, sent=False)
        if self.current and not self.current.link.ended.done():
            return self.current
        # One task dials for all callers, so that none of them can cancel it for the others.
        if self._dialing is None or self._dialing.done():
            self._dialing = asyncio.create_task(self._dial())
        dialing = self._dialing
        await asyncio.wait([dialing])
        if dialing.cancelled():
            raise ConnectionFailed("The client was closed while it was connecting.", sent=False)
        if isinstance(outcome := dialing.result(), ConnectionFailed):
            raise outcome
        return outcome

    async def _dial(self) -> Connection | ConnectionFailed:
        if self.current:
            await self.current.close()
        try:
            self.current = await dial(self._target, self._introduction, self._cache)
        except ConnectionFailed as error:
            return error
        return self.current
