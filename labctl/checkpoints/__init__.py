"""The checkpoints of a training run: finding, ranking, annotating and pruning them."""
