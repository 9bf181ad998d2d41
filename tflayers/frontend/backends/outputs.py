"""The layers for what a step has marked and assigned."""

from __future__ import annotations

from typing import Any

from tflayers.frontend.backends.layer_graph import PendingLayer, ValueRef
from tflayers.frontend.backends.layers import LayersBackend, without_batch
from tflayers.frontend.core.tensor import Tensor, is_int, template
from tflayers.frontend.ops.reduce import crosses_batch
from tflayers.frontend.run_ctx import MarkedHypotheses, MarkedLoss
from tflayers.tensor import batch_dim


def _node(options: dict[str, Any], reads: list[ValueRef], origin: str) -> PendingLayer:
    return PendingLayer(
        {name: value for name, value in options.items() if value not in (None, [], {})}, "", None, reads, origin
    )


def output_node(backend: LayersBackend, x: Tensor, origin: str) -> PendingLayer:
    ref = backend.ref(x)
    if x.sparse_dim is not None:
        ref = backend.as_classes(x, x.sparse_dim)
    elif is_int(x.dtype):
        ref = backend.layer("reinterpret_data", x, x, hint="as_numbers", set_sparse=False)
    return PendingLayer({"class": "transpose", "from": ref, "perm": without_batch(x.dims)}, "", None, [ref], origin)


def hypotheses_node(backend: LayersBackend, marked: MarkedHypotheses, origin: str) -> PendingLayer:
    assert marked.labels.sparse_dim is not None
    labels = backend.as_classes(marked.labels, marked.labels.sparse_dim)
    scores, lengths = backend.ref(marked.scores), backend.ref(marked.lengths)
    options = {"class": "nbest", "from": labels, "scores": scores, "lengths": lengths}
    return _node(options, [labels, scores, lengths], origin)


def assignments(backend: LayersBackend) -> list[ValueRef]:
    refs = []
    for parameter, value in backend.assigned.items():
        refs.append(backend.layer("assign", backend.single(value), parameter, variable=backend.stored(parameter)))
        refs[-1].node.module = backend.ref(value).node.module  # no module is running now, after the step
    return refs


def loss_node(backend: LayersBackend, loss: MarkedLoss, assigned: list[ValueRef]) -> PendingLayer:
    """The loss depends on the layers in `assigned`, so that a training step runs them."""
    ref, count = backend.ref(loss.values), loss.count
    options: dict[str, Any] = {"use_normalized_loss": loss.use_normalized_loss or None}
    if not loss.as_error and ref.node.as_loss is not None:
        layer, reads = dict(ref.node.as_loss), list(ref.node.reads)
        options |= layer["loss_opts"]
        if count is None:
            count = template([batch_dim], "int32")
            count.holding(backend.constant(1, count))
    else:
        layer, reads = {"from": ref, "loss": "as_is"}, [ref]
        options |= {"as_error": loss.as_error or None, "once": not crosses_batch(loss.values.dims)}
    if count is not None:
        options |= {"count": backend.ref(count), "count_once": not crosses_batch(count.dims) or None}
        reads.append(backend.ref(count))
    scale = 0.0 if loss.as_error else loss.scale
    layer |= {"loss_opts": {name: value for name, value in options.items() if value is not None}}
    layer |= {"loss_scale": None if scale == 1 else scale, "extra_deps": assigned}
    return _node({"class": "copy", **layer}, reads + assigned, loss.origin)
