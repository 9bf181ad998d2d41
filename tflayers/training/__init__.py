"""The training step, the epoch loop, evaluation and checkpoints."""
