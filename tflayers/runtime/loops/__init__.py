"""Builds the loops of a plan."""
