"""A function as a prompt, and functions that complete arguments."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec

from mcpyard.core.call import Call, Result
from mcpyard.server.codecs import dump
from mcpyard.server.context import Context
from mcpyard.server.function import Function, InvalidArguments
from mcpyard.server.threads import in_thread
from mcpyard.server.tools import Described, as_block, labels
from mcpyard.server.visibility import checked_rule
from mcpyard.wire.errors import INVALID_PARAMS, MCPError
from mcpyard.wire.fields import RawFields, field, present, required
from mcpyard.wire.types import Prompt, PromptArgument, PromptMessage, PromptResult

MAX_COMPLETIONS = 100


class PromptHandler:
    def __init__(self, implementation: Callable[..., Any], options: Described) -> None:
        self.function = function = Function(implementation)
        self.timeout = options.get("timeout")
        self.visible = checked_rule(options.get("visible"))
        self.completers: dict[str, Completer] = {}
        arguments = [
            PromptArgument(
                name,
                description=function.schema["properties"][name].get("description"),
                required=parameter.default is None,
            )
            for name, parameter in function.parameters.items()
        ]
        self.definition = Prompt(arguments=arguments, **labels(function, options, Described))

    async def perform(self, call: Call, context: Context | None) -> Result:
        arguments = field(call.params, "arguments", RawFields, {})
        try:
            values = self.function.bind_text(arguments)
        except InvalidArguments as fault:
            reason = f"Invalid arguments for {self.definition.name}. {fault}"
            raise MCPError(reason, INVALID_PARAMS) from None
        value = await self.function(values, context)
        if isinstance(value, PromptResult):
            return present(messages=value.messages, description=value.description, _meta=value.meta)
        messages = [_message(i) for i in (value if isinstance(value, list | tuple) else [value])]
        return present(messages=messages, description=self.definition.description)


def _message(item: Any) -> PromptMessage:
    if isinstance(item, PromptMessage):
        return item
    if not (isinstance(item, dict) and item.keys() == {"role", "content"}):
        return PromptMessage("user", as_block(item))
    content = item["content"] if isinstance(item["content"], dict) else as_block(item["content"])
    return msgspec.json.decode(dump(item | {"content": content}), type=PromptMessage)


class Completer:
    """Its function takes the text so far, then by name any other argument that it needs."""

    def __init__(self, implementation: Callable[..., Any]) -> None:
        self._function = Function(implementation)
        if not self._function.parameters or self._function.context_parameter:
            raise TypeError(f"{self._function.name} must take the text so far, and no Context.")

    async def complete(self, call: Call) -> Result:
        given = field(field(call.params, "context", dict, {}), "arguments", dict[str, str], {})
        first, *others = self._function.parameters.values()
        values = {p.name: given.get(p.name, p.default() if p.default else None) for p in others}
        values[first.name] = field(required(call.params, "argument", dict), "value", str, "")
        found = await self._function(values, None) or ()
        total = len(found) if hasattr(found, "__len__") else None
        first_few = map(str, islice(found, MAX_COMPLETIONS + 1))
        # A generator does its work only now.
        return completion(await in_thread(lambda: list(first_few)), total)


def completion(values: list[str], total: int | None) -> Result:
    more = len(values) > MAX_COMPLETIONS
    return {"completion": present(values=values[:MAX_COMPLETIONS], total=total, hasMore=more)}


def complete_from_schema(function: Function, call: Call) -> Result:
    """An enum or a `Literal` completes itself."""
    argument = required(call.params, "argument", dict)
    schema = function.schema["properties"].get(field(argument, "name", str), {})
    typed = field(argument, "value", str, "").casefold()
    options = [o for choice in schema.get("anyOf", [schema]) for o in choice.get("enum", [])]
    matches = [str(option) for option in options if str(option).casefold().startswith(typed)]
    return completion(matches, len(matches))
