"""One tool that is simple enough for a very small model."""

import os

from mcpyard import Server

server = Server("weather")


@server.tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"{os.environ['DEGREES']} degrees"
