"""Agents' runs."""
