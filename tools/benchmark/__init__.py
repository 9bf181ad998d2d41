"""Times a training step of tflayers beside its peers. Run `python -m tools.benchmark`."""
