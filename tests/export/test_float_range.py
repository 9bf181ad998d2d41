"""Every activation and reduction agrees with the network in every format, on numbers of any size."""

import functools
import itertools
import typing

import numpy as np
import pytest

from tests.export.exporting import trained, unchecked
from tflayers.layers.core.activations import _OPTS, FUNCTIONS
from tflayers.layers.pool import PoolLayer
from tflayers.layers.reduce import ReduceLayer, ReduceOutLayer
from tflayers.options import field_types

FORMS = ["frozen", "onnx", "litert"]  # a SavedModel holds the frozen graph
LARGEST, SMALLEST = np.finfo(np.float32).max, np.finfo(np.float32).tiny  # of smaller ones, runtimes keep or drop digits
EXTREMES = np.float32([0, 1e-30, -1, 2.5, 100, -100, 1e19, LARGEST, -LARGEST, np.inf, -np.inf])
OPTION_VALUES = {"alpha": [0.0, -0.5, 2.0], "approximate": [True], "eps": [1e-3], "use_fake_grad": [False]}
# Networks divide by the small results of these, or take their logarithm. So their digits count, however small.
PRECISE = ("sigmoid", "softplus", "log_sigmoid", "exp", "expm1", "log1p", "softmax", "sqrt", "rsqrt", "reciprocal")


def whole_range():
    """Each power of two, and closer steps where functions bend or overflow."""
    sizes = [[0, SMALLEST, LARGEST, np.inf], 2.0 ** np.arange(-125, 128, 0.25), np.arange(0, 110, 0.125)]
    return np.float32([sign * size for size in itertools.chain(*sizes) for sign in (1, -1)])


def activations():
    layers = {}
    for name in FUNCTIONS:
        layer = {"class": "activation", "from": "flags" if name == "logical_not" else "data", "activation": name}
        layers[name] = layer
        for key in _OPTS.get(name, ()):
            layers |= {f"{name} {key} {value}": layer | {"opts": {key: value}} for value in OPTION_VALUES[key]}
    return layers


def modes(cls):
    return typing.get_args(field_types(cls)["mode"])


def reductions():
    layers = {}
    for mode, axes in itertools.product(modes(ReduceLayer), ["T", "F", "TF"]):
        if not (mode.startswith("arg") and axes == "TF"):
            source = "flags" if mode in ("any", "all") else "data"
            layers[f"{mode} {axes}"] = {"class": "reduce", "from": source, "mode": mode, "axes": axes}
    del layers["prod TF"]  # whether it overflows on the way depends on the order
    for mode in modes(ReduceOutLayer):
        layers[f"reduce_out {mode}"] = {"class": "reduce_out", "from": "data", "mode": mode, "num_pieces": 2}
    for mode, padding in itertools.product(modes(PoolLayer), ["same", "valid"]):
        options = {"mode": mode, "padding": padding, "pool_size": (2,), "strides": 1}
        layers[f"pool {mode} {padding}"] = {"class": "pool", "from": "data", **options}
    return layers | {"cumsum": {"class": "cumsum", "from": "data"}}


def compiled(layers, dtype="float32"):
    flags = {"class": "compare", "from": "data", "kind": "greater", "value": 0}
    network = {name: layer | {"is_output_layer": True} for name, layer in layers.items()}
    return trained({"flags": flags, **network}, {"data": {"dim": 2, "dtype": dtype}})


@functools.cache
def swept():
    layers = activations() | reductions()
    return compiled(layers), list(layers)


def differences(got, want, seqs, names):
    """Where the network gives a frame with NaN, as for inf - inf, there is nothing to agree on."""
    for name, (mine, theirs, seq) in itertools.product(names, list(zip(got, want, seqs, strict=True))):
        a, b = np.atleast_1d(mine[name]), np.atleast_1d(theirs[name])
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        close = np.isclose(a, b, rtol=1e-4, atol=2 * SMALLEST if name in PRECISE else 1e-5)
        if (wrong := np.argwhere(~close & ~np.isnan(b).any(-1, keepdims=True))).size:
            at = tuple(wrong[0])
            yield f"{name}: {a[at]} for {b[at]} at {at} of {seq['data'][at[0] :][:2].tolist()}"


@pytest.mark.parametrize("form", FORMS)
def test_activations_and_reductions(tmp_path, form):
    net, names = swept()
    model = unchecked(tmp_path, net, form, names)
    numbers, pairs = whole_range(), np.array(list(itertools.product(EXTREMES, repeat=2)))
    seqs = [{"data": np.stack([numbers, other], 1)} for other in (numbers, np.zeros_like(numbers))] + [{"data": pairs}]
    assert list(differences(model.run(seqs), net.run(seqs, names), seqs, activations())) == []

    seqs = [{"data": np.stack([pair, pair[::-1]])} for pair in pairs]
    seqs += [{"data": np.full((length, 2), value)} for value in EXTREMES for length in (3, 40)]
    empty = [] if form == "litert" else [{"data": np.zeros((0, 2))}]
    for batch in (seqs + empty, empty):
        assert list(differences(model.run(batch), net.run(batch, names), batch, reductions())) == []


def test_the_network_gives_a_number_wherever_the_function_has_one():
    net, names = swept()
    numbers = whole_range()
    numbers = numbers[np.isfinite(numbers)]
    (result,) = net.run([{"data": np.stack([numbers, np.zeros_like(numbers)], 1)}], names)
    least = {"log": 0, "sqrt": 0, "rsqrt": 0, "log1p": -1}
    assert [name for name in activations() if np.isnan(result[name][numbers >= least.get(name, -np.inf)]).any()] == []
    (result,) = net.run([{"data": [[-np.inf, np.inf]]}], names)
    np.testing.assert_allclose(result["safe_log"], [[np.log(1e-20), np.inf]], rtol=1e-6)


def test_softplus_of_other_floats_in_onnx(tmp_path):
    net = compiled({"softplus": activations()["softplus"]}, "float64")
    (result,) = unchecked(tmp_path, net, "onnx", ["softplus"]).run([{"data": [[800, -30]]}])
    np.testing.assert_allclose(result["softplus"], [[800, np.exp(-30)]], rtol=1e-6)
