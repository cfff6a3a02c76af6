"""Sends load to a server, and turns what comes back into stored points."""
