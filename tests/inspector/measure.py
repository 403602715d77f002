"""How long the page takes to respond, with 1,000 tools and 10,000 exchanges.

Run it as `python -m tests.inspector.measure`.
"""

import itertools
import json
import shutil
import sys
import tempfile
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from tests.inspector.browsing import LAPTOP, Tab, chromium, hub_in
from tests.support.programs import ROOT, entry
from tests.support.wire import Http, request, tool

TOOLS, EXCHANGES, ROUNDS, CALLS_A_SECOND = 1000, 10_000, 9, 200

# Runs in the page: from the action to the end of the first frame that shows its outcome.
TIMED = """async ([action, text]) => {
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  const main = document.querySelector("main"), list = main.querySelector("[role=listbox]");
  const shows = () => new RegExp(text).test(main.textContent);
  if (shows()) throw new Error(`${text} is there already`);
  const began = performance.now();
  if (action.go) location.hash = action.go;
  if (action.key) list.dispatchEvent(new KeyboardEvent("keydown", { key: action.key }));
  if ("filter" in action) {
    const box = main.querySelector("[type=search]");
    box.value = action.filter;
    box.dispatchEvent(new Event("input"));
  }
  for (let isShown = false; !isShown; await frame()) {
    if (performance.now() - began > 30000) throw new Error(`${text} did not appear`);
    isShown = shows();
  }
  return performance.now() - began;
}"""
ROUND = [
    ("Open Try", {"go": "#/try"}, "Tools1,000R"),
    ("Jump to the last tool", {"key": "End"}, "tool0999"),
    ("Open its form", {"key": "Enter"}, "Copy as command"),
    ("Filter the tools", {"filter": "tool05"}, "Tools100R"),
    ("Open Traffic", {"go": "#/traffic"}, "of 10,000 exchanges"),
    ("Filter the exchanges", {"filter": "no such"}, "Nothing matches"),
    ("Clear that filter", {"filter": ""}, "busy-client"),
    ("Open an exchange", {"key": "Enter"}, "Hub to client"),
    ("Open Overview", {"go": "#/overview"}, "By tool"),
]


def definition(number):
    about = f"Finds the records of department {number}, and reports on them. " * 4
    properties = {f"field{n}": {"type": "string", "description": about[:60]} for n in range(8)}
    schema = {"type": "object", "properties": properties}
    return {"name": f"tool{number:04}", "description": about, "inputSchema": schema}


def calls():
    for number in itertools.count():
        yield request("tools/call", tool(f"big__tool{number % TOOLS:04}", field0="x" * 100))


def fill_traffic(hub, messages):
    """Over one connection, which is much quicker."""
    with Http(hub.url) as client, closing(HTTPConnection("127.0.0.1", hub.port)) as connection:
        client.handshake(name="busy-client")
        headers = client.headers | {"Content-Type": "application/json", "Accept": "*/*"}
        for message in messages:
            connection.request("POST", "/mcp", json.dumps(message).encode(), headers)
            assert b'"result"' in connection.getresponse().read()


def paced(stop):
    began = time.monotonic()
    for number, call in enumerate(calls()):
        if stop.wait(max(0, began + number / CALLS_A_SECOND - time.monotonic())):
            return
        yield call


def figures(tab):
    rounds = [[tab.page.evaluate(TIMED, step[1:]) for step in ROUND] for _ in range(ROUNDS)]
    return [f"{median(times):.0f} ({max(times):.0f})" for times in zip(*rounds, strict=True)]


def main():
    with tempfile.TemporaryDirectory() as home, chromium(shutil.which("chromium")) as browser:
        file = Path(home, "tools.json")
        file.write_text(json.dumps([definition(number) for number in range(TOOLS)]))
        servers = {"big": entry([sys.executable, ROOT / "benchmarks/servers/lister.py", file])}
        with hub_in(home, servers) as hub:
            print(f"Making {EXCHANGES} calls", file=sys.stderr)
            fill_traffic(hub, itertools.islice(calls(), EXCHANGES))
            tab = Tab(browser.new_page(viewport=LAPTOP, locale="en-GB"), hub.origin)
            tab.sign_in()
            tab.see("1,000 tools")
            print("Measuring", file=sys.stderr)
            quiet, stop = figures(tab), threading.Event()
            caller = threading.Thread(target=fill_traffic, args=(hub, paced(stop)), daemon=True)
            caller.start()
            busy = figures(tab)
            assert caller.is_alive()
            stop.set()
            caller.join()
            assert tab.errors == []
    print(f"| Action | Quiet hub, ms | At {CALLS_A_SECOND} calls a second, ms |\n|---|--:|--:|")
    for (name, *_), *cells in zip(ROUND, quiet, busy, strict=True):
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
