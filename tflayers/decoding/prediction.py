"""Finds where a language model's network predicts the next label. No TensorFlow."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np

from tflayers.compiler.plan import Objective, Plan, Port
from tflayers.compiler.streaming.receptive_field import time_of
from tflayers.decoding.scorer import Array, log_softmax
from tflayers.errors import Error, listing
from tflayers.layers.activation import ActivationLayer
from tflayers.layers.losses.frame_wise import CrossEntropy
from tflayers.layers.masking import SoftmaxOverSpatialLayer
from tflayers.tensor import Data, batch_dim

_Form = Literal["prob", "log_prob", "logits"]


class LmPrediction(NamedTuple):
    """What the loss of a language model compares, outside search."""

    port: Port  # the scores, as (labels, classes)
    form: _Form
    classes: int
    target: Port
    key: str  # that of the text
    delayed: str | None  # a further key that the scores read, which must hold the text one step later

    def log_probs(self, scores: Array) -> Array:
        scores = scores.astype(np.float64)
        if self.form == "prob":
            scores = np.log(np.maximum(scores, 1e-20))
        return log_softmax(scores) if self.form == "logits" else scores


def find_prediction(plan: Plan) -> LmPrediction:
    """Of several losses, it takes the one with the largest scale, and then the one after the most layers."""
    for objective in sorted(plan.objectives, key=lambda one: (-one.scale, -len(plan.needed([one.output])))):
        port, form = _scores(plan, objective)
        if port is None or (target := objective.target or _target(plan, objective, port)) is None:
            continue
        classes, keys = plan.template(port).dim or 0, list(plan.needed_inputs([target]))
        inputs = plan.needed_inputs([target, port])
        if len(keys) != 1 or not _is_text(plan.template(target), classes):
            continue
        others = [key for key in inputs if key != keys[0]]
        if len(others) > 1 or not all(_is_text(data, classes) for data in inputs.values()):
            raise Error(
                f"it is no language model, because it predicts {keys[0]!r} from {listing(others or keys)}. A language "
                "model reads only the labels that it predicts."
            )
        return LmPrediction(port, form, classes, target, keys[0], next(iter(others), None))
    raise Error(
        "it is no language model, because it has no loss 'ce' on a sequence of labels. With modules, compute "
        "rf.cross_entropy for the whole sequence, outside any loop."
    )


def _scores(plan: Plan, objective: Objective) -> tuple[Port | None, _Form]:
    loss = objective.loss
    if isinstance(loss, CrossEntropy):
        given: _Form = loss.input_type if objective.logits is None else "logits" if objective.normalised else "log_prob"
        port = objective.logits or objective.output
        return port if _is_scores(plan.template(port)) else None, given
    if loss.reads_weights:  # a sampled softmax, whose layer gives all classes outside training
        node = plan.nodes[(port := plan.origin(objective.output)).node]
        return node.sources[0] if isinstance(node.layer, ActivationLayer) else port, "logits"
    if objective.target is None:  # modules spell their loss out
        for node in (plan.nodes[index] for index in reversed(plan.needed([objective.output]))):
            if isinstance(node.layer, SoftmaxOverSpatialLayer):
                return node.sources[0] if node.loop is None and _is_scores(node.out) else None, "logits"
    return None, "logits"


def _target(plan: Plan, objective: Objective, scores: Port) -> Port | None:
    """The last labels that a loss of modules reads beside the scores. Those of its input may serve both."""
    before, classes = set(plan.needed([scores])), plan.template(scores).dim or 0
    nodes = [index for index in plan.needed([objective.output]) if index not in before]
    read = [port for index in nodes for port in plan.nodes[index].ports if plan.nodes[port.node].loop is None]
    return next((port for port in reversed(read) if _is_text(plan.template(port), classes)), None)


def _is_scores(data: Data) -> bool:
    return len(data.dims) == 3 and batch_dim in data.dims and time_of(data) is not None


def _is_text(data: Data, classes: int) -> bool:
    return data.sparse and data.shape == (None,) and data.dim == classes
