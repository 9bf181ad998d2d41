"""What `import tflayers` offers."""
