"""Runs single layers and stacks of them on plain arrays."""

from dataclasses import replace

import numpy as np
import pytest

import tflayers
from tflayers.api.network import Network
from tflayers.compiler.build_plan import make_plans


def stack(layers):
    """A network in which each layer reads the one before. They are named "l0", "l1", ..., and the last "output"."""
    names = [*(f"l{i}" for i in range(len(layers) - 1)), "output"]
    return {
        name: {"from": source, **layer} for source, name, layer in zip(["data", *names], names, layers, strict=False)
    }


def with_packing(net, packing):
    """`packing` is "auto", "always" or "never"."""
    net.target = replace(net.target.without(["packed_frames"] * (packing == "never")), always_packs=packing == "always")
    return net


def compiled(network, extern_data, packing="auto"):
    return with_packing(Network(*make_plans(network, extern_data, 24), seed=1), packing)


def outputs(net, arrays):
    return [result["output"] for result in net.run([{"data": x} for x in arrays])]


def refusal(layer, extern_data):
    """The message with which inference refuses `layer`. It must name the layer."""
    with pytest.raises(tflayers.Error, match=f"layer 'output' \\({layer['class']}\\)") as raised:
        tflayers.infer(stack([layer]), extern_data)
    return str(raised.value)


def column(values):
    return np.array(values, np.float32).reshape(-1, 1)
