"""Reads, writes, selects, averages and cleans up checkpoints."""
