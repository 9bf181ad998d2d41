"""What the commands do with a trained network and a dataset."""
