from tests.layers.case import Case

CASES = [
    # tests/layers/test_options_of_the_dialect.py has the scales that make the gradient differ from the slope.
    Case("unchanged", {"class": "scaled_grad", "from": "x", "scale": 1.0}, lambda seq, p: seq["data"]),
    Case(
        "of_a_square",
        {"class": "gradient", "y": "square", "x": "x"},
        lambda seq, p: 2 * seq["data"],
        others={"square": {"class": "activation", "from": "x", "activation": "square"}},
        streams=False,
    ),
]
