"""The one shape that everything has, and the mechanisms that are built on it alone."""
