"""Making what servers offer usable by clients and models that are stricter than they are."""
