"""Readers of the results of other load tools."""
