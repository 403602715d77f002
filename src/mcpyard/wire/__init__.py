"""Messages as bytes and as types. Nothing here does I/O."""
