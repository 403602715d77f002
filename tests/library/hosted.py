"""A server inside a web application, under uvicorn. The argument names the arrangement."""

import asyncio
import socket
import sys
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.authentication import AuthCredentials, AuthenticationBackend, SimpleUser
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.routing import Mount

from mcpyard import Context, Server


def say(text):
    print(text, file=sys.stderr, flush=True)


@asynccontextmanager
async def lifespan(server):
    say("lifespan began")
    yield "state"
    say("lifespan ended")


server = Server("hosted", lifespan=lifespan)


@server.tool
async def who(ctx: Context):
    ctx.progress(1)
    return f"{ctx.caller.principal} {ctx.state} {await ctx.confirm('Sure?')}"


@server.tool
async def slow(ctx: Context):
    ctx.progress(1)
    await asyncio.sleep(0.6)
    return "finished"


class UserHeader(AuthenticationBackend):
    async def authenticate(self, connection):
        name = connection.headers.get("x-user")
        return (AuthCredentials(), SimpleUser(name)) if name else None


def in_fastapi(mcp):
    app = FastAPI(lifespan=mcp.lifespan)
    app.mount("/tools", mcp)

    @app.middleware("http")
    async def sign_in(request, call_next):
        request.scope["user"] = request.headers.get("x-user")
        return await call_next(request)

    return app


def in_starlette(mcp):
    app = Starlette(routes=[Mount("/tools", mcp)])
    app.add_middleware(AuthenticationMiddleware, backend=UserHeader())
    return app


if __name__ == "__main__":
    arrange = {"fastapi": in_fastapi, "starlette": in_starlette, "alone": lambda mcp: mcp}
    app = arrange[sys.argv[1]](server.asgi(allowed_hosts=["mcp.example.com"]))
    listening = socket.create_server(("127.0.0.1", 0))
    say(f"serving at http://127.0.0.1:{listening.getsockname()[1]}/mcp")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening])
