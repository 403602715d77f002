"""What a child process writes to stderr: logged as time allows, and its last lines kept."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable

from mcpyard.core.warnings import LONGEST_QUOTE, excerpt
from mcpyard.transport.pacing import TURN_SECONDS

log = logging.getLogger("mcpyard.stderr")

OnLine = Callable[[str], None]

_LAST_LINES = 10
_BACKLOG_BYTES = 1024 * 1024
_FINAL_LINES = 1000  # Of a backlog, when the process has ended.
_REST_PER_WORK = 9  # So that a flood gets a tenth of our time.
_GULP_BYTES = 256 * 1024
_GULP_SECONDS = 0.01


class StderrReader:
    """A process must not have to wait for its log. So in a flood, the oldest lines are left out."""

    def __init__(self, name: str, redact: Callable[[str], str], on_line: OnLine | None) -> None:
        self._on_line = on_line
        self.pipe: asyncio.ReadTransport | None = None
        self._paused = False
        self._name = name
        self._redact = redact
        self._partial = b""
        self._backlog = bytearray()  # Whole lines.
        self._left_out = 0
        self._gulped = 0
        self._last: deque[bytes] = deque(maxlen=_LAST_LINES)
        self._next_turn: asyncio.TimerHandle | None = None

    def last_lines(self) -> list[str]:
        return [excerpt(line, self._redact) for line in self._last]

    def feed(self, data: bytes) -> None:
        self._slow_down(len(data))
        lines, newline, partial = (self._partial + data).rpartition(b"\n")
        self._partial = partial[: LONGEST_QUOTE + 1]
        self._backlog += lines + newline
        if len(self._backlog) > _BACKLOG_BYTES:
            self._leave_out(self._backlog.rfind(b"\n", 0, -_BACKLOG_BYTES) + 1)
        if self._next_turn is None:
            self._work_and_rest()

    def _slow_down(self, size: int) -> None:
        """Merely reading would take a whole core, if the process did nothing but write."""
        self._gulped += size
        if self._gulped >= _GULP_BYTES and self.pipe and not self._paused:
            self._gulped, self._paused = 0, True
            self.pipe.pause_reading()
            asyncio.get_running_loop().call_later(_GULP_SECONDS, self._read_on)

    def _read_on(self) -> None:
        self._paused = False
        if self.pipe and not self.pipe.is_closing():
            self.pipe.resume_reading()

    def _leave_out(self, size: int) -> None:
        self._left_out += self._backlog.count(b"\n", 0, size)
        del self._backlog[:size]

    def _work_and_rest(self) -> None:
        self._next_turn = None
        if self._backlog:
            rest = self._take_turn() * _REST_PER_WORK
            self._next_turn = asyncio.get_running_loop().call_later(
                max(rest, TURN_SECONDS), self._work_and_rest
            )

    def _take_turn(self) -> float:
        """Returns how long it took."""
        began, is_wanted = time.monotonic(), self._on_line or log.isEnabledFor(logging.INFO)
        if self._left_out:
            self._tell(f"[{self._left_out} lines of a flood are left out]")
            self._left_out = 0
        while self._backlog and time.monotonic() - began < TURN_SECONDS:
            end = self._backlog.index(b"\n")
            line = bytes(self._backlog[: min(end, LONGEST_QUOTE + 1)])
            del self._backlog[: end + 1]
            if line.strip():
                self._last.append(line)
                if is_wanted:
                    self._tell(excerpt(line, self._redact))
        return time.monotonic() - began

    def _tell(self, text: str) -> None:
        log.info("%s: %s", self._name, text)
        if self._on_line:
            self._on_line(text)

    async def finish(self) -> None:
        """The process has ended."""
        if self._next_turn:
            self._next_turn.cancel()
        self._backlog = (self._backlog + self._partial).rstrip() + b"\n"
        self._partial = b""
        earlier, *final = self._backlog.rsplit(b"\n", _FINAL_LINES + 1)
        if len(final) > _FINAL_LINES:
            self._leave_out(len(earlier) + 1)
        while self._backlog:
            self._take_turn()
            await asyncio.sleep(0)
