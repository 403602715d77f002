"""Teaching a masker the secrets of a configuration, before any of them is used."""

from contextlib import suppress

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import Config, ServerEntry
from mcpyard.core.masking import Masker
from mcpyard.wire.errors import ConfigError
from mcpyard.wire.fields import plain


def learn_secrets(masker: Masker, config: Config, home: Home, project: str) -> None:
    """A variable that is not set hides no other secret. It is reported where it is needed."""
    masker.learn_environment()
    masker.learn_setting("url", home.database_url)
    with suppress(OSError, ValueError):
        masker.learn(home.token_file.read_text().strip())
    for key, entry in config.enabled.items():
        launch = Launch(config.path, key, entry, project, home, masker)
        with suppress(ConfigError):
            launch.unconfined_target()
        _expand_each(launch, plain(entry), "")
    settings, launch = (
        config.settings,
        Launch(config.path, "", ServerEntry(), project, home, masker),
    )
    for section in [*settings.models.values(), *settings.agents.values(), settings.search]:
        _expand_each(launch, plain(section), "")


def _expand_each(launch: Launch, values: dict[str, object], prefix: str) -> None:
    for name, value in values.items():
        if isinstance(value, dict) and name in ("env", "headers", "oauth"):
            _expand_each(launch, value, f"{name}.")
        elif isinstance(value, str) and (prefix or name in ("url", "baseUrl", "apiKey")):
            with suppress(ConfigError):
                launch.expand(value, prefix + name)
