"""A whole hub: assembling its parts, reloading it, and reporting on it."""
