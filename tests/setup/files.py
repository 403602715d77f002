"""Where each client keeps its file on Linux, and a way to make one."""

import json
import tomllib

import json5
import tomlkit

PATHS = {
    "claude-desktop": ".config/Claude/claude_desktop_config.json",
    "claude-code": ".claude.json",
    "cursor": ".cursor/mcp.json",
    "vscode": ".config/Code/User/mcp.json",
    "windsurf": ".codeium/windsurf/mcp_config.json",
    "cline": ".cline/data/settings/cline_mcp_settings.json",
    "zed": ".config/zed/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
    "opencode": ".config/opencode/opencode.json",
    "copilot": ".copilot/mcp-config.json",
}
SECTIONS = {
    "vscode": "servers",
    "zed": "context_servers",
    "codex": "mcp_servers",
    "opencode": "mcp",
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=2)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def client_file(user, client, servers, **top_level):
    document = {SECTIONS.get(client, "mcpServers"): servers, **top_level}
    return put(user / PATHS[client], tomlkit.dumps(document) if client == "codex" else document)


def servers_in(path, client):
    text = path.read_text(encoding="utf-8-sig")
    document = tomllib.loads(text) if client == "codex" else json5.loads(text)
    return document.get(SECTIONS.get(client, "mcpServers"), {})


def argv_of(entry):
    command = entry["command"]
    return command if isinstance(command, list) else [command, *entry.get("args", [])]


def env_of(entry):
    return entry.get("env") or entry.get("environment") or {}


def mode(path):
    return path.stat().st_mode & 0o777
