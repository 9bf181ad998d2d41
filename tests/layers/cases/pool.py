from tests.layers import sliding_reference as ref
from tests.layers.case import Case


def _case(
    name,
    data,
    mode,
    pool_size,
    *,
    dynamic=True,
    before=lambda x: x,
    after=lambda y: y,
    axes=None,
    streams=True,
    **options,
):
    options |= {"mode": mode, "pool_size": pool_size}
    return Case(
        name,
        {"class": "pool", "from": "x", "in_spatial_dims": axes, **options},
        lambda seq, p: after(ref.pool(before(seq["data"]), dynamic=dynamic, **options)),
        extern_data={"data": data},
        streams=streams,
    )


_ONE_CHANNEL = {"before": lambda x: x[..., None], "after": lambda y: y[..., 0]}

CASES = [
    _case("max_same", {"dim": 3}, "max", (4,), padding="same", strides=1),
    _case("max_of_padding_only", {"dim": 3}, "max", (2,), padding=3),
    _case("max_dilated", {"shape": (None, 4, 2)}, "max", (2, 2), padding="same", strides=(2, 1), dilation_rate=(3, 2)),
    _case("max_three_axes", {"shape": (None, None, 3, 2)}, "max", (3, 2, 2), padding="same", strides=2, streams=False),
    _case("max_beside_a_dynamic_axis", {"shape": (None, None, 2)}, "max", (2,), axes="s:1", streams=False),
    _case("avg_same", {"shape": (None, 5, 2)}, "avg", (3, 2), padding="same", strides=2, streams=False),
    _case(
        "avg_over_features",
        {"dim": 5},
        "avg",
        (4, 3),
        padding="same_static",
        strides=2,
        axes=["T", "F"],
        dynamic=(True, False),
        **_ONE_CHANNEL,
    ),
    _case(
        "avg_no_feature_axis",
        {"shape": (None, None)},
        "avg",
        (3,),
        padding=1,
        axes="s:1",
        **_ONE_CHANNEL,
        streams=False,
    ),
]
