from functools import partial

import pytest

from mcpyard import Client, Server
from tests.support.programs import NEW, OLD


@pytest.fixture
def server():
    return Server("test")


@pytest.fixture(params=[OLD, NEW])
def era(request):
    return request.param


@pytest.fixture
def connect(era):
    """`Client`, in each era."""
    return partial(Client, protocol=era)


@pytest.fixture
def try_tool():
    """Serves one function, and returns its definition and the result of one call."""

    async def try_tool(function, arguments=None, **options):
        server = Server("test")
        server.tool(function, **options)
        async with Client(server) as client:
            [tool] = await client.list_tools()
            return tool, await client.call_tool(tool.name, arguments)

    return try_tool
