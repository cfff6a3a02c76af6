"""`labctl estimate`."""
