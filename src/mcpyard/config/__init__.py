"""The user's configuration and home folder."""
