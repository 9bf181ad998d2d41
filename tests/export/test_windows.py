"""The options of conv, pool and transposed_conv, together and in every format."""

import functools
import random

import numpy as np
import pytest

import tflayers
from tests.export.exporting import assert_same, trained, unchecked

SHAPES = {"line": (None,), "fixed": (9,), "image": (None, 8), "pairs": (None, None), "volume": (None, 6, 7)}
EXTERN_DATA = {key: {"shape": (*shape, 4)} for key, shape in SHAPES.items()}
PADDINGS = ["same", "valid", "same_static", "centered", 1]
CHOICES = {  # a tuple is drawn from for each axis
    "conv": {
        "filter_size": (1, 2, 3),
        "dilation_rate": (1, 1, 2),
        "padding": PADDINGS,
        "groups": [1, 2, 4],
        "n_out": [4, 8],
    },
    "pool": {"pool_size": (1, 2, 3), "dilation_rate": (1, 1, 1, 2), "padding": PADDINGS, "mode": ["max", "avg"]},
    "transposed_conv": {
        "filter_size": (1, 2, 4),
        "padding": ["same", "valid", "centered"],
        "remove_padding": [0, 1],
        "output_padding": [None, 0, 1],
        "n_out": [1, 3],
    },
}


def layer(cls, key, **options):
    return {"class": cls, "from": f"data:{key}", "padding": "same", "is_output_layer": True, **options}


HARD = [
    layer("conv", "line", filter_size=(1,), dilation_rate=2, n_out=4),
    layer("conv", "image", filter_size=(1, 1), dilation_rate=(3, 2), strides=(1, 2), groups=4, n_out=4),
    layer("conv", "fixed", filter_size=(1,), strides=3, n_out=2),
    layer("pool", "fixed", pool_size=(1,), strides=3, mode="max"),
    layer("pool", "volume", pool_size=(2, 1, 2), strides=1, mode="avg"),
    layer("pool", "volume", pool_size=(3, 2, 2), strides=(2, 2, 1), mode="avg"),
    # Together, these two make TensorFlow look at the shape of a conv's input, which here is fed directly.
    layer("conv", "volume", filter_size=(3, 2, 1), dilation_rate=(2, 2, 1), groups=2, n_out=8),
    layer("conv", "fixed", filter_size=(1,), groups=2, n_out=4),
]


def drawn(rng, cls, key):
    choices = CHOICES[cls] | {"strides": (1, 1, 2, 3)}
    options = {
        name: tuple(rng.choice(values) for _ in SHAPES[key]) if isinstance(values, tuple) else rng.choice(values)
        for name, values in choices.items()
    }
    return layer(cls, key, **options)


@functools.cache
def network():
    rng = random.Random(0)
    layers = [*HARD, *(drawn(rng, cls, key) for cls in CHOICES for key in SHAPES)]
    names = [f"l{number}" for number in range(len(layers))]
    return trained(dict(zip(names, layers, strict=True)), EXTERN_DATA), names


def sequences(lengths):
    rng = np.random.default_rng(0)
    return [
        {
            key: rng.normal(size=[*(size or n + axis for axis, size in enumerate(shape)), 4])
            for key, shape in SHAPES.items()
        }
        for n in lengths
    ]


@pytest.mark.parametrize("form", ["frozen", "onnx", "litert"])
def test_every_format_agrees_with_the_network(tmp_path, form):
    net, names = network()
    model = unchecked(tmp_path, net, form, names)
    for lengths in [(9, 14, 10), *([] if form == "litert" else [(1, 0, 3), (0,)])]:
        assert_same(model.run(sequences(lengths)), net.run(sequences(lengths), names))


def test_a_dilated_conv_in_a_formula_reaches_onnx(tmp_path):
    formula = "tf.nn.conv2d(source(0), np.sin(np.r_[:96.]).reshape(2, 3, 4, 4), 1, 'SAME', dilations=[3, 2])"
    net = tflayers.compile({"output": {"class": "eval", "from": "data:image", "eval": formula}}, EXTERN_DATA)
    seqs = sequences([5, 2])
    assert_same(unchecked(tmp_path, net, "onnx").run(seqs), net.run(seqs))
