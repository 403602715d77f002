"""What stands between a resolved call and its server."""
