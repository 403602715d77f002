"""Telling the user how to add an extra to this very installation."""

import json
import shlex
import sys
from importlib.util import find_spec


def installing(extra: str) -> str:
    """The command. It names the source that mcpyard came from, so it fetches no namesake."""
    from importlib.metadata import distribution

    source = json.loads(distribution("mcpyard").read_text("direct_url.json") or "{}")
    url, vcs = source.get("url"), source.get("vcs_info")
    if vcs:
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    wanted = [f"mcpyard[{extra}] @ {url}" if url else f"mcpyard[{extra}]"]
    if source.get("dir_info", {}).get("editable"):
        from urllib.request import url2pathname

        wanted = ["-e", f"{url2pathname(url.removeprefix('file://'))}[{extra}]"]
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *wanted])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *wanted])
