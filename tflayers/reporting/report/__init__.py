"""What `tflayers report` writes: one page with the learning curves and the network. No TensorFlow."""
