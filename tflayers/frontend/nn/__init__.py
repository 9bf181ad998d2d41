"""Modules with parameters, and the functions that go with them."""
