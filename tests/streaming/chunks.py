"""Pushes a sequence through a stream."""

import itertools

import numpy as np

from tflayers.compiler.build_plan import make_plans
from tflayers.runtime.network import CompiledNetwork


def randomised(network, extern_data):
    """Untraced, and with no parameter left at 0."""
    net, rng = CompiledNetwork(*make_plans(network, extern_data, 24), seed=1), np.random.default_rng(1)
    net.set_params({name: value + rng.uniform(0.05, 0.2, value.shape) for name, value in net.get_params().items()})
    return net


def pieces(net, seq, sizes, layer="output"):
    """What each push returns, and then what finish does. `sizes` are the chunks', over and over."""
    inputs = net.plan.needed_inputs([net.plan.ports[layer]])
    timed = [key for key, data in inputs.items() if None in data.shape]
    stream, results, start = net.stream(layer), [], 0
    for size in itertools.cycle(sizes):
        results.append(stream.push({key: seq[key][start : start + size] if key in timed else seq[key] for key in seq}))
        if (start := start + size) >= len(seq[timed[0]]):
            return [*results, stream.finish()]
    raise ValueError("no sizes")


def assert_streams(net, seq, chunkings=([1], [0, 3, 2], [7], [1000]), layer="output"):
    want = net.run([seq], layer)[0][layer]
    for sizes in chunkings:
        got = np.concatenate(pieces(net, seq, sizes, layer))
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-5, equal_nan=False)


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)
