import numpy as np

from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME, _OTHER, _BANDS = Dim(name="time"), Dim(name="other"), Dim(5, name="bands")
_TWO_DYNAMIC = {"dims": [batch_dim, _TIME, _OTHER, Dim(2, name="in")]}


def _case(name, data, weights, *, dynamic=True, before=lambda x: x, after=lambda y: y, streams=True, **options):
    """`before` brings the input into the reference's order: other axes, spatial axes, features."""
    rules = {key: options[key] for key in ("padding", "strides", "dilation_rate", "groups") if key in options}
    return Case(
        name,
        {"class": "conv", "from": "x", "filter_size": weights[:-2], "n_out": weights[-1], **options},
        lambda seq, p: after(ref.conv(before(seq["data"]), p["W"], p.get("bias", 0), dynamic=dynamic, **rules)),
        {"W": weights} | ({"bias": weights[-1:]} if options.get("with_bias", True) else {}),
        {"data": data},
        streams=streams,
    )


def _swap(x):
    return x.swapaxes(0, 1)


CASES = [
    _case("even_same", {"dim": 3}, (4, 3, 2), padding="same", activation="tanh", after=np.tanh),
    _case("strided_depthwise", {"dim": 3}, (5, 1, 6), padding="same", strides=3, groups=3, streams=False),
    _case("dilated_groups", {"dim": 4}, (3, 2, 6), padding=2, dilation_rate=2, groups=2, with_bias=False),
    _case("strided_dilated", {"dim": 3}, (3, 3, 2), padding="same_static", strides=2, dilation_rate=2),
    _case("many_groups", {"dim": 34}, (2, 2, 17), padding="valid", groups=17, out_spatial_dims=Dim(name="fresh")),
    _case(
        "extra_static_axis",
        {"shape": (None, 2, 3)},
        (2, 3, 2),
        padding=3,
        strides=3,
        in_spatial_dims=["T"],
        before=_swap,
        after=_swap,
    ),
    _case(
        "swapped_axes",
        {"dims": [batch_dim, _TIME, _BANDS, Dim(2, name="in")]},
        (4, 3, 1, 2),
        padding="same_static",
        strides=(2, 1),
        groups=2,
        in_spatial_dims=[_BANDS, _TIME],
        out_spatial_dims=[Dim(3, name="fewer"), _TIME],
        dynamic=(False, True),
        before=_swap,
        after=_swap,
    ),
    _case("strided_pointwise", {"shape": (None, 4, 2)}, (1, 1, 2, 2), padding="same", strides=(1, 2)),
    _case("two_dynamic_axes", _TWO_DYNAMIC, (3, 2, 2, 3), padding="same", strides=(2, 1), streams=False),
    _case(
        "dilated_beside_a_dynamic_axis",
        _TWO_DYNAMIC,
        (2, 2, 3),
        padding="same",
        dilation_rate=3,
        in_spatial_dims=_OTHER,
        streams=False,
    ),
    _case("three_axes", {"shape": (None, 3, 4, 2)}, (3, 2, 2, 2, 2), padding=(1, 0, 1), strides=(1, 1, 2)),
    _case("static_axis_only", {"shape": (None, 5, 2)}, (3, 2, 3), padding="same", strides=2, in_spatial_dims="dim:5"),
    _case(
        "no_feature_axis",
        {"shape": (None,)},
        (3, 1, 2),
        padding="valid",
        strides=2,
        input_add_feature_dim=True,
        before=lambda x: x[:, None],
    ),
    _case(
        "split_features",
        {"dim": 6},
        (3, 1, 2, 2, 2),
        padding="same",
        dilation_rate=(1, 1, 2),
        input_expand_dims=1,
        input_split_feature_dim=2,
        before=lambda x: x.reshape(len(x), 1, 3, 2),
    ),
]
