from tests.layers import sliding_reference as ref
from tests.layers.case import Case
from tflayers import Dim, batch_dim

_TIME = Dim(name="time")


def _case(name, shape, size, *, dims=None, axes=None, order=lambda x: x, streams=True, **options):
    kernel = (*size, 2, shape[-1])

    def reference(seq, p):
        weights = p["W_native_transposed_conv"].reshape(kernel)
        return order(ref.transposed_conv(order(seq["data"]), weights, p["bias"], **options))

    return Case(
        name,
        {"class": "transposed_conv", "from": "x", "filter_size": size, "n_out": 2, "in_spatial_dims": axes, **options},
        reference,
        {"W_native_transposed_conv": kernel if len(size) > 1 else (*size, 1, *kernel[1:]), "bias": (2,)},
        {"data": {"dims": [batch_dim, *dims]} if dims else {"shape": shape}},
        streams=streams,
    )


CASES = [
    _case("same", (None, 3), (5,), strides=2),
    _case("strided_pointwise", (None, 2), (1,), strides=3),
    _case(
        "swapped_axes",
        (None, 4, 3),
        (2, 4),
        strides=(3, 1),
        padding="valid",
        remove_padding=(1, 0),
        axes=["dim:4", "T"],
        order=lambda x: x.swapaxes(0, 1),
    ),
    _case("three_axes", (None, None, 2, 3), (3, 2, 2), strides=2, output_padding=(0, 1, None), streams=False),
    _case("beside_a_dynamic_axis", (None, None, 3), (3,), padding="valid", output_padding=1, axes="s:1", streams=False),
    _case(
        "one_axis_takes_the_length_of_the_next", (None, None, 3), (2, 2), dims=[_TIME, 2 * _TIME, Dim(3)], streams=False
    ),
]
