"""The folder of results. docs/results.md describes its format."""
