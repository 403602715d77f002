import sys

from mcpyard import Server

server = Server("echo")


@server.tool
async def echo(text: str) -> str:
    """Return the text."""
    return text


if __name__ == "__main__":
    server.run(int(sys.argv[1]) if sys.argv[1:] else None)
