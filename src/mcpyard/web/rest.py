"""The REST application: reading requests, and turning refusals into HTTP."""

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from mcpyard.hub.hub import Hub
from mcpyard.hub.reloading import Source
from mcpyard.registry.document import ServerJson
from mcpyard.registry.errors import Conflict, Invalid, NotFound, SourceFailed, converted, parsed
from mcpyard.store.database import StoreError
from mcpyard.web import admin_api, registry_api
from mcpyard.web.openapi import describe
from mcpyard.web.operations import Asked, Operation, Problem
from mcpyard.wire.errors import MCPError

MAX_BODY_BYTES = 1024 * 1024

_STATUSES = {Invalid: 400, NotFound: 404, Conflict: 409, SourceFailed: 502, StoreError: 503}


def rest_app(hub: Hub, source: Source) -> Starlette:
    operations = [*registry_api.operations, *admin_api.operations]

    def route(path: str) -> Route:
        by_method = {o.method: o for o in operations if o.path == path}

        async def endpoint(request: Request) -> Response:
            operation = by_method["GET" if request.method == "HEAD" else request.method]
            query, body = _query(request, operation), await _body(request, operation)
            answer = await operation.handler(Asked(hub, source, request.path_params, query, body))
            if operation.method != "GET":
                await source.catch_up(hub)  # So that the caller's next request sees the change.
            return _json(answer)

        return Route(path, endpoint, methods=list(by_method))

    async def openapi(request: Request) -> Response:
        return _json(describe(operations))

    routes = [*map(route, dict.fromkeys(o.path for o in operations))]
    return Starlette(
        routes=[*routes, Route("/api/openapi.json", openapi)],
        exception_handlers=dict.fromkeys((MCPError, HTTPException, ClientDisconnect), _problem),
    )


def _query(request: Request, operation: Operation) -> Any:
    given = {name: value for name, value in request.query_params.items() if value}
    if "updated_since" in given:  # An offset's + that was not escaped has become a space.
        head, tail = given["updated_since"][:19], given["updated_since"][19:]
        given["updated_since"] = head + tail.replace(" ", "+")
    return operation.query and converted(given, operation.query, strict=False)


async def _body(request: Request, operation: Operation) -> Any:
    if operation.body is None:
        return None
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"A request may have {MAX_BODY_BYTES:,} bytes.")
    data = parsed(bytes(body))
    # A server.json keeps the fields that we do not know, so the registry converts it itself.
    return data if operation.body is ServerJson else converted(data, operation.body)


def _json(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


async def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        reason = f"{error.detail}. /api/openapi.json lists the operations."
        text = reason if error.status_code in (404, 405) else error.detail
        return _json(Problem(text), error.status_code, error.headers)
    if not isinstance(error, MCPError):
        return _json(Problem("The request was cut short."), 400)
    status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
    field = error.field if isinstance(error, Invalid) else None
    return _json(Problem(error.message, field or None), status)
