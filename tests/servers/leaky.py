"""A stdio server that fails in every way, and quotes its arguments and variables as it does.

The variable FAIL says when it fails by itself: at its `start`, or when asked for its `list`.
"""

import json
import os
import re
import sys
from urllib.parse import quote

given = [*sys.argv[1:], *(v for k, v in os.environ.items() if k not in ("PATH", "LS_COLORS"))]
# A program prints a secret in its setting, alone, as JSON and in a URL.
alone = [re.split(r"[=: ]", text.partition("@")[0])[-1] for text in given]
spellings = [*given, *alone, *map(json.dumps, given), *(quote(text, safe="") for text in alone)]
words = "\n".join(dict.fromkeys(f"saw {text}" for text in spellings))
brief = " ".join(f"saw {text}" for text in [*alone, *given] if "planted" in text.lower())


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def crash():
    print(words, brief, sep="\n", file=sys.stderr, flush=True)
    os._exit(3)


def call(request_id, params):
    name = params["name"]
    if name == "crash":
        crash()
    elif name == "error":
        send(id=request_id, error={"code": -32000, "message": brief, "data": {"saw": spellings}})
    elif name == "fail":
        send(id=request_id, result={"content": [{"type": "text", "text": words}], "isError": True})
    else:
        print(words, flush=True)
        print(words, file=sys.stderr, flush=True)
        send(method="notifications/message", params={"level": "error", "data": spellings})
        token = params["_meta"]["progressToken"]
        progress = {"progressToken": token, "progress": 1, "message": brief}
        send(method="notifications/progress", params=progress)
        send(error={"code": -32000, "message": brief})
        send(id=request_id, result={"content": [{"type": "text", "text": "done"}]})


if os.environ.get("FAIL") == "start":
    crash()
for line in sys.stdin:
    message = json.loads(line)
    method, request_id = message.get("method"), message.get("id")
    if method == "initialize":
        capabilities, info = {"tools": {}, "logging": {}}, {"name": "leaky", "version": "1"}
        result = {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": info}
        send(id=request_id, result=result)
    elif method == "tools/list" and os.environ.get("FAIL") == "list":
        send(id=request_id, error={"code": -32603, "message": brief})
    elif method == "tools/list":
        names = "crash", "error", "fail", "chatter"
        send(id=request_id, result={"tools": [{"name": n, "inputSchema": {}} for n in names]})
    elif method == "tools/call":
        call(request_id, message["params"])
    elif method in ("ping", "logging/setLevel"):
        send(id=request_id, result={})
    elif request_id is not None:
        send(id=request_id, error={"code": -32601, "message": "Method not found"})
