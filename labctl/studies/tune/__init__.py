"""`labctl tune`."""
