from tests.layers.case import Case
from tflayers import Dim

CASES = [
    Case(
        "cut_to_the_base",
        {"class": "reinterpret_data", "from": "x", "size_base": "base"},
        lambda seq, p: seq["data"][: len(seq["base"])],
        extern_data={"data": {"dim": 3}, "base": {"dim": 2}},
        prepare=lambda seq: seq | {"base": seq["base"][: len(seq["data"])]},
        streams=False,
    ),
    Case(
        "new_dims_and_roles",
        {
            "class": "reinterpret_data",
            "from": "x",
            "set_dim_tags": {"T": Dim(name="new"), "F": Dim(3)},
            "set_axes": {"F": "dim:2"},
            "enforce_time_major": True,
        },
        lambda seq, p: seq["data"].transpose(0, 2, 1),
        extern_data={"data": {"shape": (None, 2, 3)}},
    ),
]
