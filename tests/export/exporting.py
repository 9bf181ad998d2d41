"""Exports small networks, and looks into the results."""

import copy
from collections import Counter

import numpy as np

import tflayers
from tests.networks import EXTERN_DATA
from tflayers.api.network import Network
from tflayers.compiler.build_plan import make_plans
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest, freeze
from tflayers.export.traced_graph import all_nodes
from tflayers.export.verification import export

CONVERTED = ["onnx", "litert"]


def trained(network, extern_data=EXTERN_DATA, behavior_version=24):
    """No parameter has its first value, so that none can be left out unnoticed."""
    net, rng = Network(*make_plans(network, extern_data, behavior_version), seed=1), np.random.default_rng(0)
    for name, array in net.get_params().items():
        net.set_params({name: rng.uniform(0.2 if "var" in name else -0.8, 0.8, array.shape)})
    return net


def without_folding(net):
    other = copy.copy(net)
    other.target = net.target.without(["fold_batch_norm"])
    return other


def exported(folder, net, form, layers=("output",), **options):
    """The loaded export, which `export` has compared with `net`, and its path."""
    path = folder / f"model{FORMATS[form].suffix}"
    export(net, ExportRequest(layers, **options), FORMATS[form], str(path))
    return tflayers.load_frozen(path), path


def unchecked(folder, net, form, layers=("output",)):
    """The loaded export, without the comparison, which takes no NaN."""
    path = folder / f"model{FORMATS[form].suffix}"
    FORMATS[form].write(freeze(net, ExportRequest(layers), FORMATS[form].target), str(path))
    return tflayers.load_frozen(path)


def ops_of(graph):
    return Counter(node.op for _, node in all_nodes(graph.graph_def))


def assert_same(got, want):
    for one, other in zip(got, want, strict=True):
        for name in one:
            np.testing.assert_allclose(one[name], other[name], rtol=1e-4, atol=1e-5, strict=True)
