"""The library for server authors."""
