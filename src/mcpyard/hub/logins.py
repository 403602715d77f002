"""The credentials with which the hub calls remote servers, for each principal."""

from collections.abc import Mapping

from mcpyard.config.home import Home
from mcpyard.config.launch import Launch
from mcpyard.config.model import ServerEntry
from mcpyard.hub.recipe import Scope
from mcpyard.hub.upstream import Upstream
from mcpyard.store.changes import Changes
from mcpyard.store.database import Database
from mcpyard.transport.dialing import Target


class Logins:
    def __init__(self, database: Database, changes: Changes, home: Home) -> None:
        pass

    def attend(self, upstreams: Mapping[tuple[Scope, str], Upstream]) -> None:
        self._upstreams = upstreams

    def authorized(
        self, target: Target, launch: Launch, entry: ServerEntry, principal: str
    ) -> Target:
        return target
