"""Graph code that several layers share."""
