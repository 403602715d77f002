"""The agents of a hub's configuration: run with their callers' rights, as tools or from a queue."""
