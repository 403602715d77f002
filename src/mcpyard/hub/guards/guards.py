"""The way from a resolved and checked call to its server: limit, policy, approval, forward."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from msgspec import Raw

from mcpyard.config.policy import Rule
from mcpyard.core.call import Call, InputRequired, Outcome
from mcpyard.core.exchange import Exchange
from mcpyard.core.sealing import Sealer, invalid_state
from mcpyard.core.workers import in_process
from mcpyard.hub.fitting.arguments import decode_arguments, encode_arguments, is_heavy
from mcpyard.hub.guards.approving import QUESTION_KEY, Approving
from mcpyard.hub.guards.continuation import Continuation, Ticket, continuation_of
from mcpyard.hub.guards.policy import Ruling
from mcpyard.hub.guards.questions import Sampler, ask_carefully
from mcpyard.hub.guards.rates import Rates
from mcpyard.hub.guards.refusal import denial
from mcpyard.hub.recording import Recorder
from mcpyard.hub.upstream import Upstream
from mcpyard.hub.workspace import Workspace
from mcpyard.wire.fields import Fields
from mcpyard.wire.methods import SEPARATOR


class Guards:
    def __init__(
        self,
        recorder: Recorder,
        approving: Approving,
        sampler: Callable[[], Sampler | None],
        stamp: str,
    ) -> None:
        self.stamp = stamp
        self.sealer = Sealer()
        self._recorder = recorder
        self._approving = approving
        self._sampler = sampler
        self._rates = Rates()

    def charge(self, workspace: Workspace, call: Call) -> None:
        if limits := workspace.config.settings.rate_limits:
            self._rates.charge(limits, call.caller.principal, continues=call.state is not None)

    async def forward(
        self,
        workspace: Workspace,
        upstream: Upstream,
        ruling: Ruling | None,
        call: Call,
        inner: Call,
    ) -> Outcome:
        """`inner` is the call in the server's own terms, and is sent exactly as it is judged.

        A server sees all our callers as one, so it is we who bind its state to the caller.
        """
        exchange, key, entry = call.exchange, upstream.key, upstream.entry
        assert exchange
        exchange.server = key
        before = None if call.state is None else continuation_of(call, self.sealer)
        if before:
            if before.server != key:
                raise invalid_state()
            inner.state = before.state
            if before.answers:
                inner.answers = {**(inner.answers or {}), **before.answers}
        ticket = None
        if ruling or before:
            cleared = await self._clear(workspace, ruling, before, call, inner)
            if isinstance(cleared, InputRequired):
                return cleared
            ticket = cleared
        exchange.forwarded = inner
        try:
            for check in self._recorder.before_forwarding:
                await check(exchange)
        except BaseException:
            exchange.forwarded = None
            raise
        exchange.forwarded_after = perf_counter() - exchange.tick
        answers: dict[str, Fields] = {}
        workspace.calls += 1
        try:
            if entry.sampling and entry.elicitation and not entry.sampling_model:
                outcome = await upstream(inner)
            else:
                outcome, answers = await ask_carefully(upstream, key, entry, self._sampler(), inner)
        finally:
            workspace.calls -= 1
            exchange.answered_after = perf_counter() - exchange.tick
        if isinstance(outcome, InputRequired):
            seconds = entry.question_timeout
            after = Continuation(exchange.id, exchange.round, key, outcome.state, answers=answers)
            after.approved = ticket and await self._approving.expect_round(ticket.id, seconds)
            outcome.state = self.stamp + after.sealed(self.sealer, call, seconds)
        return outcome

    async def _clear(
        self,
        workspace: Workspace,
        ruling: Ruling | None,
        before: Continuation | None,
        call: Call,
        inner: Call,
    ) -> Ticket | InputRequired | None:
        """Raises if the call may not go on. A ticket says that it goes on by an approval."""
        exchange = call.exchange
        assert exchange
        key = exchange.server or ""
        decision = None
        if ruling:
            given = inner.params.get("arguments")
            judge = partial(_judge, ruling, given)
            judged, decision = await in_process(judge) if is_heavy(given) else judge()
            if "arguments" in inner.params:
                inner.params["arguments"] = judged
        number, rule = decision or (0, None)
        if rule and rule.action == "deny":
            raise denial(_subject(exchange), number, rule)
        if before and before.asking:
            if rule and rule.admin:  # The rule has changed since the caller was asked.
                raise invalid_state()
            await self._approving.answered(call, before.asking)
            inner.answers = None
            return before.asking
        if before and before.approved:
            await self._approving.admit_round(before.approved)
            return before.approved
        if rule is None:
            return None
        if before:
            raise invalid_state()
        exchange.notes += (f"Rule {number} asks for approval.",)
        settings = workspace.config.settings.approvals
        ticket, question = await self._approving.begin(inner, key, workspace.scope, rule, settings)
        if question is None:
            return ticket
        asking = Continuation(exchange.id, exchange.round, key, asking=ticket)
        return InputRequired(
            {QUESTION_KEY: question}, asking.sealed(self.sealer, call, settings.expiry)
        )


def _judge(ruling: Ruling, given: Any) -> tuple[Raw, tuple[int, Rule] | None]:
    """With the arguments as they were judged, so that a key that came twice cannot differ."""
    arguments = decode_arguments(given)
    return encode_arguments(arguments), ruling.decide(arguments)


def _subject(exchange: Exchange) -> str:
    return f"{exchange.server}{SEPARATOR}{exchange.target}"
