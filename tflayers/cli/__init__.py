"""The commands `tf-train` and `tflayers`."""
