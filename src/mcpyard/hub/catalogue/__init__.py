"""What servers list, as clients get to see it."""
