"""The hub's HTTP application."""
