"""Where each client keeps its file on Linux, and a way to make one."""

import json

import tomlkit

PATHS = {
    "claude-desktop": ".config/Claude/claude_desktop_config.json",
    "claude-code": ".claude.json",
    "cursor": ".cursor/mcp.json",
    "vscode": ".config/Code/User/mcp.json",
    "windsurf": ".codeium/windsurf/mcp_config.json",
    "cline": ".config/Code/User/globalStorage/saoudrizwan.claude-dev/settings/"
    "cline_mcp_settings.json",
    "zed": ".config/zed/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
}
SECTIONS = {"vscode": "servers", "zed": "context_servers", "codex": "mcp_servers"}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=2)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def client_file(user, client, servers, **top_level):
    document = {SECTIONS.get(client, "mcpServers"): servers, **top_level}
    return put(user / PATHS[client], tomlkit.dumps(document) if client == "codex" else document)


def mode(path):
    return path.stat().st_mode & 0o777
