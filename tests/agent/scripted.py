"""An HTTP model server that streams scripted replies, in OpenAI's format and in Anthropic's.

It shares no code with mcpyard, and refuses conversations that the real APIs refuse.
"""

import itertools
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.programs import PATIENCE

APIS = ["openai", "anthropic"]
TOKENS_IN, TOKENS_OUT = 100, 10


@dataclass
class Turn:
    """`say` may have {results}, and each call is a name and a dict or the arguments' own text."""

    say: str = ""
    calls: list = field(default_factory=list)
    stop: str | None = None
    reasoning: str | None = None
    counts_tokens: bool = True
    breaks_off: bool = False


@dataclass
class Refusal:
    status: int
    message: str


def call(name, /, **arguments):
    return Turn(calls=[(name, arguments)])


def together(*turns):
    return Turn(calls=[each for turn in turns for each in turn.calls])


REPORT = Turn("{results}")


class Asked:
    """One request, read the same way whichever API it came by."""

    def __init__(self, api, headers, body):
        self.api, self.headers, self.body = api, headers, body
        self.tools = {
            tool.get("function", tool)["name"]: tool.get("function", tool)
            for tool in body.get("tools", [])
        }
        self.system, self.prompts, self.results, self.turn = body.get("system"), [], [], 0
        self.pictures, self._open = 0, []
        for message in body["messages"]:
            self._read(message)
        assert not self._open, "A tool call has no result."

    def _read(self, message):
        role, content = message["role"], message["content"] or []
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        inner = [part for block in blocks for part in block.get("content", [])]
        self.pictures += sum(block["type"].startswith("image") for block in blocks + inner)
        if self.api == "anthropic":
            assert blocks, "A message is empty."
            assert all(b["text"].strip() for b in blocks + inner if b["type"] == "text")
        if role == "system":
            self.system = content
        elif role == "assistant":
            assert not self._open, "A tool call has no result."
            uses = [block for block in blocks if block["type"] == "tool_use"]
            self._open = [each["id"] for each in message.get("tool_calls", uses)]
            self.turn += 1
        elif role == "tool":
            self._take(message["tool_call_id"], content)
        else:
            for block in (block for block in blocks if block["type"] == "tool_result"):
                text = "Error: " * block["is_error"] + _text(block["content"])
                self._take(block["tool_use_id"], text)
            if text := _text(blocks):
                self.prompts.append(text)
                self.turn, self.results = 0, []

    def _take(self, call_id, text):
        self._open.remove(call_id)
        self.results.append(text)


def _text(blocks):
    return "\n".join(block["text"] for block in blocks if block["type"] == "text")


class Models:
    def __init__(self):
        self.requests = []
        self._scripts = {}
        self._numbers = itertools.count(1)
        self._closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.models = self
        self.origin = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()

    def entry(self, api="openai", **keys):
        url = self.origin + "/v1" * (api == "openai")
        return {"api": api, "baseUrl": url, "model": "scripted", "retries": 0, **keys}

    def script(self, *turns, prompt=None):
        """A prompt that gets these turns. The last repeats; a function gets the request."""
        prompt = prompt or f"Job {next(self._numbers)}."
        self._scripts[prompt] = turns
        return prompt

    def asked(self, prompt):
        return [request for request in self.requests if request.prompts[-1].endswith(prompt)]

    def silence(self, request):
        self._closing.wait(PATIENCE)
        return Turn()

    def _turn_for(self, request):
        self.requests.append(request)
        known = [prompt for prompt in list(self._scripts) if request.prompts[-1].endswith(prompt)]
        turns = self._scripts[known[-1]] if known else [f"You said: {request.prompts[-1]}"]
        turn = turns[min(request.turn, len(turns) - 1)]
        turn = turn(request) if callable(turn) else turn
        return Turn(turn) if isinstance(turn, str) else turn


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *words):
        pass

    def do_POST(self):
        api = {"/v1/chat/completions": "openai", "/v1/messages": "anthropic"}.get(self.path)
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        try:
            request = api and Asked(api, self.headers, body)
            turn = self.server.models._turn_for(request) if api else Refusal(404, "No such path.")
        except (AssertionError, KeyError, ValueError) as error:
            turn = Refusal(400, f"Invalid request: {error!r}")
        try:
            if isinstance(turn, Refusal):
                self._begin(turn.status, "application/json")
                self.wfile.write(json.dumps({"error": {"message": turn.message}}).encode())
            else:
                self._stream(api, turn, turn.say.replace("{results}", " | ".join(request.results)))
        except ConnectionError:
            pass

    def _begin(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("retry-after-ms", "1")
        self.end_headers()

    def _stream(self, api, turn, text):
        self._begin(200, "text/event-stream")
        numbers = self.server.models._numbers
        calls = [
            (f"call_{next(numbers)}", name, given if isinstance(given, str) else json.dumps(given))
            for name, given in turn.calls
        ]
        events = list((_chunks if api == "openai" else _events)(turn, text, calls))
        for event in events[: -3 if turn.breaks_off else None]:
            name = f"event: {event['type']}\n" if api == "anthropic" else ""
            data = event if isinstance(event, str) else json.dumps(event)
            self.wfile.write(f"{name}data: {data}\n\n".encode())


def _halves(text):
    return filter(None, (text[: len(text) // 2], text[len(text) // 2 :]))


def _chunks(turn, text, calls):
    def chunk(finish=None, **delta):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}

    yield chunk(role="assistant", reasoning_content=turn.reasoning)
    for piece in _halves(text):
        yield chunk(content=piece)
    for index, (call_id, name, arguments) in enumerate(calls):
        head = {"index": index, "id": call_id, "type": "function", "function": {"name": name}}
        yield chunk(tool_calls=[head])
        for piece in _halves(arguments):
            yield chunk(tool_calls=[{"index": index, "function": {"arguments": piece}}])
    stops = {None: "tool_calls" if calls else "stop", "cut": "length", "refusal": "content_filter"}
    stops["fault"] = "insufficient_system_resource"
    yield chunk(stops[turn.stop])
    usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
    yield {"choices": [], "usage": usage if turn.counts_tokens else None}
    yield "[DONE]"


def _events(turn, text, calls):
    usage = {"input_tokens": TOKENS_IN - 30, "cache_read_input_tokens": 30}
    message = {"role": "assistant", "content": [], "usage": usage if turn.counts_tokens else {}}
    yield {"type": "message_start", "message": message}
    blocks = []
    if turn.reasoning:
        deltas = [("thinking", "thinking", turn.reasoning), ("signature", "signature", "signed")]
        blocks.append(({"type": "thinking", "thinking": ""}, deltas))
    blocks.append(({"type": "text", "text": ""}, [("text", "text", t) for t in _halves(text)]))
    for call_id, name, arguments in calls:
        deltas = [("input_json", "partial_json", piece) for piece in _halves(arguments)]
        blocks.append(({"type": "tool_use", "id": call_id, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for kind, key, piece in deltas:
            delta = {"type": f"{kind}_delta", key: piece}
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    stops = {None: "tool_use" if calls else "end_turn", "cut": "max_tokens", "refusal": "refusal"}
    stops["fault"] = "schema_enforcement_failed"
    usage = {"output_tokens": TOKENS_OUT} if turn.counts_tokens else {}
    yield {"type": "message_delta", "delta": {"stop_reason": stops[turn.stop]}, "usage": usage}
    yield {"type": "message_stop"}
