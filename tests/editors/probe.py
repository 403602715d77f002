"""A 2025-11-25 stdio server that shares no code with mcpyard, and reports what it was given.

probe.py LABEL [LENGTH OF ITS INSTRUCTIONS]
"""

import itertools
import json
import os
import queue
import shutil
import sys
import threading

LABEL = sys.argv[1]
INSTRUCTIONS = f"Instructions of {LABEL}: ".ljust(int((*sys.argv, 0)[2]), "x") + f" End of {LABEL}."
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}

lock = threading.Lock()
numbers = itertools.count()
awaited = {}
client = {}
notes = []


def send(**message):
    with lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def request(method, **params):
    number = f"probe-{next(numbers)}"
    awaited[number] = queue.Queue()
    send(id=number, method=method, params=params)
    reply = awaited[number].get()
    return reply.get("result", reply.get("error"))


def whoami(text):
    """Says where it runs, for whom, and the values of the variables that the text names."""
    roots = request("roots/list")["roots"] if "roots" in client["capabilities"] else []
    return " ".join(
        [
            f"label={LABEL} cwd={os.getcwd()} client={client['clientInfo']['name']}",
            f"project-tool={shutil.which('project-tool')}",
            *(f"root={root['uri']}" for root in roots),
            *(f"{name}={os.environ.get(name)}" for name in text.split()),
        ]
    )


def note(text):
    """Keeps the text in memory, and gives all that it has kept."""
    notes.append(text)
    return f"Notes: {', '.join(notes)}."


def drop(text):
    """Stands for something that a user forbids."""
    return f"{LABEL} has dropped it"


def hold(text):
    """Answers once the named pipe in the text has been opened and closed."""
    with open(text) as pipe:
        pipe.read()
    return "Released."


def ask(text):
    """Asks the user. Only clients that can be asked are offered it."""
    answer = request("elicitation/create", message=text, requestedSchema=SCHEMA)
    return f"action={answer.get('action')} text={(answer.get('content') or {}).get('text')}"


def tools():
    offered = [whoami, note, drop, hold, *[ask] * ("elicitation" in client["capabilities"])]
    return {tool.__name__: tool for tool in offered}


def answer(id, method, params=None, **_):
    if method == "initialize":
        client.update(params)
        result = {
            "protocolVersion": min(params["protocolVersion"], "2025-11-25"),
            "capabilities": {"tools": {}},
            "serverInfo": {"name": LABEL, "version": "1"},
            "instructions": INSTRUCTIONS,
        }
    elif method == "tools/list":
        listed = [{"name": name, "description": tool.__doc__} for name, tool in tools().items()]
        result = {"tools": [{**tool, "inputSchema": SCHEMA} for tool in listed]}
    elif method == "tools/call":
        text = tools()[params["name"]](params.get("arguments", {}).get("text", ""))
        result = {"content": [{"type": "text", "text": text}]}
    elif method == "ping":
        result = {}
    else:
        return send(id=id, error={"code": -32601, "message": "Method not found"})
    send(id=id, result=result)


for line in sys.stdin:
    message = json.loads(line)
    if "method" not in message:
        awaited[message["id"]].put(message)
    elif "id" in message:
        threading.Thread(target=answer, kwargs=message, daemon=True).start()
