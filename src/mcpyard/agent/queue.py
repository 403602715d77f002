"""The queue of submitted runs, on DBOS over the hub's database.

Each run is a DBOS workflow, in a queue for its agent. DBOS gives it to one hub, limits how many
run at once in all hubs, and hands it out again when that hub has gone. What the run has done so
far is in its transcript, which holds the order of parallel steps and survives an upgrade.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dbos import DBOS, SetWorkflowID, WorkflowStatus
from filelock import FileLock, Timeout

from mcpyard.agent.runner import AgentRunner
from mcpyard.config.sections import AgentEntry
from mcpyard.core.faults import NotFound
from mcpyard.store.database import StoreError
from mcpyard.store.runs import LEASE_SECONDS

log = logging.getLogger("mcpyard")

_ATTEMPTS = 50  # A run that takes its hub down must not do so for ever.
_SETTLE_SECONDS = 0.03  # For DBOS to record an end. If it takes longer, its own poll follows.
_LIVE = ("ENQUEUED", "PENDING", "DELAYED")


class RunQueue:
    """DBOS blocks, and runs workflows on a loop of its own, so it is used from threads."""

    def __init__(self, runner: AgentRunner, on_end: Callable[[], object]) -> None:
        """`on_end` is called, on the hub's loop, when a run has left its place to the next."""
        self._runner = runner
        self._locks = runner.hub.home.state / "runners"
        self._lock = FileLock(self._locks / runner.id, thread_local=False)
        self._limits: dict[str, int] = {}
        self._is_open = False
        hub_loop = asyncio.get_running_loop()

        @DBOS.workflow(name="run", max_recovery_attempts=_ATTEMPTS)
        async def workflow(run_id: str) -> None:
            work = asyncio.run_coroutine_threadsafe(runner.resume(run_id), hub_loop)
            with suppress(NotFound, StoreError):  # If it is still unfinished, it is queued again.
                await asyncio.wrap_future(work)
            hub_loop.call_soon_threadsafe(hub_loop.call_later, _SETTLE_SECONDS, on_end)

        self._workflow = workflow

    def _open(self) -> None:
        runner = self._runner
        self._locks.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._lock.acquire()
        self._is_open = True
        try:
            DBOS(
                config={
                    "name": f"mcpyard-{runner.queue}",
                    "system_database_url": runner.hub.database.url,
                    "application_version": runner.queue,
                    "executor_id": runner.id,
                    "enable_otlp": False,
                    "use_listen_notify": False,
                    "sys_db_pool_size": 4,
                    "log_level": "CRITICAL",  # It logs tracebacks for what `reconcile` reports.
                }
            )
            DBOS.launch()
        except Exception:
            self._is_open = False
            DBOS.destroy()
            raise

    async def close(self) -> None:
        if self._is_open:
            await asyncio.to_thread(DBOS.destroy, destroy_registry=True)
            with suppress(StoreError):
                await self._runner.runs.release(self._runner.id)
        self._lock.release(force=True)
        (self._locks / self._runner.id).unlink(missing_ok=True)

    async def reconcile(self, waiting: dict[str, str]) -> None:
        """Bring DBOS into line with the runs that are waiting, and find hubs that have gone."""
        workflows = await asyncio.to_thread(self._enqueue, waiting)
        holders: dict[str, float] = {}
        for workflow in workflows:
            if workflow.status == "MAX_RECOVERY_ATTEMPTS_EXCEEDED":
                reason = f"It was given up, because its hub stopped {_ATTEMPTS} times."
                await self._runner.runs.cancel(workflow.workflow_id, reason)
            elif workflow.status == "PENDING" and (holder := workflow.executor_id):
                holders[holder] = max(holders.get(holder, 0), (workflow.updated_at or 0) / 1000)
        holders.pop(self._runner.id, None)
        if gone := [holder for holder, at in holders.items() if await self._has_gone(holder, at)]:
            log.info("Resuming the runs of a hub that has stopped.")
            await asyncio.to_thread(DBOS.recover_workflows, gone)
        over = [workflow.workflow_id for workflow in workflows if workflow.status not in _LIVE]
        await asyncio.to_thread(self._clear, over)

    def _enqueue(self, waiting: dict[str, str]) -> list[WorkflowStatus]:
        if not self._is_open:
            self._open()
        agents = self._runner.hub.config.settings.agents
        for agent in {*agents, *waiting.values()}:
            limit = agents.get(agent, AgentEntry()).concurrency
            if self._limits.get(agent) != limit:
                name = self._name(agent)
                DBOS.register_queue(name, global_concurrency=limit, on_conflict="always_update")
                self._limits[agent] = limit
        workflows = DBOS.list_workflows(
            app_version=self._runner.queue, load_input=False, load_output=False
        )
        known = {workflow.workflow_id for workflow in workflows}
        for run_id, agent in waiting.items():
            if run_id not in known:
                with SetWorkflowID(run_id):  # So it is queued once, however many hubs try.
                    DBOS.enqueue_workflow(self._name(agent), self._workflow, run_id)
        return workflows

    def _clear(self, over: list[str]) -> None:
        if over:
            DBOS.delete_workflows(over)
        for agent in self._limits:
            DBOS.wake_queue(self._name(agent))

    def _name(self, agent: str) -> str:
        return f"{self._runner.queue}-{agent}"

    async def _has_gone(self, runner_id: str, took_a_run_at: float) -> bool:
        """A hub with this home holds a lock while it lives. Any other has a lease."""
        path = self._locks / Path(runner_id).name
        if path.exists():
            try:
                with FileLock(path, timeout=0):
                    path.unlink(missing_ok=True)
            except Timeout:
                return False
            await self._runner.runs.release(runner_id)
            return True
        seen = await self._runner.runs.last_seen(runner_id)
        return seen == 0 or time.time() - max(seen or 0, took_a_run_at) > LEASE_SECONDS
