"""`labctl serve`."""
