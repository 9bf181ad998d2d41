"""Times training, inference and search of tflayers beside its peers. Run `python -m tools.benchmark`."""
