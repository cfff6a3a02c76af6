"""The results folder. docs/results.md describes its format."""
