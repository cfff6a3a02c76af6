"""labctl: a benchmarking lab for serving language models."""

__version__ = "0.1.0"
