"""Signs in with the official SDK's client, given only a URL, and prints the tools' names."""

import asyncio
import json
import sys

import httpx2
import mcp
from mcp.client.oauth import BrowserAuth

browsing = set()


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def open_url(url):
    browsing.add(asyncio.create_task(browse(url)))


async def main():
    async with mcp.Client(sys.argv[1], auth=BrowserAuth("test", open_url=open_url)) as client:
        print(json.dumps([tool.name for tool in (await client.list_tools()).tools]))


asyncio.run(main())
