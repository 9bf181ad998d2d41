"""Users' own expressions and functions in a network, as in the `eval` layer."""
