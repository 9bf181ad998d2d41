"""The passes over the layers inside a loop."""
