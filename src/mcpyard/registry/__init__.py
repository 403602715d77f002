"""The catalogue of available servers."""
