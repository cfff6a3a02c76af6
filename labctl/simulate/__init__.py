"""A simulator of continuous batching, and its fit to measured requests. Nothing here does I/O."""
