"""The secrets that a hub is entrusted with, so that they can be masked wherever they turn up."""

import os
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.masking import is_secret_name
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import plain


def known_secrets(config: Config, home: Home, project: str) -> set[str]:
    """The owner's token, the database's password, and what servers and models are given."""
    found = {os.environ.get("MCPYARD_TOKEN", "").strip()}
    with suppress(ValueError):
        password = urlsplit(os.environ.get("MCPYARD_DATABASE_URL", "")).password or ""
        found |= {password, unquote(password)}
    with suppress(OSError, ValueError):
        found.add(home.token_file.read_text().strip())
    launches = [Launch(config.path, key, entry, project) for key, entry in config.enabled.items()]
    for launch in launches:
        with suppress(ConfigError):  # It is reported when the server is to start.
            found.update(launch.unconfined_target().secrets)
    expander = Launch(config.path, "", ServerEntry(), project)
    sections = [*config.settings.models.values(), config.settings.search, config.settings.auth]
    for section in filter(None, [*sections, *(entry.oauth for entry in config.enabled.values())]):
        for name, value in plain(section).items():
            if isinstance(value, str) and is_secret_name(name):
                with suppress(ConfigError):
                    found.add(expander.expand(value, name))
    return found
