"""A server that is ready for requests: its endpoint, and its telemetry."""
