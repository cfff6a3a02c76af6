"""The builtin load generator: a pool of processes that send a schedule and return records."""
