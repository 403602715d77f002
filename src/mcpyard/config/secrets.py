"""The secrets that a hub is entrusted with, so that they can be masked wherever they turn up."""

import os
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.masking import is_secret_name
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import plain


def known_secrets(config: Config, home: Home, project: str) -> set[str]:
    """The owner's token, the database's password, and what servers, models and agents get."""
    found = {os.environ.get("MCPYARD_TOKEN", "").strip()}
    with suppress(ValueError):
        password = urlsplit(os.environ.get("MCPYARD_DATABASE_URL", "")).password or ""
        found |= {password, unquote(password)}
    with suppress(OSError, ValueError):
        found.add(home.token_file.read_text().strip())
    for key, entry in config.enabled.items():
        launch = Launch(config.path, key, entry, project)
        with suppress(ConfigError):  # It is reported when the server is to start.
            launch.unconfined_target()
        found |= _secrets_in(entry.oauth, launch)  # Which may use the entry's own variables.
    settings, launch = config.settings, Launch(config.path, "", ServerEntry(), project)
    sections = [*settings.models.values(), *settings.agents.values()]
    for section in [*sections, settings.search, settings.auth]:
        found |= _secrets_in(section, launch)
    return found


def _secrets_in(section: Struct | None, launch: Launch) -> set[str]:
    """With those that the launch has met already. One unset variable hides no other secret."""
    found, keys = set(), plain(section) if section else {}
    for name, value in keys.items():
        if isinstance(value, str) and is_secret_name(name):
            with suppress(ConfigError):
                found.add(launch.expand(value, name))
    for name, value in keys.get("headers", {}).items():
        with suppress(ConfigError):
            launch.expand_all({name: value}, "headers")
    return found | launch.secrets
