"""Ready configs, which double as the tutorial, and the demo that runs the first of them."""
