"""Named tokens."""
