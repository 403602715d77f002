"""Saved traces: making them, serving them as a stand-in, and checking a server against them."""
