"""One headless run of a real client, seen and steered from the model's side."""

import json
import os
import re
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from queue import Empty

import pytest

from tests.editors.apis import ToolCall

# Several clients, a hub and its servers may be starting at once on few cores.
SLOW_START = 100


class Window:
    """It stays open, with its servers, for as long as the model withholds its last reply."""

    def __init__(self, client, conversation, process, output):
        self.client, self.process, self._output = client, process, output
        self._conversation = conversation
        self._calls = 0
        threading.Thread(target=self._notice_end, daemon=True).start()
        self.api, self.request = self._next_event()

    def _notice_end(self):
        self.process.wait()
        self._conversation.requests.put(None)

    def _next_event(self, patience=SLOW_START):
        with suppress(Empty):
            if event := self._conversation.requests.get(timeout=patience):
                return event
        pytest.fail(f"{self.client} sent the model nothing more:\n{self._output.read_text()}")

    @property
    def tools(self):
        """The definitions that the model was last offered, by name: the client's own too."""
        return self.api.tools(self.request)

    def tools_of(self, server):
        prefix = self.client.tool_name.format(server, "")
        return sorted(name.removeprefix(prefix) for name in self.tools if name.startswith(prefix))

    @property
    def instructions(self):
        """Their lines, sorted, since a client may order servers by when they came up."""
        sections = re.findall(self.client.instructions, json.dumps(self.request))
        return sorted(line for section in sections for line in section.split("\\n"))

    def begin(self, server, tool, **arguments):
        """The model calls the tool, whether or not it was offered."""
        self._calls += 1
        name = self.client.tool_name.format(server, tool)
        self._conversation.replies.put(ToolCall(f"call_{self._calls}", name, arguments))

    def result(self, patience=SLOW_START):
        self.api, self.request = self._next_event(patience)
        result = self.api.result(self.request)
        text = result if isinstance(result, str) else json.dumps(result)
        return re.sub(r"Wall time: [\d.]+ seconds", "", text)  # Codex adds it.

    def call(self, server, tool, **arguments):
        self.begin(server, tool, **arguments)
        return self.result()

    @contextmanager
    def holding(self, server):
        """The probe is at work on a call of this window until the block ends."""
        pipe = self._output.with_suffix(".pipe")
        os.mkfifo(pipe)
        self.begin(server, "hold", text=str(pipe))
        # Opening waits until the server has opened the other end, which a refused call never does.
        events = self._conversation.requests
        threading.Thread(target=lambda: events.put(pipe.open("w")), daemon=True).start()
        event = self._next_event()
        if isinstance(event, tuple):
            pytest.fail(f"The call ended at once: {event[0].result(event[1])}")
        with event:
            yield
        pipe.unlink()

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is None and self.process.poll() is None:
            self._conversation.replies.put(None)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(SLOW_START)
            assert self.process.returncode == 0, self._output.read_text()
