"""The protocol's data types: content, definitions, results, questions and answers."""

# ruff: noqa: F403, F405  `__all__` says which of the names are public.
from mcpyard.wire.types import *

__all__ = [
    "Audio",
    "Completion",
    "Content",
    "ElicitRequest",
    "ElicitResult",
    "EmbeddedResource",
    "Icon",
    "Image",
    "LogLevel",
    "LogMessage",
    "Progress",
    "Prompt",
    "PromptArgument",
    "PromptMessage",
    "PromptResult",
    "Resource",
    "ResourceContents",
    "ResourceLink",
    "ResourceResult",
    "ResourceTemplate",
    "Root",
    "SamplingMessage",
    "SamplingRequest",
    "SamplingResult",
    "TaskState",
    "Text",
    "Tool",
    "ToolAnnotations",
    "ToolResult",
    "ToolUse",
    "ToolUseResult",
]
