"""The four model APIs that the clients speak: what a request shows, and how to reply to it.

A reply is a list of events. It calls one tool or, with no call, ends the conversation.
"""

import json
from typing import NamedTuple

_DONE = "Done."


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: dict


class Anthropic:
    path = "/messages"

    def tools(self, request):
        return {tool["name"]: tool for tool in request.get("tools", [])}

    def result(self, request):
        blocks = [b for m in request["messages"] for b in m["content"] if isinstance(b, dict)]
        last = [block for block in blocks if block["type"] == "tool_result"][-1]
        return {key: last[key] for key in ("content", "is_error") if key in last}

    def reply(self, call):
        block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": _DONE}
        if call:
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": f"msg_{call.id if call else 'last'}", "type": "message", "usage": usage}
        message |= {"role": "assistant", "model": "scripted", "content": [], "stop_reason": None}
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": stop, "usage": usage},
            {"type": "message_stop"},
        ]


class Responses:
    """A tool in a namespace is called NAMESPACE.NAME here."""

    path = "/responses"

    def tools(self, request):
        found = {}
        for tool in request.get("tools", []):
            if tool["type"] == "namespace":
                found |= {f"{tool['name']}.{inner['name']}": inner for inner in tool["tools"]}
            else:
                found[tool.get("name", tool["type"])] = tool
        return found

    def result(self, request):
        return [item["output"] for item in request["input"] if "output" in item][-1]

    def reply(self, call):
        content = [{"type": "output_text", "text": _DONE}]
        item = {"type": "message", "role": "assistant", "id": "last", "content": content}
        if call:
            space, _, name = call.name.rpartition(".")
            item = {"type": "function_call", "call_id": call.id, "name": name}
            item |= {"namespace": space or None, "arguments": json.dumps(call.arguments)}
        usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
        return [
            {"type": "response.created", "response": {"id": "reply"}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"id": "reply", "usage": usage}},
        ]


class GenerateContent:
    path = ":streamGenerateContent"

    def tools(self, request):
        groups = request.get("tools", [])
        return {t["name"]: t for group in groups for t in group.get("functionDeclarations", [])}

    def result(self, request):
        parts = [part for content in request["contents"] for part in content["parts"]]
        return [p["functionResponse"]["response"] for p in parts if "functionResponse" in p][-1]

    def reply(self, call):
        part = {"text": _DONE}
        if call:
            part = {"functionCall": {"name": call.name, "args": call.arguments}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
        return [{"candidates": [candidate], "usageMetadata": usage}]


class ChatCompletions:
    path = "/chat/completions"

    def tools(self, request):
        definitions = [tool[tool["type"]] for tool in request.get("tools", [])]
        return {definition["name"]: definition for definition in definitions}

    def result(self, request):
        return [m["content"] for m in request["messages"] if m["role"] == "tool"][-1]

    def reply(self, call):
        delta = {"role": "assistant", "content": _DONE}
        if call:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            calls = [{"index": 0, "id": call.id, "type": "function", "function": function}]
            delta = {"role": "assistant", "tool_calls": calls}
        chunk = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        end = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        return [
            {**chunk, "choices": [{"index": 0, "delta": delta}]},
            {**chunk, "choices": [end], "usage": usage},
            "[DONE]",
        ]


APIS = [Anthropic(), Responses(), GenerateContent(), ChatCompletions()]
