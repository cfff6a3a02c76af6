"""The commands. They import what they run only when called, which keeps `--help` instant."""
