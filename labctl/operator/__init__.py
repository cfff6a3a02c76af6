"""The lab's operator: it runs Benchmark resources, and sees to it that no GPU is left running."""
