"""What OAuth gave each principal for each server."""
