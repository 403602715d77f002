"""Stage: ask a stateless client for its roots, where they decide how a call is served.

A client with a session has been asked already, and says when they change. A stateless one says
nothing, so it is asked at each call that depends on them.
"""

import base64
from collections.abc import Awaitable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from mcpyard.core.call import Call, Handler, InputRequired, Outcome, Question, Roots
from mcpyard.core.questions import supports
from mcpyard.core.sealing import invalid_state
from mcpyard.hub.dispatcher import Dispatcher
from mcpyard.wire import methods
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode, field
from mcpyard.wire.types import Root

_QUESTION_KEY = "mcpyard-roots"
_MARK = "~roots~"
_NAMED = {methods.CALL_TOOL: methods.TOOLS, methods.GET_PROMPT: methods.PROMPTS}


class RootsFirst:
    def __init__(self, inner: Handler, dispatcher: Dispatcher) -> None:
        self._inner = inner
        self._dispatcher = dispatcher

    def __call__(self, call: Call) -> Awaitable[Outcome]:
        caller = call.caller
        is_open = caller.roots is None and caller.identity.local and not caller.has_session
        if is_open and call.method in methods.MAY_ASK and supports(caller, "roots"):
            return self._ask(call)
        return self._inner(call)

    async def _ask(self, call: Call) -> Outcome:
        answer = (call.answers or {}).get(_QUESTION_KEY)
        if call.state and _MARK in call.state:
            state, _, packed = call.state.rpartition(_MARK)
            return await self._with(_unpacked(packed), replace(call, state=state))
        if call.state is None and isinstance(answer, dict):
            roots = tuple((root.uri, root.name) for root in field(answer, "roots", list[Root], []))
            return await self._with(roots, replace(call, answers=None))
        with suppress(MCPError):  # The later stages meet it too, and record it.
            if call.state is None and await self._depends_on_roots(call):
                return InputRequired({_QUESTION_KEY: Question(methods.LIST_ROOTS)})
        return await self._inner(call)

    async def _with(self, roots: Roots, call: Call) -> Outcome:
        """Later rounds must find the same process. The client gives the roots, so no seal."""
        outcome = await self._inner(replace(call, caller=replace(call.caller, roots=roots)))
        if isinstance(outcome, InputRequired) and outcome.state is not None:
            packed = base64.urlsafe_b64encode(encode(roots)).decode()
            return replace(outcome, state=outcome.state + _MARK + packed)
        return outcome

    async def _depends_on_roots(self, call: Call) -> bool:
        if call.caller.identity.project is None and not self._dispatcher.has_project:
            return True  # Nothing else says where the client works.
        endpoint, kind = await self._dispatcher.endpoint(call.caller), _NAMED.get(call.method)
        found = kind and endpoint.view.offers[kind].find(field(call.params, "name", str, ""))
        if kind and not found:
            await endpoint.settle(kind)
            found = endpoint.view.offers[kind].find(field(call.params, "name", str, ""))
        servers = [found[0].key] if found else endpoint.view.servers
        for upstream in [endpoint.workspace.upstreams[server] for server in servers]:
            if upstream.entry.roots or upstream.entry.shared:
                continue
            if upstream.connection and not upstream.used:  # It may be about to ask.
                await upstream.connection.roots_settled()
            if upstream.listing and upstream.listing.wants_roots:
                return True
        return False


def _unpacked(text: str) -> Roots:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(text), type=Roots)
    except ValueError:
        raise invalid_state() from None
