"""Runs a network on a sequence that arrives in chunks."""
