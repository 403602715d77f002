"""Many servers behind one `Handler`."""
