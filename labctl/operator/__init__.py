"""The lab's operator: it runs Benchmark resources, and makes sure that no GPU is left running."""
