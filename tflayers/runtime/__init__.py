"""From a `Plan` to TensorFlow functions, and running them."""
