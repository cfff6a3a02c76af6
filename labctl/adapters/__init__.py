"""The outside world: engines, load tools, files, the hub and the store."""
