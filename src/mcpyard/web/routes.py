"""Typed JSON routes. One table gives both the Starlette application and its OpenAPI description."""

import re
import typing
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec import Struct
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route as StarletteRoute

from mcpyard.registry.errors import Conflict, Invalid, NotFound, SourceFailed, converted, parsed
from mcpyard.store.database import StoreError
from mcpyard.version import VERSION
from mcpyard.wire.errors import MCPError

MAX_BODY_BYTES = 1024 * 1024

_STATUSES = {Invalid: 400, NotFound: 404, Conflict: 409, SourceFailed: 502, StoreError: 503}
_PARAMETER = re.compile(r"\{(\w+)(?::path)?\}")


class Problem(Struct, omit_defaults=True):
    """Why a request was refused. `field` is the part of the input that is at fault."""

    error: str
    field: str | None = None


class Route:
    """The function takes the path's parameters by name, and perhaps a typed `query` or `body`."""

    def __init__(self, verb: str, path: str, function: Callable[..., Awaitable[Any]]) -> None:
        self.verb = verb
        self.path = path
        self.function = function
        self.hints = typing.get_type_hints(function)

    async def respond(self, request: Request) -> Response:
        arguments = dict(request.path_params)
        try:
            if "query" in self.hints:
                given = {key: value for key, value in request.query_params.items() if value}
                arguments["query"] = converted(given, self.hints["query"], strict=False)
            if "body" in self.hints:
                arguments["body"] = converted(parsed(await _body(request)), self.hints["body"])
            return _json(await self.function(**arguments))
        except MCPError as error:
            status = next(
                (code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400
            )
            return _json(Problem(error.message, getattr(error, "field", None) or None), status)


async def _body(request: Request) -> bytes:
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise HTTPException(415, "Send the body with Content-Type: application/json.")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, "The body is over the limit of 1 MiB.")
    return bytes(body)


def _json(value: Any, status: int = 200) -> Response:
    headers = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def application(routes: list[Route]) -> Starlette:
    description = describe(routes)

    async def openapi(request: Request) -> Response:
        return _json(description)

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        hint = ". /api/openapi.json lists the routes." if error.status_code in (404, 405) else ""
        return _json(Problem(error.detail + hint), error.status_code)

    served = [StarletteRoute(r.path, r.respond, methods=[r.verb]) for r in routes]
    app = Starlette(
        routes=[*served, StarletteRoute("/api/openapi.json", openapi)],
        exception_handlers={HTTPException: refuse},
    )
    app.router.redirect_slashes = False
    return app


def describe(routes: list[Route]) -> dict[str, Any]:
    parts = ("query", "body", "return")
    kinds = [Problem, *{r.hints[part]: None for r in routes for part in parts if part in r.hints}]
    references, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, references, strict=True))

    def content(kind: Any) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[kind]}}}

    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _PARAMETER.findall(route.path)
        ]
        if "query" in route.hints:
            fields = components[route.hints["query"].__name__]["properties"]
            parameters += [{"name": name, "in": "query", "schema": s} for name, s in fields.items()]
        operation: dict[str, Any] = {
            "operationId": route.function.__name__,
            "summary": route.function.__doc__,
            "parameters": parameters,
            "responses": {
                "200": {"description": "Done.", **content(route.hints["return"])},
                "default": {"description": "Refused.", **content(Problem)},
            },
        }
        if "body" in route.hints:
            operation["requestBody"] = {"required": True, **content(route.hints["body"])}
        paths.setdefault(_PARAMETER.sub(r"{\1}", route.path), {})[route.verb.lower()] = operation
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "mcpyard", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }
