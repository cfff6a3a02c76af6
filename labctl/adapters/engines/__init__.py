"""Inference servers that labctl can start."""
