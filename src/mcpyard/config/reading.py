"""Reading a configuration file, with errors that name the file, the server and the key."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import json5
import msgspec

from mcpyard.config.model import Config, ServerEntry, legal
from mcpyard.era.revisions import REVISIONS
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.methods import SEPARATOR

MAX_FILE_BYTES = 1024 * 1024

_KEYS = {field.encode_name: field.type for field in msgspec.structs.fields(ServerEntry)}
_TYPES = {"streamablehttp": "http", "streamable-http": "http", "streamable_http": "http"}
# Ignoring a guard would leave open what the user meant to close.
_UNSUPPORTED_GUARDS = ("sandbox", "policy")
_KINDS = {"str": "text", "int": "a whole number", "float": "a number", "bool": "true or false"}


def read_config(path: Path) -> Config:
    document = _read_document(path)
    _refuse_guards(document, f"{path}")
    servers = document.get("mcpServers")
    if not isinstance(servers, dict):
        raise ConfigError(
            f'{path}: "mcpServers" must be an object that maps names to servers, '
            'as in {"mcpServers": {"git": {"command": "uvx", "args": ["mcp-server-git"]}}}.'
        )
    config = Config(servers={}, path=path)
    for key, entry in servers.items():
        config.servers[key] = _read_entry(entry, f'{path}: server "{key}"', config.warnings)
    _check_prefixes(config)
    return config


def _read_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over the limit of 1 MiB for a configuration.")
        document = json5.loads(data.decode(json.detect_encoding(data)), allow_duplicate_keys=False)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8. Save it again in that encoding.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a configuration.") from None
    except ValueError as error:
        reason = str(error).replace("<string>:", "line ")
        raise ConfigError(f"{path} is not valid JSON: {reason}.") from None
    if not isinstance(document, dict):
        raise ConfigError(f'{path} must hold one object, with the key "mcpServers".')
    return document


def _refuse_guards(fields: dict[str, Any], where: str) -> None:
    for key in _UNSUPPORTED_GUARDS:
        if fields.get(key):
            raise ConfigError(f'{where}: this version cannot enforce "{key}". Remove it to go on.')


def _read_entry(given: Any, where: str, warnings: list[str]) -> ServerEntry:
    if not isinstance(given, dict):
        raise ConfigError(f'{where} must be an object with a "command" or a "url".')
    _refuse_guards(given, where)
    fields, strays = {}, []
    for key, value in given.items():
        if key not in _KEYS:
            meant = "".join(f' Did you mean "{m}"?' for m in get_close_matches(key, _KEYS, 1, 0.7))
            strays.append(f'"{key}" is not a key that mcpyard uses.{meant}')
        elif value is not None:
            fields[key] = _checked(key, _as_typed(key, value), where)
    entry = msgspec.convert(fields, ServerEntry)
    if fault := _contradiction(entry):
        raise ConfigError(" ".join([f"{where}: {fault}", *strays]))
    warnings += [f"{where}: {stray}" for stray in strays]
    return entry


def _as_typed(key: str, value: Any) -> Any:
    """People write a port as a number, though a process only takes text."""
    if key == "args" and isinstance(value, list):
        return [_as_text(item) for item in value]
    if key in ("env", "headers") and isinstance(value, dict):
        return {name: _as_text(item) for name, item in value.items() if item is not None}
    if key == "type" and isinstance(value, str):
        return _TYPES.get(value.lower(), value.lower())
    return value


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


def _checked(key: str, value: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, _KEYS[key])
    except msgspec.ValidationError as error:
        reason = str(error).replace(" | null", "").replace("`$", f"`{key}")
        for kind, words in _KINDS.items():
            reason = reason.replace(f"`{kind}`", words)
        if "enum" in reason:
            reason += (
                '; it must be "stdio", "http" or "sse"'
                if key == "type"
                else '; it must be "system"'
            )
        raise ConfigError(f'{where}, key "{key}": {reason}.') from None


def _contradiction(entry: ServerEntry) -> str | None:
    if sum(map(bool, (entry.command, entry.url, entry.builtin))) != 1:
        return 'it needs exactly one of "command", "url" and "builtin".'
    if entry.type and (entry.type == "stdio") != bool(entry.command):
        return f'"type": "{entry.type}" needs a "{"command" if entry.type == "stdio" else "url"}".'
    if entry.url and not entry.url.lower().startswith(("http://", "https://", "${")):
        return '"url" must begin with http:// or https://.'
    if entry.protocol is not None and entry.protocol not in REVISIONS:
        return f'"protocol" must be one of {", ".join(REVISIONS)}.'
    if entry.prefix and (legal(entry.prefix) != entry.prefix or entry.prefix.endswith(SEPARATOR)):
        return f'"prefix" may hold letters, digits, _ and -, and gets its {SEPARATOR} by itself.'
    return None


def _check_prefixes(config: Config) -> None:
    owners: dict[str, str] = {}
    for key in config.enabled:
        prefix = config.prefix_of(key)
        if prefix and owners.setdefault(prefix, key) != key:
            raise ConfigError(
                f'{config.path}: servers "{owners[prefix]}" and "{key}" would both have the prefix '
                f'"{prefix}". Give one of them another "prefix".'
            )
