"""Adding to a file's configuration what the database holds: enabled servers and stored bundles."""

from msgspec.structs import replace

from mcpyard.auth.oauth.encryption import KEY_VARIABLE
from mcpyard.config.model import Config, ServerEntry, agent_fault, default_prefix
from mcpyard.store.additions import Additions

# A lead holds a place while it waits for its workers. Each agent bounds its own runs instead.
_AGENTS = ServerEntry(builtin="agents", max_calls=100_000)


def joined(file: Config, additions: Additions) -> Config:
    """Where both have a name, the file wins, and a warning says so."""
    servers, bundles, warnings = dict(file.servers), dict(file.settings.bundles), [*file.warnings]
    taken = {*file.servers, *map(file.prefix_of, file.enabled)}
    for key, enabled in additions.servers.items():
        if key in taken or default_prefix(key) in taken:
            warnings.append(f'{enabled.release} is left out: another server is called "{key}".')
        elif enabled.entry is None:
            warnings.append(
                f'"{key}" is left out: its values were encrypted with another key. Set '
                f"{KEY_VARIABLE} to the key in the credentials.key of the hub that enabled or "
                "upgraded it, or enable it again with --replace."
            )
        else:
            servers[key] = enabled.entry
            taken.add(default_prefix(key))
    if file.settings.agents and not any(e.builtin == "agents" for e in servers.values()):
        if "agents" in taken:
            warnings.append(
                'The agents are not offered as tools: another server is called "agents". Add an '
                'entry with "builtin": "agents" under another name.'
            )
        else:
            servers["agents"] = _AGENTS
    for name, stored in additions.bundles.items():
        if name in bundles:
            warnings.append(f'The stored bundle "{name}" is left out: {file.path} has one too.')
        # A publisher's patterns are about the servers that came with them, not the user's own.
        elif own := next((key for key in stored.servers if key in file.servers), None):
            warnings.append(f'The bundle "{name}" is left out: {file.path} has its own "{own}".')
        else:
            bundles[name] = stored.entry
    settings = replace(file.settings, bundles=bundles)
    config = replace(file, servers=servers, settings=settings, warnings=warnings)
    warnings += filter(None, (agent_fault(config, name) for name in settings.agents))
    return config
