"""What is compared with what, and by how much we mean to be ahead."""

from collections.abc import Callable
from dataclasses import dataclass

import contestants as c
import jobs

FEW, MANY = 10, 10_000
_OWN_TOOLS = 4  # Those that the upstream has beside its synthetic ones.


@dataclass
class Work:
    title: str
    ours: c.Contestant
    # Each peer, with the least ratio that we aim for by the number of callers.
    peers: list[tuple[c.Contestant, dict[int, float]]]
    job: Callable = jobs.echo
    callers: tuple[int, ...] = (1, 32)
    times_start: bool = False


_RAW, _LONG, _HTTP = c.raw_echo(), c.raw_echo(1000), [*c.OURS, c.PORT]

WORKS = {
    "stdio": Work("stdio server", c.OUR_STDIO, [(c.SDK_STDIO, {1: 6, 32: 15})], times_start=True),
    "http": Work(
        "HTTP server",
        c.OUR_HTTP,
        [(c.SDK_HTTP, {1: 5, 32: 10}), (c.TYPESCRIPT_HTTP, {1: 2, 32: 3})],
        times_start=True,
    ),
    "hub": Work(
        "Hub, stdio upstream",
        c.our_hub(_RAW),
        [(c.mcp_proxy(_RAW), {1: 3, 32: 4}), (c.fastmcp_proxy(_RAW), {1: 9, 32: 18})],
        times_start=True,
    ),
    "big": Work(
        "Hub, 1 MB result",
        c.our_hub(_RAW),
        [(c.mcp_proxy(_RAW), {1: 1.5})],
        jobs.big_result(jobs.MB),
        callers=(1,),
    ),
    "list": Work(
        "Hub, listing 1,000 tools",
        c.our_hub(_LONG),
        [(c.mcp_proxy(_LONG), {1: 20})],
        jobs.listing(1000),
        callers=(1,),
    ),
    # mcp-proxy cannot have HTTP on both sides.
    "hub-http": Work("Hub, HTTP upstream", c.our_hub(_HTTP), [(c.fastmcp_proxy(_HTTP), {})]),
    "client-stdio": Work("Client, stdio", c.our_client(c.OURS), [(c.sdk_client(c.OURS), {})]),
    "client-http": Work("Client, HTTP", c.our_client(_HTTP), [(c.sdk_client(_HTTP), {})]),
}
BY_TOOLS = {count: c.our_hub(c.raw_echo(count - _OWN_TOOLS)) for count in (FEW, MANY)}
