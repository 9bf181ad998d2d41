"""From scores to label sequences: scorers, decoders and error rates."""
