import pytest
from aiohttp import web


@pytest.fixture
async def serve():
    """Serves one aiohttp handler on loopback, and gives its origin."""
    runners = []

    async def start(handler):
        runners.append(web.ServerRunner(web.Server(handler, handler_cancellation=True)))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        return f"http://127.0.0.1:{runners[-1].addresses[0][1]}"

    yield start
    for runner in runners:
        await runner.cleanup()
