"""Watching the traffic: capture, metrics, spans and replay."""
