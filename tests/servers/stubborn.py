"""A stdio server of either era that ignores cancellations. With `--one-thread` it works in turn.

`work` writes its `text` to stderr and reports progress. When the file `until` exists, it does the
`steps`: "log", "ask", "crash" and "answer". `release` makes that file, and waits for those steps.
"""

import json
import os
import queue
import sys
import threading
import time
from pathlib import Path

lock, answers, finished = threading.Lock(), queue.SimpleQueue(), queue.SimpleQueue()
TOOLS = [{"name": name, "inputSchema": {"type": "object"}} for name in ("work", "release", "pid")]
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}, "logging": {}}},
    "server/discover": {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}},
    "tools/list": {"tools": TOOLS},
}


def send(**fields):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def reply(request_id, text):
    send(id=request_id, result={"content": [{"type": "text", "text": str(text)}]})


def work(request_id, text, steps, until="/"):
    print(f"Working on {text}", file=sys.stderr, flush=True)
    send(method="notifications/progress", params={"progressToken": request_id, "progress": 0})
    while not os.path.exists(until):
        time.sleep(0.01)
    action = None
    for step in steps:
        if step == "log":
            send(method="notifications/message", params={"level": "error", "data": text})
        elif step == "ask":
            form = {"message": text, "requestedSchema": {"type": "object", "properties": {}}}
            send(id=f"q{request_id}", method="elicitation/create", params=form)
            action = answers.get()["result"]["action"]
        elif step == "crash":
            os._exit(7)
        else:
            reply(request_id, action)
    if until != "/":
        finished.put(action)


def call(request_id, name, arguments):
    if name == "work":
        work(request_id, **arguments)
    elif name == "release":
        Path(arguments["file"]).touch()
        reply(request_id, finished.get())
    else:
        reply(request_id, os.getpid())


for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    if method is None:
        answers.put(message)
    elif method == "tools/call":
        job = message["id"], params["name"], params.get("arguments", {})
        if "--one-thread" in sys.argv:
            call(*job)
        else:
            threading.Thread(target=call, args=job, daemon=True).start()
    elif method == "subscriptions/listen":
        send(id=message["id"], error={"code": -32601, "message": "Method not found"})
    elif "id" in message:
        send(id=message["id"], result=RESULTS.get(method, {}))
