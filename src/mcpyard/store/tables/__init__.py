"""The tables as they are now. Every change to them needs a migration."""

from mcpyard.store.tables import agents, audit, credentials, hub, registry, tokens
from mcpyard.store.tables.base import metadata

__all__ = ["agents", "audit", "credentials", "hub", "metadata", "registry", "tokens"]
