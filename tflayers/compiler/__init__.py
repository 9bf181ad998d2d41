"""From a network dict to a `Plan`, without TensorFlow."""
