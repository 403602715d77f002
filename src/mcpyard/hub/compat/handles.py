"""Long calls, turned into a handle to wait on, for clients that give up after a fixed time."""

import asyncio
import os

from msgspec.structs import replace

from mcpyard.core.background import Background
from mcpyard.core.call import Call, Handler, InputRequired, Outcome
from mcpyard.wire.errors import MCPError, ToolError
from mcpyard.wire.fields import Fields, plain
from mcpyard.wire.methods import PROGRESS

WAIT_FOR_RESULT = "hub__wait_for_result"
MAX_HANDLES = 256
KEPT_SECONDS = 3600


class _Job:
    def __init__(self, handler: Handler, call: Call) -> None:
        self.handler = handler
        self.call = call
        self.watcher: Call | None = call
        self.progress = ""
        # None while it awaits answers.
        self.attempt: asyncio.Task[Outcome | MCPError] | None = None
        self.asked: InputRequired | None = None
        self.expiry: asyncio.TimerHandle | None = None

    def emit(self, method: str, params: Fields) -> None:
        if method == PROGRESS:
            report = plain(params)
            of_total = f" of {report['total']}" if "total" in report else ""
            done = f"{report.get('progress')}{of_total} {report.get('message', '')}"
            self.progress = f" Progress: {done.rstrip()}"
        if self.watcher:
            self.watcher.emit(method, params)


class Handles:
    def __init__(self, replica_id: str) -> None:
        self._replica_id = replica_id
        self._jobs: dict[str, _Job] = {}
        self._background = Background()

    def __len__(self) -> int:
        return len(self._jobs)

    async def call(self, handler: Handler, call: Call, patience: float) -> Outcome:
        if len(self._jobs) >= MAX_HANDLES:
            return await handler(call)  # Slow is better than refused.
        job = _Job(handler, call)
        attempt = self._begin(job, call)
        try:
            await asyncio.wait([attempt], timeout=patience)
        except asyncio.CancelledError:
            attempt.cancel()
            raise
        if attempt.done():
            return _outcome(attempt)
        handle = self._replica_id + os.urandom(12).hex()
        self._jobs[handle] = job
        if call.exchange:
            call.exchange.continues = attempt
        return self._still_running(handle, job)

    async def wait(self, call: Call, handle: str, patience: float) -> Outcome:
        """Giving this up leaves the call running. Its questions are asked through this one."""
        job = self._jobs.get(handle)
        if job is None:
            raise ToolError(
                "There is no such handle. Its result was already given, or has expired."
            )
        if job.attempt is None:
            if job.asked and not (call.answers or call.state):
                return job.asked
            again = replace(
                job.call, answers=call.answers, state=call.state, exchange=call.exchange
            )
            begun = self._begin(job, again)
            if call.exchange:  # This is that round's record, however long the round takes.
                call.exchange.continues = begun
        attempt, job.watcher = job.attempt, call
        assert attempt is not None
        await asyncio.wait([attempt], timeout=patience)
        if not attempt.done():
            return self._still_running(handle, job)
        outcome = None if attempt.cancelled() else attempt.result()
        if isinstance(outcome, InputRequired):
            job.attempt, job.asked = None, outcome
        else:
            self._drop(handle)
        return _outcome(attempt)

    def _begin(self, job: _Job, call: Call) -> asyncio.Task[Outcome | MCPError]:
        inner = replace(call, emit=job.emit)

        async def attempt() -> Outcome | MCPError:
            try:
                return await job.handler(inner)
            except MCPError as error:
                return error

        job.attempt = self._background.spawn(attempt())
        return job.attempt

    def _still_running(self, handle: str, job: _Job) -> Outcome:
        job.watcher = None
        if job.expiry:
            job.expiry.cancel()
        job.expiry = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._drop, handle)
        text = (
            f"The tool is still running. Do not call it again: call {WAIT_FOR_RESULT} with handle "
            f'"{handle}" to get its result.{job.progress}'
        )
        return {"content": [{"type": "text", "text": text}]}

    def _drop(self, handle: str) -> None:
        if job := self._jobs.pop(handle, None):
            for pending in (job.attempt, job.expiry):
                if pending:
                    pending.cancel()

    async def close(self) -> None:
        for handle in list(self._jobs):
            self._drop(handle)
        await self._background.close()


def _outcome(attempt: asyncio.Task[Outcome | MCPError]) -> Outcome:
    outcome = MCPError("The call was cancelled.") if attempt.cancelled() else attempt.result()
    if isinstance(outcome, MCPError):
        raise outcome
    return outcome
