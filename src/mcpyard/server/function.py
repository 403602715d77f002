"""An author's function: what it takes, what its docstring says, and calling it."""

import asyncio
import inspect
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache, cached_property, partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

import msgspec
from msgspec import Raw, Struct

from mcpyard.core.validation import SchemaCheck, shown
from mcpyard.server.codecs import Codec, Schema, codec_for, dump, object_schema
from mcpyard.server.context import Context
from mcpyard.wire.fields import RawFields, plain

T = TypeVar("T")

WORKER_THREADS = 64
_EMPTY = inspect.Parameter.empty


class InvalidArguments(ValueError):
    pass


@cache
def _workers() -> ThreadPoolExecutor:
    """The loop's own pool is small, and name lookups would queue in it behind slow tools."""
    return ThreadPoolExecutor(WORKER_THREADS, "mcpyard")


async def in_thread(work: Callable[[], T]) -> T:
    return await asyncio.get_running_loop().run_in_executor(_workers(), copy_context().run, work)


class Parameter(Struct):
    name: str
    codec: Codec
    description: str | None
    default: Callable[[], Any] | None  # None if it is required.


class Function:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        inner = function.func if isinstance(function, partial) else function
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        if not inspect.isroutine(inner):
            inner = type(inner).__call__
        self._is_async = inspect.iscoroutinefunction(inner)
        self.description, notes = _read_docstring(inspect.getdoc(inner) or "")
        try:
            hints = typing.get_type_hints(inner, include_extras=True)
        except NameError as error:
            raise TypeError(f"{self.name}: {error}. Define that type at module level.") from None
        self.returns = hints.get("return", Any)
        self.parameters: dict[str, Parameter] = {}
        self.context_parameter: str | None = None
        self.takes_any = False
        bound = function.keywords if isinstance(function, partial) else {}
        for name, parameter in inspect.signature(function).parameters.items():
            hint = hints.get(name, Any)
            if parameter.kind is parameter.VAR_KEYWORD:
                self.takes_any = True
            elif parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise TypeError(
                    f"{self.name}: MCP passes arguments by name, so `{name}` cannot work."
                )
            elif Context in (hint, *get_args(hint)):
                self.context_parameter = name
            elif name not in bound:
                self.parameters[name] = _parameter(name, hint, parameter.default, notes.get(name))

    @cached_property
    def schema(self) -> Schema:
        properties = {name: self._property(p) for name, p in self.parameters.items()}
        required = [name for name, p in self.parameters.items() if p.default is None]
        return object_schema(properties, required) | {"additionalProperties": self.takes_any}

    def _property(self, parameter: Parameter) -> Schema:
        try:
            schema = parameter.codec.schema()
        except TypeError as error:
            raise TypeError(f"{self.name}: `{parameter.name}` has no JSON form. {error}") from None
        if parameter.description:
            schema["description"] = parameter.description
        if parameter.default is not None:
            schema["default"] = msgspec.json.decode(dump(parameter.default()))
        return schema

    @cached_property
    def _check(self) -> SchemaCheck:
        return SchemaCheck(self.schema)

    def bind(self, arguments: RawFields, *, from_text: bool = False) -> dict[str, Any]:
        """Typed keyword arguments. With `from_text` they came as strings, as in a URI."""
        try:
            return self._load(arguments, strict=not from_text)
        except InvalidArguments:
            if from_text:
                raise
        # The schema words faults best. What it accepts, such as 3.0 for an integer, gets through.
        if problems := self._check.problems(plain(arguments)):
            raise InvalidArguments(" ".join(problems))
        return self._load(arguments, strict=False)

    def _load(self, arguments: RawFields, *, strict: bool) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, raw in arguments.items():
            parameter = self.parameters.get(name)
            if parameter is not None:
                values[name] = _load_one(parameter, raw, strict=strict)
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
        if self.context_parameter:
            arguments[self.context_parameter] = context
        if self._is_async:
            return await self._function(**arguments)
        value = await in_thread(partial(self._function, **arguments))
        return await value if inspect.isawaitable(value) else value


def _load_one(parameter: Parameter, raw: Raw, *, strict: bool) -> Any:
    try:
        return parameter.codec.load(raw, strict=strict)
    except ValueError as error:
        fault = str(error)
    if strict:
        raise InvalidArguments(fault)
    value = plain(raw)
    if isinstance(value, str) and value.startswith(("[", "{")):
        try:  # Prompt arguments are always text, so that is how a list or an object arrives.
            return parameter.codec.load(value.encode(), strict=False)
        except ValueError as error:
            fault = str(error)
    raise InvalidArguments(f"`{parameter.name}`: {fault}; got {shown(value)}.")


def _parameter(name: str, hint: Any, default: Any, description: str | None) -> Parameter:
    if hasattr(default, "is_required") and type(default).__module__.startswith("pydantic"):
        make = (
            None
            if default.is_required()
            else partial(default.get_default, call_default_factory=True)
        )
        return Parameter(name, codec_for(Annotated[hint, default]), description, make)
    if get_origin(hint) is Annotated:
        description = next((n for n in get_args(hint)[1:] if isinstance(n, str)), description)
    return Parameter(
        name, codec_for(hint), description, None if default is _EMPTY else lambda: default
    )


def _read_docstring(text: str) -> tuple[str | None, dict[str, str]]:
    """The description, less its section on parameters, and what that section says of each."""
    if "\n" not in text:
        return text or None, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    notes = {p.arg_name: " ".join(p.description.split()) for p in parsed.params if p.description}
    if not notes:
        return text, {}
    parts = [(parsed.description or "").strip()]
    parts += [f"Returns: {r.description}" for r in parsed.many_returns if r.description]
    parts += [f"Example:\n{e.snippet or ''}{e.description or ''}" for e in parsed.examples]
    return "\n\n".join(filter(None, parts)) or None, notes
