"""Adding to a file's configuration what the database holds: enabled servers and stored bundles."""

from msgspec.structs import replace

from mcpyard.config.model import Config, ServerEntry, default_prefix
from mcpyard.store.additions import Additions


def joined(file: Config, additions: Additions) -> Config:
    """Where both have a name, the file wins, and a warning says so."""
    servers, bundles, warnings = dict(file.servers), dict(file.settings.bundles), [*file.warnings]
    taken = {*file.servers, *map(file.prefix_of, file.enabled)}
    for key, enabled in additions.servers.items():
        if key in taken or default_prefix(key) in taken:
            warnings.append(f'{enabled.release} is left out: another server is called "{key}".')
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
            servers["agents"] = ServerEntry(builtin="agents")
    for name, stored in additions.bundles.items():
        if name in bundles:
            warnings.append(f'The stored bundle "{name}" is left out: {file.path} has one too.')
        # A publisher's patterns are about the servers that came with them, not the user's own.
        elif own := next((key for key in stored.servers if key in file.servers), None):
            warnings.append(f'The bundle "{name}" is left out: {file.path} has its own "{own}".')
        else:
            bundles[name] = stored.entry
    settings = replace(file.settings, bundles=bundles)
    return replace(file, servers=servers, settings=settings, warnings=warnings)
