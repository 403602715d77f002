"""Agents and their runs."""

from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from mcpyard.app.agents import AgentInfo
from mcpyard.app.runtime import Runtime
from mcpyard.core.caller import Identity
from mcpyard.store.runs import RunQuery, Runs
from mcpyard.store.transcripts import Run
from mcpyard.web.routes import ApiRoute


class Submission(Struct, forbid_unknown_fields=True):
    """A job for an agent."""

    agent: str
    prompt: Annotated[str, Meta(min_length=1)]


def agent_routes(hub: Runtime) -> list[ApiRoute]:
    runs = Runs(hub.database)

    async def list_agents() -> list[AgentInfo]:
        """List the configured agents, each with what keeps it from working, if anything does."""
        return await hub.agents.described()

    async def submit_run(body: Submission, caller: Identity) -> Run:
        """Queue a job. It runs with the caller's rights, and survives a restart of the hub."""
        return await hub.agents.submit(body.agent, body.prompt, caller)

    async def list_runs(query: RunQuery) -> list[Run]:
        """List runs, the newest first, without their steps."""
        return await runs.find(query)

    async def get_run(id: str) -> Run:
        """Get a run as a tree of model turns, tool calls and the runs that those began."""
        return (await runs.get(id)).run

    async def follow_run(id: str) -> AsyncIterator[Run]:
        """Get the tree now and after each change, until the run ends."""
        await runs.get(id)  # An unknown run is refused while the status can still say so.
        return runs.follow(id)

    async def cancel_run(id: str) -> Run:
        """Cancel a run, with its calls in flight and its delegates."""
        run = await runs.cancel(id)
        await hub.changes.catch_up()
        return run

    return [
        ApiRoute("GET", "/api/agents", list_agents),
        ApiRoute("POST", "/api/runs", submit_run),
        ApiRoute("GET", "/api/runs", list_runs),
        ApiRoute("GET", "/api/runs/{id}", get_run),
        ApiRoute("GET", "/api/runs/{id}/follow", follow_run),
        ApiRoute("POST", "/api/runs/{id}/cancel", cancel_run),
    ]
