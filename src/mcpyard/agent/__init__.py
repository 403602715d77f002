"""Agents: models that use tools, and hand work to each other. They need the extra `agents`.

The public API is the names in `__all__`. Every module below this one is private.
"""

from mcpyard.agent.library import Agent, Chat, Model
from mcpyard.store.transcripts import Run, Step

__all__ = ["Agent", "Chat", "Model", "Run", "Step"]
