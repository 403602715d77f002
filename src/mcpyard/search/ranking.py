"""Ordering one caller's tools by their scores for words and for meaning."""

import numpy as np

from mcpyard.search.embedding import Vectors
from mcpyard.search.index import Index
from mcpyard.search.shelf import ToolSet
from mcpyard.search.words import words

_KEYWORD_WEIGHT = 0.6
_SERVER_SHARE = 0.25  # A terse tool is known by the company that it keeps.


class Ranking:
    """Scores are scaled among the shelf's own tools, so the weights hold for any model."""

    def __init__(self, index: Index, tool_set: ToolSet) -> None:
        self.index = index
        self._rows = np.array([index.rows[document.key] for document in tool_set.documents])
        numbers: dict[str, int] = {}
        self._servers = np.array(
            [numbers.setdefault(t.server, len(numbers)) for t in tool_set.tools]
        )
        self._server_sizes = np.bincount(self._servers)

    def best(self, query: str, vector: Vectors, understood: float, limit: int) -> list[int]:
        """Positions on the shelf. `understood` is the share of the query that the vector holds."""
        scores = self.index.scores(" ".join(dict.fromkeys(words(query))), vector)
        by_words, by_meaning = (kind[self._rows] for kind in scores)
        of_server = np.bincount(self._servers, by_meaning) / self._server_sizes
        meaning = (1 - _SERVER_SHARE) * by_meaning + _SERVER_SHARE * of_server[self._servers]
        total = understood * _scaled(meaning - meaning.min()) + _KEYWORD_WEIGHT * _scaled(by_words)
        return [int(position) for position in np.argsort(-total, kind="stable")[:limit]]


def _scaled(scores: Vectors) -> Vectors:
    return scores / max(float(scores.max()), 1e-6)
