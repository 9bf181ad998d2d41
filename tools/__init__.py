"""Tools that are run from a checkout: benchmarks, data preparation, the reference pages."""
