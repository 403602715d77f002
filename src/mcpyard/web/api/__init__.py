"""The administrator's API under `/api`, and the registry's under `/v0.1`."""
