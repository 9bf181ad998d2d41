"""Models for inference, in files that need no tflayers to run."""
