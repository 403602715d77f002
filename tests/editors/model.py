"""A model that the test plays: it holds each request until the test says which tool to call."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

from tests.editors.apis import APIS


class Conversation:
    def __init__(self, prompt):
        self.prompt = prompt
        self.requests = Queue()  # The API, and the body.
        self.replies = Queue()  # A ToolCall, or None for the last reply.


class Model(ThreadingHTTPServer):
    def __init__(self, listener):
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.url = "http://{}:{}".format(*self.server_address)
        self.conversations = []

    def new_conversation(self):
        self.conversations.append(Conversation(f"Begin conversation {len(self.conversations)}."))
        return self.conversations[-1]

    def decide(self, api, body):
        """Requests with no tools are the client's own, such as for a title."""
        request = json.loads(body)
        for conversation in reversed(self.conversations):
            if conversation.prompt in body and api.tools(request):
                conversation.requests.put((api, request))
                return conversation.replies.get()
        return None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        api = next((api for api in APIS if self.path.partition("?")[0].endswith(api.path)), None)
        if api is None:
            return self.send_error(404)
        events = api.reply(self.server.decide(api, body))
        stream = "".join(map(_as_sse, events)).encode()
        with suppress(ConnectionError):  # The client was killed meanwhile.
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(stream)))
            self.end_headers()
            self.wfile.write(stream)

    def log_message(self, *arguments):
        pass


def _as_sse(event):
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@contextmanager
def serving(listener):
    model = Model(listener)
    threading.Thread(target=model.serve_forever, args=[0.05], daemon=True).start()
    try:
        yield model
    finally:
        model.shutdown()
        for conversation in model.conversations:
            conversation.replies.put(None)
