"""`labctl bench`."""
