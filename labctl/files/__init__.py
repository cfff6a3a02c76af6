"""Reads text, YAML and tables as users save them, and writes files safely."""
