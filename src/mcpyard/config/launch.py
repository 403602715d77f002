"""From an entry to something that can be dialled: variables expanded, paths made absolute."""

import os
import re
from pathlib import Path

from mcpyard.config.model import ServerEntry
from mcpyard.transport.dialing import Address, Command, Target, is_url
from mcpyard.transport.memory import Serving
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import Fields
from mcpyard.wire.headers import TOKEN

_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)\}")
_SECRET_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie|dsn", re.IGNORECASE)


class Launch:
    """One entry, as it applies in one project."""

    def __init__(self, source: Path | None, key: str, entry: ServerEntry, project: str) -> None:
        self._where = f'{source}: server "{key}"'
        self._key = key
        self._entry = entry
        self._project = project
        self._secrets: set[str] = set()

    def target(self, builtin: Serving | None = None) -> Target:
        """Raises ConfigError, for instance if a variable is not set."""
        entry = self._entry
        place = builtin or (self._address(entry.url) if entry.url else self._command())
        secrets = tuple(sorted(self._secrets, key=len, reverse=True))
        return Target(self._key, place, entry.protocol, entry.start_timeout, secrets)

    def roots(self) -> list[Fields]:
        folders = (self._expand(root, "roots") for root in self._entry.roots)
        return [{"uri": f if "://" in f else Path(self._absolute(f)).as_uri()} for f in folders]

    def _command(self) -> Command:
        entry = self._entry
        if not entry.command:
            raise ConfigError(f"{self._where} is built into the hub, and runs only there.")
        command = os.path.expanduser(self._expand(entry.command, "command"))
        arguments = [self._expand(argument, "args") for argument in entry.args]
        cwd = self._absolute(self._expand(entry.cwd or ".", "cwd"))
        return Command((command, *arguments), self._expand_all(entry.env, "env"), cwd)

    def _address(self, url: str) -> Address:
        url = self._expand(url, "url")
        if not is_url(url):
            raise ConfigError(f'{self._where}, key "url": this is not a valid http(s) address.')
        headers = {
            k: v.strip() for k, v in self._expand_all(self._entry.headers, "headers").items()
        }
        for name, value in headers.items():
            if not TOKEN.fullmatch(name) or not value.isprintable():
                raise ConfigError(f'{self._where}, key "headers": {name!r} is not a valid header.')
        kind = self._entry.type
        return Address(url, headers, None if kind == "stdio" else kind)

    def _absolute(self, path: str) -> str:
        return os.path.normpath(os.path.join(self._project, os.path.expanduser(path)))

    def _expand_all(self, values: dict[str, str], key: str) -> dict[str, str]:
        expanded = {name: self._expand(value, f"{key}.{name}") for name, value in values.items()}
        for name, value in expanded.items():
            if _SECRET_NAME.search(name):
                self._secrets |= {value, value.rpartition(" ")[2]}
        return expanded

    def _expand(self, text: str, key: str) -> str:
        return _REFERENCE.sub(lambda m: m[0][1:] if m[1] else self._value(m[2], key), text)

    def _value(self, reference: str, key: str) -> str:
        editor_variables = {
            "userHome": os.path.expanduser("~"),
            "workspaceFolder": self._project,
            "workspaceFolderBasename": os.path.basename(self._project),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        if reference in editor_variables:
            return editor_variables[reference]
        name, has_default, default = reference.removeprefix("env:").partition(":-")
        value = os.environ.get(name)
        if has_default and not value:
            return default
        if value is None:
            raise ConfigError(
                f'{self._where}, key "{key}": the variable {name} is not set. Set it where '
                f"mcpyard starts, or give a default as ${{{name}:-default}}."
            )
        if _SECRET_NAME.search(name) or ("://" in value and "@" in value):
            self._secrets.add(value)
        return value
