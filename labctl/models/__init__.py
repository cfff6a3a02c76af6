"""Models and adapters: where their files are, and what their configs say."""
