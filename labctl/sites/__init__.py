"""Places where a model is served. Each yields a `Server` to measure."""
