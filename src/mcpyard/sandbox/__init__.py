"""Running a child under bubblewrap. `plan` decides what it gets, and `launcher` runs it."""
