"""The audit log."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta

from mcpyard.app.runtime import Runtime
from mcpyard.audit.records import (
    MAX_PAGE,
    AuditFilter,
    AuditPage,
    AuditQuery,
    AuditReader,
    Record,
    Seq,
)
from mcpyard.web.routes import ApiRoute


class AuditFollowing(AuditFilter, kw_only=True):
    after: Annotated[Seq | None, Meta(description="The seq last seen. Default: from now.")] = None


def audit_routes(hub: Runtime) -> list[ApiRoute]:
    database = hub.database

    async def list_audit(query: AuditQuery) -> AuditPage:
        """List the audit log's records, the newest first, a page at a time."""
        await hub.audit.flush()
        return await AuditReader(database, query).page(min(query.limit, MAX_PAGE), query.cursor)

    async def follow_audit(query: AuditFollowing) -> AsyncIterator[Record]:
        """Stream the audit log's records as they are written."""
        async for record in AuditReader(database, query).following(query.after):
            yield record

    return [
        ApiRoute("GET", "/api/audit", list_audit),
        ApiRoute("GET", "/api/audit/follow", follow_audit),
    ]
