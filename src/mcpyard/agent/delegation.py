"""An agent as a tool: how it is described, and how its run reads as a result."""

from mcpyard.core.call import Result, tool_error
from mcpyard.store.transcripts import Run
from mcpyard.wire.fields import Fields

SCHEMA: Fields = {
    "type": "object",
    "properties": {
        "prompt": {
            "type": "string",
            "minLength": 1,
            "description": "The whole job. The agent sees nothing else of this conversation.",
        }
    },
    "required": ["prompt"],
}


def described(name: str, description: str | None) -> str:
    return f"Hand a job to the agent {name}, and get its answer. {description or ''}".rstrip()


def as_result(run: Run) -> Result:
    if run.status == "completed":
        return {"content": [{"type": "text", "text": run.answer or "(No answer.)"}]}
    so_far = f"\nIts answer so far: {run.answer}" if run.answer else ""
    return tool_error(f"The agent {run.agent} did not finish (run {run.id}). {run.error}{so_far}")
