"""An author's function: what it takes, who sees it, and calling it."""

import asyncio
import inspect
import logging
import re
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Annotated, Any, get_args, get_origin

from msgspec import Raw, Struct

from mcpyard.core.call import Caller
from mcpyard.core.validation import SchemaCheck, describe, shown
from mcpyard.server.codecs import Codec, Schema, codec_for, dump, object_schema
from mcpyard.server.context import Context
from mcpyard.server.threads import in_thread
from mcpyard.wire.errors import CallTimeout, ConfigError, ConnectionFailed, MCPError
from mcpyard.wire.fields import RawFields, plain

log = logging.getLogger("mcpyard")

_INDENTED = r"(?:\n*^[ \t]+.*$)"
_PARAMETERS = re.compile(
    rf"""
    ^(?:Args|Arguments|Parameters|Params):[ ]*${_INDENTED}+                  # Google
    | ^Parameters\n-+$(?:\n*^(?!.+\n-+$)(?:[ \t]+.*|[\w*, ]+[ ]:.*|\w+)$)+   # NumPy
    | ^[:@](?:param|parameter|arg|type)[ ].*${_INDENTED}*                    # Sphinx and Epydoc
    """,
    re.MULTILINE | re.VERBOSE,
)
_EMPTY = inspect.Parameter.empty
# These would end the process, or tell the caller about the servers that a function itself uses.
_INTERNAL_ERRORS = (SystemExit, ConnectionFailed, CallTimeout, ConfigError)

Visible = Callable[[Caller], bool]


def read_docstring(text: str) -> tuple[str | None, dict[str, str]]:
    """Only the section on parameters leaves the description: a warning after it must stay."""
    sections = _PARAMETERS.findall(text)
    if not sections:
        return text or None, {}
    import docstring_parser

    parsed = docstring_parser.parse("Summary.\n\n" + "\n".join(sections))
    notes = {p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description}
    if not notes:
        return text, {}
    return re.sub(r"\n{3,}", "\n\n", _PARAMETERS.sub("", text)).strip() or None, notes


class InvalidArguments(MCPError):
    """The arguments do not fit the function. Each kind of component reports it in its own way."""


class Parameter(Struct):
    name: str
    codec: Codec
    description: str | None
    default: Callable[[], Any] | None  # None if it is required.
    default_varies: bool = False


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        inner = function.func if isinstance(function, partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        docstring = inner.__doc__
        if not inspect.isroutine(inner):
            inner = type(inner).__call__
            docstring = inner.__doc__ or docstring
        self.yields = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        self._is_async = inspect.iscoroutinefunction(inner)
        self.description, notes = read_docstring(inspect.cleandoc(docstring or ""))
        self.parameters: dict[str, Parameter] = {}
        self.context_parameter: str | None = None
        self.takes_any = False
        bound = function.keywords if isinstance(function, partial) else {}
        try:
            hints = typing.get_type_hints(inner, include_extras=True)
            for name, parameter in inspect.signature(function).parameters.items():
                if name not in bound:
                    self._add_parameter(parameter, hints.get(name, Any), notes.get(name))
        except NameError as error:
            raise TypeError(
                f"{self.name}: {error}. Import or define that type at module level."
            ) from None
        self.returns = hints.get("return", Any)

    def _add_parameter(self, parameter: inspect.Parameter, hint: Any, note: str | None) -> None:
        name = parameter.name
        if parameter.kind is parameter.VAR_KEYWORD:
            self.takes_any = True
        elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
            raise TypeError(f"{self.name}: MCP passes arguments by name, so `{name}` cannot work.")
        elif name == "self" and hint is Any:
            raise TypeError(f"{self.name} is a method. Offer it bound: server.tool(thing.method).")
        elif any((get_origin(part) or part) is Context for part in (hint, *get_args(hint))):
            self.context_parameter = name
        else:
            try:
                self.parameters[name] = _parameter(name, hint, parameter.default, note)
            except TypeError as error:
                raise self._no_json_form(name, error) from None

    def _no_json_form(self, name: str, error: TypeError) -> TypeError:
        return TypeError(f"{self.name}: `{name}` has no JSON form. {error}")

    @cached_property
    def schema(self) -> Schema:
        properties = {name: self._property(p) for name, p in self.parameters.items()}
        required = [name for name, p in self.parameters.items() if p.default is None]
        return object_schema(properties, required) | {"additionalProperties": self.takes_any}

    def _property(self, parameter: Parameter) -> Schema:
        try:
            schema = parameter.codec.schema()
        except TypeError as error:
            raise self._no_json_form(parameter.name, error) from None
        if parameter.description:
            schema["description"] = parameter.description
        if parameter.default is not None and not parameter.default_varies:
            default = parameter.default()
            with suppress(TypeError):  # A sentinel or an infinity works, but JSON cannot show it.
                if (written := plain(Raw(dump(default)))) is not None or default is None:
                    schema["default"] = written
        return schema

    @cached_property
    def _check(self) -> SchemaCheck:
        return SchemaCheck(self.schema)

    def bind(self, arguments: RawFields) -> dict[str, Any]:
        """Typed keyword arguments, from JSON values."""
        try:
            return self._load(arguments, lambda parameter, raw: parameter.codec.load(raw))
        except (ValueError, InvalidArguments):
            # The schema words faults best. What it accepts, such as 3.0 for an integer, is taken.
            if problems := self._check.problems(plain(arguments)):
                raise InvalidArguments(" ".join(problems)) from None
        return self._load(arguments, _load_leniently)

    def bind_text(self, arguments: RawFields) -> dict[str, Any]:
        """Typed keyword arguments, from strings, which is all that a prompt or a URI has."""
        return self._load(arguments, _load_leniently)

    def _load(self, arguments: RawFields, load: Callable[[Parameter, Raw], Any]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, raw in arguments.items():
            parameter = self.parameters.get(name)
            if parameter is not None:
                values[name] = load(parameter, raw)
            elif self.takes_any and name != self.context_parameter:
                values[name] = plain(raw)
            else:
                known = ", ".join(self.parameters) or "none"
                raise InvalidArguments(f"`{name[:80]}` is not a known argument; known: {known}.")
        for name, parameter in self.parameters.items():
            if name not in values:
                if parameter.default is None:
                    raise InvalidArguments(f"`{name}` is missing.")
                values[name] = parameter.default()
        return values

    async def __call__(self, arguments: dict[str, Any], context: Context | None) -> Any:
        """Raises an `MCPError` only if it is meant for the caller."""
        if self.context_parameter:
            arguments[self.context_parameter] = context
        try:
            if self._is_async:
                return await self._function(**arguments)
            value = await in_thread(partial(self._function, **arguments))
            return await value if inspect.isawaitable(value) else value
        except _INTERNAL_ERRORS as error:
            raise RuntimeError(f"{self.name} raised {type(error).__name__}.") from error
        except asyncio.CancelledError as error:
            task = asyncio.current_task()
            if task is None or task.cancelling():
                raise
            raise RuntimeError(f"{self.name} awaited something that was cancelled.") from error
        except ExceptionGroup as group:  # As from questions that were asked in a task group.
            first = group.exceptions[0]
            if isinstance(first, MCPError) and group.split(_is_for_caller)[1] is None:
                raise first from None
            raise


def _is_for_caller(error: Exception) -> bool:
    return isinstance(error, MCPError) and not isinstance(error, _INTERNAL_ERRORS)


def _load_leniently(parameter: Parameter, raw: Raw) -> Any:
    try:
        return parameter.codec.load(raw, strict=False)
    except ValueError as error:
        fault = str(error)
    value, schema = plain(raw), parameter.codec.schema()
    if value == "" and parameter.default:  # A field that was left blank in a client's form.
        return parameter.default()
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:  # That is how a list or an object arrives as text.
            return parameter.codec.load(value.encode(), strict=False)
        except ValueError as error:
            fault = str(error)
    if any("enum" in choice for choice in schema.get("anyOf", [schema])):
        fault = f"expected {describe(schema)}"
    raise InvalidArguments(f"`{parameter.name}`: {fault}; got {shown(value)}.")


def _parameter(name: str, hint: Any, default: Any, description: str | None) -> Parameter:
    if get_origin(hint) is Annotated:
        description = next((n for n in get_args(hint)[1:] if isinstance(n, str)), description)
    if _is_field(default):
        hint, default = Annotated[hint, default], _EMPTY
    if default is _EMPTY and get_origin(hint) is Annotated:
        for note in get_args(hint)[1:]:
            if _is_field(note) and not note.is_required():
                make = partial(note.get_default, call_default_factory=True)
                varies = note.default_factory is not None
                return Parameter(name, codec_for(hint), description, make, varies)
    if default is None and hint is not Any:
        hint = _or_none(hint)
    return Parameter(
        name, codec_for(hint), description, None if default is _EMPTY else lambda: default
    )


def _is_field(value: Any) -> bool:
    return hasattr(value, "is_required") and type(value).__module__.startswith("pydantic")


def _or_none(hint: Any) -> Any:
    """The schema shows the default, so a model may well send it."""
    base = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    return hint if type(None) in get_args(base) else hint | None


def checked_rule(visible: Visible | None) -> Visible | None:
    if visible is not None and (not callable(visible) or inspect.iscoroutinefunction(visible)):
        raise TypeError("visible must be a plain function that takes the Caller, and not async.")
    return visible


def is_visible(visible: Visible | None, caller: Caller | None) -> bool:
    """A rule that fails hides. With no caller, it is the server itself that looks."""
    if visible is None or caller is None:
        return True
    try:
        verdict: object = visible(caller)
        if inspect.isawaitable(verdict):
            raise TypeError("It gave something to await, which would always count as true.")
        return bool(verdict)
    except Exception:
        log.exception("A `visible` function failed, so its component is hidden.")
        return False
