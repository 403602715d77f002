"""Reading a configuration file, with errors that name the file, the server and the key."""

from difflib import get_close_matches
from pathlib import Path

import msgspec

from mcpyard.config.checking import checked, keys_of, plain_spelling, unused
from mcpyard.config.dialects import Unsupported
from mcpyard.config.documents import Document
from mcpyard.config.model import Config, Settings
from mcpyard.config.sources import COMMENT_MARKS, ClientFile, FoundServer, leads_back
from mcpyard.wire.errors import ConfigError

_ALSO_THEIRS = (
    "agents",
    "auth",
    "models",
    "middleware",
)  # In another client's file they mean something else.
_GUARDS = ("policy", "ratelimits", "middleware")


def read_config(path: Path) -> Config:
    """The file may be ours or any known client's."""
    return config_in(Document.read(path))


def config_in(document: Document) -> Config:
    source = ClientFile(document)
    config = Config(servers={}, path=document.path)
    # In Claude Code, a project's server takes the place of the user's of the same name.
    for found in source.servers():
        if found.only_in and found.only_in != Path.cwd():
            _warn(config, found, f" is left out: it belongs to the project {found.only_in}.")
        else:
            _admit(config, found, is_foreign=source.client is not None)
    if source.sections != [()]:
        config.settings = _settings(source, config.warnings)
    _check_prefixes(config)
    for key, entry in config.enabled.items():
        if entry.sampling_model not in (None, *config.settings.models):
            raise ConfigError(
                f'{config.path}: server "{key}", key "samplingModel": "models" has no such entry.'
            )
    return config


def _about(config: Config, found: FoundServer, predicate: str) -> str:
    return f'{config.path}: server "{found.name}"{predicate}'


def _warn(config: Config, found: FoundServer, predicate: str) -> None:
    config.warnings.append(_about(config, found, predicate))


def _admit(config: Config, found: FoundServer, *, is_foreign: bool) -> None:
    assert config.path
    if isinstance(found.fault, Unsupported) and is_foreign:
        _warn(config, found, f"{found.fault.message} It is left out.")
    elif found.fault or not found.entry:
        raise ConfigError(_about(config, found, str(found.fault)))
    elif leads_back(found.entry, config.path):
        _warn(config, found, " is left out: it is mcpyard itself.")
    elif found.name in config.servers and not found.only_in:
        raise ConfigError(_about(config, found, " is given twice. Rename or remove one."))
    else:
        config.servers[found.name] = found.entry
        for note in found.notes:
            _warn(config, found, f": {note}")


def _settings(source: ClientFile, warnings: list[str]) -> Settings:
    path, known = source.document.path, keys_of(Settings)
    spellings = {plain_spelling(key): key for key in known}
    expected = {"inputs", "sandbox", *(section[0] for section in source.sections)}
    fields = {}
    for key, value in source.document.data.items():
        ours = spellings.get(plain_spelling(key))
        if source.client and ours in _ALSO_THEIRS:
            continue
        if ours in fields:
            raise ConfigError(f'{path}, key "{key}": it is given twice. Keep one.')
        if not (ours or source.client) and get_close_matches(key.lower(), _GUARDS, 1, 0.7):
            raise ConfigError(f"{path}: {unused(key, known)} A guard is never passed over.")
        if ours and value is not None:
            try:
                fields[ours] = checked(value, known[ours], key)
            except ConfigError as error:
                raise ConfigError(f"{path}{error.message}") from None
        elif not (ours or source.client or key in expected or key.startswith(COMMENT_MARKS)):
            warnings.append(f"{path}: {unused(key, [*known, 'mcpServers'])}")
    try:
        return msgspec.convert(fields, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {str(error).rstrip('.')}.") from None


def _check_prefixes(config: Config) -> None:
    owners: dict[str, str] = {}
    for key in config.enabled:
        prefix = config.prefix_of(key)
        if prefix and owners.setdefault(prefix, key) != key:
            raise ConfigError(
                f'{config.path}: servers "{owners[prefix]}" and "{key}" would both have the prefix '
                f'"{prefix}". Give one of them another "prefix".'
            )
