"""The servers behind a hub: started, listed, watched and stopped."""
