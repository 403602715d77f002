"""Notes that the client's model condenses, once the user agrees.

Try it with `mcpyard run examples/notebook.py`. The same code serves clients of every revision.
"""

from mcpyard import Context, Server, ToolError
from mcpyard.types import ToolAnnotations

server = Server("notebook", version="1.0.0")
notes: list[str] = []


@server.resource("notebook://notes")
async def all_notes() -> str:
    """Every note, one to a line."""
    return "\n".join(notes)


@server.tool
async def add_note(text: str) -> str:
    """Write a note."""
    notes.append(text)
    server.resource_updated("notebook://notes")
    return f"That is note {len(notes)}."


@server.tool(annotations=ToolAnnotations(destructive_hint=True))
async def condense(ctx: Context) -> str:
    """Replace all the notes with a summary."""
    originals = notes.copy()
    if not originals:
        raise ToolError("There are no notes yet.")
    summary = await ctx.sample("Summarize these notes in one line:\n" + "\n".join(originals))
    if not await ctx.confirm(f"Replace {len(originals)} notes with this?\n{summary.text}"):
        return "The notes were kept."
    # Other calls go on while this one waits for its answers.
    if notes[: len(originals)] != originals:
        raise ToolError("The notes have changed in the meantime. Try again.")
    notes[: len(originals)] = [summary.text]
    server.resource_updated("notebook://notes")
    return f"The notes are now: {summary.text}"


if __name__ == "__main__":
    server.run()
