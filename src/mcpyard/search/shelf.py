"""One caller's tools, made ready for searching."""

import time
from collections.abc import Sequence

from mcpyard.hub.finding import Searchable
from mcpyard.search.documents import document_of
from mcpyard.search.keywords import KeywordIndex


class ToolSet:
    def __init__(self, tools: Sequence[Searchable]) -> None:
        self.tools = tools
        self.documents = [document_of(tool) for tool in tools]
        self.keywords = KeywordIndex(self.documents)
        self.created = time.monotonic()
        self._by_name: dict[str, list[int]] = {}
        for position, tool in enumerate(tools):
            for name in {tool.name.casefold(), tool.own_name.casefold()}:
                self._by_name.setdefault(name, []).append(position)

    def names(self, query: str, ranked: list[int], limit: int) -> list[str]:
        """Whoever types a tool's exact name gets that tool first."""
        named = self._by_name.get(query.casefold(), [])
        return [self.tools[position].name for position in dict.fromkeys(named + ranked)][:limit]
