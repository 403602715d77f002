"""Calls that wait for approval, and definitions that wait to be accepted."""

from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from mcpyard.app.runtime import Runtime
from mcpyard.core.caller import Identity
from mcpyard.store import approvals, definitions
from mcpyard.store.approvals import Approval
from mcpyard.store.definitions import DefinitionChange
from mcpyard.web.routes import ApiRoute


class Decision(Struct, forbid_unknown_fields=True):
    """`comment` is shown to the caller."""

    approve: bool
    comment: Annotated[str, Meta(max_length=1000)] | None = None


class ChangeQuery(Struct, forbid_unknown_fields=True):
    """With `all`, also the changes that are in force."""

    all: bool = False
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


def approval_routes(hub: Runtime) -> list[ApiRoute]:

    async def list_approvals() -> list[Approval]:
        """The calls that wait, and those whose decision has yet to be collected."""
        return await hub.database.read(approvals.open_approvals)

    async def decide(id: str, body: Decision, caller: Identity) -> Approval:
        """Approve or deny one call."""
        decide = partial(approvals.decide, approved=body.approve, comment=body.comment)
        approval = await hub.database.run(lambda db: decide(db, id, caller.principal))
        await hub.changes.catch_up()
        return approval

    async def list_changes(query: ChangeQuery) -> list[DefinitionChange]:
        """The changed definitions that are withheld, the newest first."""
        return await hub.database.read(
            partial(definitions.changes, limit=query.limit, only_withheld=not query.all)
        )

    async def accept_change(id: str) -> DefinitionChange:
        """Offer exactly this withheld definition."""
        change = await hub.database.run(partial(definitions.accept, change_id=id))
        await hub.changes.catch_up()
        return change

    return [
        ApiRoute("GET", "/api/approvals", list_approvals),
        ApiRoute("POST", "/api/approvals/{id}", decide),
        ApiRoute("GET", "/api/changes", list_changes),
        ApiRoute("POST", "/api/changes/{id}/accept", accept_change),
    ]
