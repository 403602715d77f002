"""Elicitation forms, made from a type or given as a schema."""

from typing import Any, Literal

from mcpyard.core.validation import SchemaCheck
from mcpyard.server.codecs import Schema, codec_for
from mcpyard.wire.errors import ToolError
from mcpyard.wire.fields import encode

_LONE_FIELD = "value"
_FORMATS = ("email", "uri", "date", "date-time")
_SCALARS = ("string", "number", "integer", "boolean")


class Form:
    def __init__(self, shape: Any) -> None:
        if isinstance(shape, list | tuple):
            shape = Literal[tuple(shape)]
        self._codec = None if isinstance(shape, dict) else codec_for(shape)
        self._lone = False
        if self._codec is None:
            self.schema: Schema = {"type": "object", **shape}
        else:
            schema = self._codec.schema()
            if "properties" not in schema:
                self._lone = True
                schema = {"properties": {_LONE_FIELD: schema}, "required": [_LONE_FIELD]}
            fields = {name: _form_field(name, f) for name, f in schema["properties"].items()}
            self.schema = {"type": "object", "properties": fields}
            if schema.get("required"):
                self.schema["required"] = schema["required"]

    def read(self, content: dict[str, Any]) -> Any:
        content = {name: value for name, value in content.items() if value is not None}
        problems = SchemaCheck(self.schema).problems(content)
        if not problems:
            if self._codec is None:
                return content
            try:
                value = content[_LONE_FIELD] if self._lone else content
                return self._codec.load(encode(value), strict=False)
            except ValueError as error:
                problems = [str(error)]
        raise ToolError(f"The answer does not fit the form. {' '.join(problems)}")


def _form_field(name: str, schema: Schema) -> Schema:
    """Forms have no null: an optional field is one that may be left out."""
    choices = [choice for choice in schema.get("anyOf", []) if choice.get("type") != "null"]
    if len(choices) == 1:
        schema = choices[0] | {k: v for k, v in schema.items() if k != "anyOf"}
    dropped = {"default"} if schema.get("default") is None else set()
    if schema.get("format") not in _FORMATS:
        dropped.add("format")
    is_choice_list = schema.get("type") == "array" and "enum" in schema.get("items", {})
    if schema.get("type") not in _SCALARS and not is_choice_list:
        raise TypeError(
            f"The form field `{name}` must be text, a number, a boolean, an enum or a list of one "
            "enum; MCP forms are flat."
        )
    return {key: value for key, value in schema.items() if key not in dropped}
