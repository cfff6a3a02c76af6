"""Computes a point's figures and its validity from its records. Nothing here does I/O."""
