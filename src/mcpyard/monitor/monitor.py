"""All that watches a running hub."""

from typing import Self

from mcpyard.config.home import Home
from mcpyard.hub.hub import Hub


class Monitor:
    def __init__(self, hub: Hub, home: Home) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        pass
