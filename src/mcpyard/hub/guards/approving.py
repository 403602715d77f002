"""Getting a call approved: by its caller where that can be asked, or else by an administrator."""

import asyncio
import hashlib
import logging
import os
from contextlib import suppress
from decimal import Decimal
from functools import partial

import msgspec

from mcpyard.config.policy import ApprovalSettings, Rule
from mcpyard.core.background import within
from mcpyard.core.call import Call, Question
from mcpyard.core.exchange import Event
from mcpyard.core.faults import Conflict
from mcpyard.core.masking import Masker
from mcpyard.core.questions import supports
from mcpyard.core.sealing import invalid_state
from mcpyard.core.showing import shown_json, visible
from mcpyard.hub.guards.continuation import Ticket
from mcpyard.hub.guards.refusal import Refusal
from mcpyard.hub.recipe import Scope
from mcpyard.hub.recording import Recorder
from mcpyard.store import approvals
from mcpyard.store.approvals import APPROVALS, Approval, Request
from mcpyard.store.changes import Changes
from mcpyard.store.database import Database
from mcpyard.wire.errors import MCPError
from mcpyard.wire.fields import encode, field
from mcpyard.wire.methods import ELICIT, PROGRESS, READ_RESOURCE, SEPARATOR

log = logging.getLogger("mcpyard")

QUESTION_KEY = "mcpyard-approval"
MAX_ARGUMENT_BYTES = 1024 * 1024
_MAX_SHOWN = 16 * 1024  # No dialog shows more, and nobody should approve what they cannot see.
_PROGRESS_SECONDS = 5.0

_decode = msgspec.json.Decoder(float_hook=Decimal).decode
_canonical = msgspec.json.Encoder(decimal_format="number", order="sorted").encode


class Approving:
    def __init__(
        self, database: Database, changes: Changes, recorder: Recorder, masker: Masker
    ) -> None:
        self._masker = masker
        self._database = database
        self._recorder = recorder
        self._waiting: dict[str, asyncio.Event] = {}  # By claimant.
        changes.on(APPROVALS, self._wake)

    async def _wake(self) -> None:
        if asked := dict(self._waiting):
            for claimant in asked.keys() - await self._database.read(approvals.claims):
                asked[claimant].set()

    async def begin(
        self, call: Call, key: str, scope: Scope, rule: Rule, settings: ApprovalSettings
    ) -> tuple[Ticket, Question | None]:
        """`call` is as it would be forwarded. Without a question, it has been approved."""
        sent = encode(call.params)
        if len(sent) > MAX_ARGUMENT_BYTES:
            raise Refusal("This call needs approval, so its arguments are limited to 1 MiB.")
        params = _decode(sent)
        place = ascii((call.caller.identity.project, scope.roots))
        subject = (scope.principal, place, key, call.method, rule.admin, params)
        fingerprint = hashlib.sha256(_canonical(subject)).hexdigest()
        request = _request(call, key, params, rule, settings)
        # Nothing else is masked, or text could hide from the approver as a would-be secret.
        request.arguments = self._masker.known(request.arguments)
        claimant = os.urandom(12).hex()
        ask = partial(approvals.ask, principal=scope.principal, fingerprint=fingerprint)
        try:
            approval = await self._database.run(partial(ask, request=request, claimant=claimant))
        except Conflict as full:
            raise Refusal(full.message) from None
        ticket = Ticket(approval.id, claimant)
        can_ask = supports(call.caller, "elicitation", "form") and not rule.admin
        if approval.status == "waiting" and can_ask and len(request.arguments) <= _MAX_SHOWN:
            return ticket, _question(approval)
        await self._wait(call, ticket, approval, settings.wait)
        return ticket, None

    async def answered(self, call: Call, ticket: Ticket) -> None:
        """The caller is back from the question. Raises unless the call may go on."""
        answer = (call.answers or {}).get(QUESTION_KEY)
        agreed = isinstance(answer, dict) and field(answer, "action", str) == "accept"
        if not await self._spend(call, ticket, agreed, invalid_state()):
            raise invalid_state()

    async def expect_round(self, approval_id: str, seconds: float) -> Ticket:
        """A server that keeps no state would run the call again for each copy of a round."""
        ticket = Ticket(approval_id, os.urandom(12).hex())
        await self._database.run(
            lambda db: approvals.await_round(db, approval_id, ticket.claimant, seconds)
        )
        return ticket

    async def admit_round(self, ticket: Ticket) -> None:
        spend = partial(approvals.spend_round, approval_id=ticket.id, claimant=ticket.claimant)
        if not await self._database.run(spend):
            raise invalid_state()

    async def _wait(self, call: Call, ticket: Ticket, approval: Approval, seconds: float) -> None:
        name, command = _name(approval), f"`mcpyard approvals approve {approval.id}`"
        gone = Refusal(f"The request to approve {name} expired, or passed to a newer attempt.")
        if approval.status == "waiting":
            log.info("%s waits for %s to be approved: %s.", approval.principal, name, command)
        loop = asyncio.get_running_loop()
        began = loop.time()
        stirred = self._waiting[ticket.claimant] = asyncio.Event()
        try:
            while not await self._spend(call, ticket, None, gone):
                waited = loop.time() - began
                if waited >= seconds:
                    raise Refusal(
                        f"{name} has not run: it waits for approval. The hub's administrator can "
                        f"give that with {command}. Then call it again with the same arguments."
                    )
                note = f"Waiting for approval: {command}"
                # Below one, so that the server's own progress still rises from here.
                call.emit(PROGRESS, {"progress": waited / seconds / 1000, "message": note})
                with suppress(TimeoutError):
                    await within(min(_PROGRESS_SECONDS, seconds - waited), stirred.wait())
                stirred.clear()
        finally:
            del self._waiting[ticket.claimant]

    async def _spend(self, call: Call, ticket: Ticket, answer: bool | None, gone: MCPError) -> bool:
        approval = await self._database.run(
            lambda db: approvals.spend(db, ticket.id, ticket.claimant, answer)
        )
        if approval is None:
            raise gone
        if approval.status == "waiting":
            return False
        verdict = f"{approval.status} by {approval.decided_by}"
        if exchange := call.exchange:
            exchange.notes += (f"It was {verdict}.",)
            details = {
                "server": approval.server,
                "approval": approval.id,
                "by": approval.decided_by,
            }
            self._recorder.announce(
                Event(
                    "approval",
                    approval.principal,
                    _name(approval),
                    approval.status,
                    details,
                    exchange.id,
                )
            )
        if approval.status == "denied":
            comment = f" {approval.comment}" if approval.comment else ""
            raise Refusal(f"{_name(approval)} was {verdict}, and has not run.{comment}")
        return True


def _name(request: Request) -> str:
    return visible(request.server + SEPARATOR + request.name)


def _request(
    call: Call, key: str, params: dict[str, object], rule: Rule, settings: ApprovalSettings
) -> Request:
    rest = {k: v for k, v in params.items() if k not in ("name", "uri")}
    shown = rest.get("arguments", {}) if rest.keys() <= {"arguments"} else rest
    project, client = call.caller.identity.project, (call.caller.info or {}).get("name")
    return Request(
        method=call.method,
        server=key,
        name=str(params["uri" if call.method == READ_RESOURCE else "name"]),
        arguments=shown_json(_canonical(shown)),
        project=project and visible(project),
        client=visible(client[:100]) if isinstance(client, str) else None,
        reason=rule.reason,
        needs_admin=rule.admin,
        lifetime=settings.expiry,
    )


def _question(approval: Approval) -> Question:
    arguments = "" if approval.arguments == "{}" else approval.arguments
    parts = (f"Allow {_name(approval)}, this once?", approval.reason, arguments)
    form = {"type": "object", "properties": {}}
    return Question(ELICIT, {"message": "\n\n".join(filter(None, parts)), "requestedSchema": form})
