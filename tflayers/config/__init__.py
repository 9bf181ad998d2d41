"""Loading and checking a config, without TensorFlow."""
