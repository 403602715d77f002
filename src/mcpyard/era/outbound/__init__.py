"""Making a `Handler` of a server of any revision."""
