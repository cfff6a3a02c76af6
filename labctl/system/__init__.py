"""This machine: its hardware, its programs and processes, and the files that ship with labctl."""
