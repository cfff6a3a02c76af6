"""Reads text, YAML and tables as users save them, and writes files without losing any."""
