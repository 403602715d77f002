"""The OpenAPI description of the operations."""

import re
from collections.abc import Sequence
from typing import Any, get_type_hints

import msgspec

from mcpyard.version import VERSION
from mcpyard.web.operations import Operation, Problem


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    answers = [get_type_hints(operation.handler)["return"] for operation in operations]
    inputs = [kind for o in operations for kind in (o.query, o.body) if kind]
    kinds = [Problem, *answers, *inputs]
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))

    def content(kind: Any, description: str) -> dict[str, Any]:
        return {
            "description": description,
            "content": {"application/json": {"schema": schemas[kind]}},
        }

    paths: dict[str, dict[str, Any]] = {}
    for operation, answer in zip(operations, answers, strict=True):
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"\{(\w+)\}", operation.path)
        ]
        if operation.query:
            fields = components[operation.query.__name__]["properties"]
            parameters += [{"name": n, "in": "query", "schema": s} for n, s in fields.items()]
        item = paths.setdefault(operation.path, {})[operation.method.lower()] = {
            "operationId": operation.handler.__name__,
            "summary": operation.handler.__doc__,
            "parameters": parameters,
            "responses": {"200": content(answer, "Done."), "default": content(Problem, "Failed.")},
        }
        if operation.body:
            item["requestBody"] = {"required": True, **content(operation.body, "JSON.")}
    return {
        "openapi": "3.1.0",
        "info": {"title": "mcpyard", "version": VERSION},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
