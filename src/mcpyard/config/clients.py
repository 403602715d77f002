"""The clients whose files mcpyard knows: where each keeps its servers, and what its words mean."""

import os
import sys
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from mcpyard.config.documents import Document


class ClientApp(Struct, frozen=True):
    name: str
    title: str
    # The user's files, with the one to create last. * marks those that are only ever read.
    files: tuple[str, ...] = ()
    endings: tuple[str, ...] = ()  # How the paths of its files end.
    section: str = "mcpServers"
    own_keys: tuple[str, ...] = ()  # Keys of an entry that point to this client.
    timeout_unit: Literal["seconds", "milliseconds"] | None = None
    states_type: bool = False

    def user_files(self) -> list[Path]:
        """Those that exist."""
        places = (_place(pattern) for pattern in self.files)
        return [path for base, rest in places for path in sorted(base.glob(rest))]

    def install_file(self) -> Path | None:
        places = [_place(pattern) for pattern in self.files if not pattern.startswith("*")]
        existing = (path for base, rest in places for path in sorted(base.glob(rest)))
        return next(existing, Path(*places[-1]) if places else None)


_CLINE = "User/globalStorage/saoudrizwan.claude-dev/settings/cline_mcp_settings.json"

CLAUDE_DESKTOP = ClientApp(
    "claude-desktop",
    "Claude Desktop",
    files=(
        "local/Packages/Claude_*/LocalCache/Roaming/Claude/claude_desktop_config.json",
        "app/[Cc]laude/claude_desktop_config.json",
        "app/Claude/claude_desktop_config.json",
    ),
    endings=("claude_desktop_config.json",),
)
CLAUDE_CODE = ClientApp(
    "claude-code",
    "Claude Code",
    files=("claude/.claude.json",),
    endings=("/.claude.json", "/.mcp.json"),
    own_keys=("headersHelper",),
    timeout_unit="milliseconds",
    states_type=True,
)
CURSOR = ClientApp("cursor", "Cursor", ("home/.cursor/mcp.json",), ("/.cursor/mcp.json",))
VSCODE = ClientApp(
    "vscode",
    "VS Code",
    files=(
        "app/Code/User/mcp.json",
        "*app/Code/User/profiles/*/mcp.json",
        "*app/Code - Insiders/User/mcp.json",
    ),
    endings=("/.vscode/mcp.json", "/User/mcp.json"),
    section="servers",
    states_type=True,
)
WINDSURF = ClientApp(
    "windsurf",
    "Windsurf",
    files=("config/devin/mcp_config.json", "home/.codeium/windsurf/mcp_config.json"),
    endings=("/windsurf/mcp_config.json", "/devin/mcp_config.json"),
)
CLINE = ClientApp(
    "cline",
    "Cline",
    files=(f"app/Code/{_CLINE}", f"app/Cursor/{_CLINE}", f"app/Code/{_CLINE}"),
    endings=("cline_mcp_settings.json",),
    own_keys=("autoApprove", "alwaysAllow", "transportType"),
    timeout_unit="seconds",
)
ZED = ClientApp(
    "zed",
    "Zed",
    files=("config/zed/settings.json",),
    endings=("/zed/settings.json", "/.zed/settings.json"),
    section="context_servers",
    timeout_unit="seconds",
)
CODEX = ClientApp(
    "codex", "Codex CLI", ("codex/config.toml",), ("/.codex/config.toml",), "mcp_servers"
)
GEMINI = ClientApp(
    "gemini",
    "Gemini CLI",
    files=("home/.gemini/settings.json",),
    endings=("/.gemini/settings.json",),
    own_keys=("httpUrl", "trust", "excludeTools"),
    timeout_unit="milliseconds",
)
CHERRY = ClientApp(
    "cherry-studio",
    "Cherry Studio",
    own_keys=("isActive", "baseUrl", "disabledAutoApproveTools"),
    timeout_unit="seconds",
)

_ALL = (CLAUDE_DESKTOP, CLAUDE_CODE, CURSOR, VSCODE, WINDSURF, CLINE, ZED, CODEX, GEMINI, CHERRY)
CLIENTS = {client.name: client for client in _ALL}

_PROJECT_FOLDERS = (".cursor", ".vscode", ".zed", ".codex", ".gemini")


def _place(pattern: str) -> tuple[Path, str]:
    from platformdirs import user_config_path

    home, app = Path.home(), user_config_path(roaming=True)
    bases = {
        "home": home,
        "app": app,
        "local": user_config_path(),
        "config": home / ".config" if sys.platform == "darwin" else app,
        "claude": Path(os.environ.get("CLAUDE_CONFIG_DIR") or home),
        "codex": Path(os.environ.get("CODEX_HOME") or home / ".codex"),
    }
    base, _, rest = pattern.removeprefix("*").partition("/")
    return bases[base].expanduser().absolute(), rest


def client_of_file(document: Document) -> ClientApp | None:
    """By its path or, failing that, by keys that no other client has."""
    path = Path(os.path.abspath(document.path)).as_posix()
    if by_path := next((client for client in _ALL if path.endswith(client.endings)), None):
        return by_path
    has = document.data.__contains__
    if not has("mcpServers"):
        if document.get("mcp", "servers"):
            return VSCODE
        return next((client for client in _ALL if has(client.section)), None) or (
            CLAUDE_CODE if has("projects") else None
        )
    if has("projects") or has("numStartups"):
        return CLAUDE_CODE
    if (
        has("selectedAuthType")
        or document.get("security", "auth")
        or document.get("mcp", "allowed")
    ):
        return GEMINI
    return None


def client_of_entry(entry: dict[str, Any]) -> ClientApp | None:
    """For an entry that was pasted into a file of no known client."""
    likely = [client for client in _ALL if not entry.keys().isdisjoint(client.own_keys)]
    return likely[0] if len(likely) == 1 else None


def project_of(path: Path) -> Path | None:
    """The project that a file belongs to, if it is not one of the user's."""
    path = Path(os.path.abspath(path))
    if path.name == ".mcp.json":
        return path.parent
    folder = path.parent.parent
    if path.parent.name in _PROJECT_FOLDERS and folder.resolve() != Path.home().resolve():
        return folder
    return None
