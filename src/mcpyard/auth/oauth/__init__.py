"""The OAuth client: getting, keeping and renewing tokens for remote servers."""
