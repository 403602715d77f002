"""An old-era stdio server whose tools take, give or print a great deal."""

import json
import os
import sys
import time

ANY = {"$ref": "#/$defs/any"}
ANY_VALUE = [
    *({"type": kind} for kind in ("string", "number", "boolean", "null")),
    {"type": "array", "items": ANY},
    {"type": "object", "additionalProperties": ANY},
]
SCHEMA = {"type": "object", "properties": {"data": ANY}, "$defs": {"any": {"anyOf": ANY_VALUE}}}
TOOLS = [{"name": name, "inputSchema": SCHEMA} for name in ("take", "stream", "flood", "pid")]
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": TOOLS},
}


def send(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


def call(name, arguments, _meta):
    if name == "take":
        return len(arguments["data"])
    if name == "stream":  # Progress makes the hub answer on a stream.
        send(method="notifications/progress", params=_meta | {"progress": 1})
        return "x" * arguments["bytes"]
    if name == "flood":
        end = time.monotonic() + arguments["seconds"]
        while time.monotonic() < end:
            sys.stderr.write("A line of the kind that a debug log has, with token=abc\n" * 1000)
    return os.getpid()


for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "tools/call":
        text = str(call(**request["params"]))
        send(id=request["id"], result={"content": [{"type": "text", "text": text}]})
    elif "id" in request:
        send(id=request["id"], result=RESULTS.get(request["method"], {}))
