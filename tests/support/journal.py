"""What a scripted server was sent."""

import json


class Journal:
    def __init__(self, folder, name="journal"):
        self.path = str(folder / name)
        (folder / name).touch()

    def events(self):
        with open(self.path) as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    def methods(self):
        return [event.get("method") for event in self.events()]

    def of(self, method):
        return [event for event in self.events() if event.get("method") == method]

    def pids(self):
        return [event["pid"] for event in self.of("start")]
