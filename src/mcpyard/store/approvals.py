"""Calls that wait for approval. Each step is one transaction, so no approval is spent twice."""

import os
import time
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
import sqlalchemy as sa
from msgspec import Struct

from mcpyard.core.faults import Conflict, NotFound
from mcpyard.store.changes import announce
from mcpyard.store.clock import begin_writing
from mcpyard.store.tables.hub import approvals

APPROVALS = "approvals"  # The topic of changes.
MAX_WAITING = 100  # For each principal.

Status = Literal["waiting", "approved", "denied", "used"]


class ApprovalRequest(Struct, rename="camel", kw_only=True):
    method: str
    server: str
    name: str  # The server's own name for the tool, prompt or resource.
    arguments: str  # Indented JSON, with every digit as sent and invisible characters escaped.
    project: str | None = None
    client: str | None = None  # By its own account.
    reason: str | None = None
    needs_admin: bool = False
    lifetime: float  # Seconds for which an approval holds.


class Approval(ApprovalRequest, kw_only=True):
    id: str
    status: Status
    principal: str
    decided_by: str | None
    comment: str | None
    asked_at: datetime
    expires_at: datetime


def _read(row: sa.Row[Any]) -> Approval:
    fields = msgspec.json.decode(row.request) | {
        "id": row.id,
        "status": row.status,
        "principal": row.principal,
        "decidedBy": row.decided_by,
        "comment": row.comment,
        "askedAt": datetime.fromtimestamp(row.asked_at, UTC),
        "expiresAt": datetime.fromtimestamp(row.expires_at, UTC),
    }
    return msgspec.convert(fields, Approval)


def _begin(connection: sa.Connection) -> float:
    begin_writing(connection)
    now = time.time()
    connection.execute(approvals.delete().where(approvals.c.expires_at <= now))
    return now


def _set(connection: sa.Connection, approval_id: str, **values: Any) -> None:
    connection.execute(approvals.update().filter_by(id=approval_id).values(**values))
    announce(connection, APPROVALS)


def _row(connection: sa.Connection, approval_id: str) -> sa.Row[Any] | None:
    return connection.execute(approvals.select().filter_by(id=approval_id)).first()


def ask(
    connection: sa.Connection,
    principal: str,
    fingerprint: str,
    request: ApprovalRequest,
    claimant: str,
) -> Approval:
    """A call that is made again takes over its earlier request, whose caller has likely left."""
    now = _begin(connection)
    unspent = approvals.select().where(approvals.c.status != "used")
    if row := connection.execute(unspent.filter_by(fingerprint=fingerprint)).first():
        _set(connection, row.id, claimant=claimant)
        return _read(row)
    count = sa.select(sa.func.count()).select_from(approvals)
    if connection.scalar(count.filter_by(principal=principal, status="waiting")) == MAX_WAITING:
        raise Conflict(
            f"{MAX_WAITING} of your calls already wait for approval, which is the limit."
        )
    values = {
        "id": os.urandom(6).hex(),
        "fingerprint": fingerprint,
        "status": "waiting",
        "principal": principal,
        "request": msgspec.json.encode(request),
        "claimant": claimant,
        "asked_at": now,
        "expires_at": now + request.lifetime,
    }
    announce(connection, APPROVALS)
    return _read(connection.execute(approvals.insert().values(values).returning(approvals)).one())


def spend(
    connection: sa.Connection, approval_id: str, claimant: str, answer: bool | None = None
) -> Approval | None:
    """Take the decision, if there is one, for good. None if it is not this claimant's to take.

    `answer` is the caller's own, which counts only where no administrator has spoken or must.
    """
    _begin(connection)
    row = _row(connection, approval_id)
    if row is None or row.claimant != claimant or row.status == "used":
        return None
    approval = _read(row)
    if answer is False or (answer and approval.status == "waiting" and not approval.needs_admin):
        approval.status, approval.decided_by = "approved" if answer else "denied", row.principal
    if approval.status == "denied":
        connection.execute(approvals.delete().filter_by(id=approval_id))
        announce(connection, APPROVALS)
    elif approval.status == "approved":
        _set(connection, approval_id, status="used", claimant="", request=b"{}")
    return approval


def await_round(connection: sa.Connection, approval_id: str, claimant: str, seconds: float) -> None:
    """The approved call has asked a question, so one more round may pass."""
    begin_writing(connection)
    change = approvals.update().filter_by(id=approval_id, status="used")
    connection.execute(change.values(claimant=claimant, expires_at=time.time() + seconds))


def spend_round(connection: sa.Connection, approval_id: str, claimant: str) -> bool:
    _begin(connection)
    change = approvals.update().filter_by(id=approval_id, status="used", claimant=claimant)
    return bool(connection.execute(change.values(claimant="")).rowcount)


def decide(
    connection: sa.Connection, approval_id: str, by: str, *, approved: bool, comment: str | None
) -> Approval:
    """An approval that has not been used can still be taken back."""
    now = _begin(connection)
    row = _row(connection, approval_id) if approval_id.isalnum() else None
    if row is None or row.status == "used":
        raise NotFound(
            f"No call waits under {approval_id[:40]!r}. It may have expired or been answered."
        )
    status, lifetime = "approved" if approved else "denied", _read(row).lifetime
    comment = comment and "".join(filter(str.isprintable, comment))
    _set(
        connection, row.id, status=status, decided_by=by, comment=comment, expires_at=now + lifetime
    )
    return _read(connection.execute(approvals.select().filter_by(id=row.id)).one())


def withdraw_all(connection: sa.Connection, principal: str) -> None:
    begin_writing(connection)
    if connection.execute(approvals.delete().filter_by(principal=principal)).rowcount:
        announce(connection, APPROVALS)


def open_approvals(connection: sa.Connection) -> list[Approval]:
    """Those that wait, and those that are decided but not yet collected. The oldest comes first."""
    column = approvals.c
    current = approvals.select().where(column.status != "used", column.expires_at > time.time())
    return list(map(_read, connection.execute(current.order_by(column.asked_at).limit(1000))))


def claims(connection: sa.Connection) -> set[str]:
    """The claimants that have nothing to do but wait."""
    return set(connection.scalars(sa.select(approvals.c.claimant).filter_by(status="waiting")))
