"""Tensors, dims, modules and the backend interface."""
