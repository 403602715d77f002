"""Serving a `Handler` to clients of any revision."""
