"""A lab as lab.yaml describes it, and the connection to its cluster."""
