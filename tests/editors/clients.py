"""The five clients: how each is pointed at the model, run headless, and given a server."""

import json
import tomllib
from contextlib import contextmanager

import tomlkit


def _read(file):
    parse = tomllib.loads if file.suffix == ".toml" else json.loads
    return parse(file.read_text()) if file.exists() else {}


@contextmanager
def _editing(file):
    yield (data := _read(file))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(tomlkit.dumps(data) if file.suffix == ".toml" else json.dumps(data, indent=2))


def merge_into(file, changes):
    """Adds to a JSON or TOML file, table by table and list by list."""
    with _editing(file) as data:
        _merge(data, changes)


def _merge(data, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and key in data:
            _merge(data[key], value)
        elif isinstance(value, list) and key in data:
            data[key] += value
        else:
            data[key] = value


class Client:
    name: str  # As `mcpyard install` takes it.
    client_info: str  # The name that it gives to servers.
    file: str  # In the user's home. It has the servers under `key`.
    command: tuple
    tool_name: str  # As the model sees a server's tool.
    instructions: str  # Finds the servers' instructions in a request, written as JSON.
    key = "mcpServers"

    def prepare(self, home, model_url):
        """Writes its settings, and gives its variables."""
        raise NotImplementedError

    def stdio(self, argv, env=None):
        return {"command": argv[0], "args": argv[1:], **({"env": env} if env else {})}

    def http(self, url, headers):
        return {"type": "http", "url": url, "headers": headers}

    def add(self, home, server, entry):
        merge_into(home / self.file, {self.key: {server: entry}})

    def remove(self, home, server):
        with _editing(home / self.file) as data:
            del data[self.key][server]

    def entries(self, home):
        return _read(home / self.file)[self.key]

    def allow(self, home, server):
        """Lets a headless run call the server's tools, by a rule that names the server."""

    def argv(self, home, prompt):
        return [*self.command, prompt]

    def __str__(self):
        return self.name


class ClaudeCode(Client):
    name = "claude-code"
    client_info = "claude-code"
    file = ".claude.json"
    settings = ".claude/settings.json"
    command = ("claude", "-p")
    tool_name = "mcp__{}__{}"
    instructions = r"# MCP Server Instructions(.*?)The following skills"

    def prepare(self, home, model_url):
        return {
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": model_url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
            "ENABLE_TOOL_SEARCH": "false",
            # Otherwise the first request goes out with whichever servers are up by then.
            "MCP_CONNECTION_NONBLOCKING": "false",
            "MCP_CONNECT_TIMEOUT_MS": "90000",
            "MCP_TIMEOUT": "90000",
        }

    def allow(self, home, server):
        merge_into(home / self.settings, {"permissions": {"allow": [f"mcp__{server}"]}})

    def answer_questions(self, home):
        """A hook stands for the user. It answers with the window's ACTION and WINDOW variables."""
        answer = {"hookEventName": "Elicitation", "action": "%s", "content": {"text": "%s"}}
        command = f"printf '{json.dumps({'hookSpecificOutput': answer})}' $ACTION $WINDOW"
        hooks = [{"hooks": [{"type": "command", "command": command}]}]
        merge_into(home / self.settings, {"hooks": {"Elicitation": hooks}})


class Codex(Client):
    name = "codex"
    client_info = "codex-mcp-client"
    file = ".codex/config.toml"
    key = "mcp_servers"
    command = ("codex", "exec")
    tool_name = "mcp__{}.{}"
    instructions = r'"name": "(mcp__\w+", "description": ".*?)", "tools"'

    def prepare(self, home, model_url):
        provider = {"name": "scripted", "base_url": f"{model_url}/v1", "wire_api": "responses"}
        settings = {
            "model": "scripted",
            "model_provider": "scripted",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "features": {"plugins": False, "apps": False},
            "model_providers": {"scripted": {**provider, "env_key": "OPENAI_API_KEY"}},
        }
        merge_into(home / self.file, settings)
        return {"OPENAI_API_KEY": "dummy"}

    def http(self, url, headers):
        return {"url": url, "http_headers": headers}

    def allow(self, home, server):
        # Without `required`, the first request goes out with whichever servers are up by then.
        keys = {"default_tools_approval_mode": "approve", "required": True}
        self.add(home, server, {**keys, "startup_timeout_sec": 90})


class Gemini(Client):
    name = "gemini"
    client_info = "gemini-cli-mcp-client"
    file = ".gemini/settings.json"
    command = ("gemini", "-m", "gemini-2.5-flash", "-p")
    tool_name = "mcp_{}_{}"
    instructions = r"<project_context>(.*?)</project_context>"

    def prepare(self, home, model_url):
        auth = {"selectedType": "gemini-api-key"}
        settings = {
            "security": {"auth": auth, "folderTrust": {"enabled": False}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "model": {"disableLoopDetection": True},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        merge_into(home / self.file, settings)
        return {
            "GEMINI_API_KEY": "dummy",
            "GEMINI_CLI_NO_RELAUNCH": "true",
            "GOOGLE_GEMINI_BASE_URL": model_url,
        }

    def allow(self, home, server):
        self.add(home, server, {"trust": True})


class Opencode(Client):
    name = "opencode"
    client_info = "opencode"
    file = ".config/opencode/opencode.json"
    key = "mcp"
    command = ("opencode", "run")
    tool_name = "{}_{}"
    instructions = r"<mcp_instructions>(.*?)</mcp_instructions>"

    def prepare(self, home, model_url):
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{model_url}/v1", "apiKey": "dummy"},
            "models": {"m": {"tool_call": True}},
        }
        settings = {"autoupdate": False, "share": "disabled", "model": "scripted/m"}
        merge_into(home / self.file, {**settings, "provider": {"scripted": provider}})
        off = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
        return {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {"npm_config_offline": "true"}

    def stdio(self, argv, env=None):
        return {"type": "local", "command": argv, **({"environment": env} if env else {})}

    def http(self, url, headers):
        return {"type": "remote", "url": url, "headers": headers}


class Copilot(Client):
    name = "copilot"
    client_info = "copilot-cli"
    file = ".copilot/mcp-config.json"
    command = ("copilot", "--allow-all-mcp-server-instructions", "-p")
    tool_name = "{}-{}"
    instructions = r"(<\w+-\*>.*?)</\w+-\*>"

    def prepare(self, home, model_url):
        return {
            "COPILOT_AUTO_UPDATE": "false",
            "COPILOT_MODEL": "scripted",
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_API_KEY": "dummy",
            "COPILOT_PROVIDER_BASE_URL": f"{model_url}/v1",
        }

    def stdio(self, argv, env=None):
        return {"type": "local", **super().stdio(argv, env), "tools": ["*"]}

    def http(self, url, headers):
        return {**super().http(url, headers), "tools": ["*"]}

    def argv(self, home, prompt):
        """Its rules are flags, so each server in its file is allowed here."""
        return [*self.command, prompt, *(f"--allow-tool={name}" for name in self.entries(home))]


CLAUDE_CODE, CODEX, GEMINI, OPENCODE, COPILOT = CLIENTS = [
    ClaudeCode(),
    Codex(),
    Gemini(),
    Opencode(),
    Copilot(),
]
