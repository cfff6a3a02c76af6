"""`labctl size`."""
