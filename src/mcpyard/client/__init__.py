"""The library for host authors."""
