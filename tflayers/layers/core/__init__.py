"""What every layer is made of: the base class, the two contexts, and built values."""
