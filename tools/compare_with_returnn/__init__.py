"""Runs random networks in tflayers and in an installed RETURNN, and reports where the results differ."""
