"""A transducer's greedy search in the graph, for the reported error, exports and streams."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tflayers.compiler.plan import Objective, Port
from tflayers.compiler.transducer_search import TransducerSearchPlan, plan_transducer_search
from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.layer import State
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import sizes, without
from tflayers.layers.kernels.ctc import as_sparse, closed_up, label_errors
from tflayers.layers.losses import Score
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.rows import from_rows
from tflayers.runtime.transducer_steps import WINDOW, TransducerSteps, padded_rows
from tflayers.tensor import batch_dim

_FRAMES_AT_ONCE = 16  # the prediction stays the same until a label comes, so the joiner can look so far for one


class GreedyLabels(NamedTuple):
    """The first three are [rows, the most labels]."""

    labels: tf.Tensor
    frames: tf.Tensor
    probabilities: tf.Tensor
    counts: tf.Tensor


def greedy_search(
    steps: TransducerSteps, state: State, encoder: Mapping[Port, tf.Tensor], lengths: tf.Tensor
) -> tuple[GreedyLabels, State]:
    """Goes on from `state` through the `encoder`'s values, [rows, time, ...]. Each turn finds each row's next label."""
    parts, rows = steps.search.parts, tf.size(lengths)
    blank, loss = steps.search.blank, parts.loss
    encoder = {port: nonempty(tensor, 1) for port, tensor in encoder.items()}
    width = tf.shape(next(iter(encoder.values())))[1]
    flat = {port: tf.reshape(tensor, [rows * width, *sizes(tensor)[2:]]) for port, tensor in encoder.items()}
    span = tf.minimum(_FRAMES_AT_ONCE, width)
    ahead, starts = tf.range(span)[None, :], tf.range(rows)[:, None] * width

    def turn(frame: tf.Tensor, in_frame: tf.Tensor, found: list[tf.Tensor], state: State) -> list[Any]:
        """`in_frame` counts the labels that `frame` has given."""
        at = frame[:, None] + ahead
        cells = tf.reshape(starts + tf.minimum(at, width - 1), [-1])
        logits = steps.logits(state, {port: tf.gather(tensor, cells) for port, tensor in flat.items()}, span)
        best = tf.reshape(tf.argmax(logits, -1, output_type=tf.int32), [rows, span])
        has_room = (ahead > 0) | (in_frame < loss.max_labels_per_frame)[:, None]
        first = tf.reduce_min(tf.where(tf.not_equal(best, blank) & (at < lengths[:, None]) & has_room, ahead, span), 1)
        emits, cell = first < span, tf.range(rows) * span + tf.minimum(first, span - 1)
        labels = tf.where(emits, tf.gather(tf.reshape(best, [-1]), cell), 0)
        new = labels, tf.where(emits, frame + first, -1), tf.reduce_max(tf.nn.softmax(tf.gather(logits, cell)), 1)
        found = [tf.concat([old, one[:, None]], 1) for old, one in zip(found, new, strict=True)]
        emitted = tf.where(emits, 1, 0)
        if loss.one_label_per_frame:
            return [frame + first + emitted, in_frame, found, steps.extended(state, labels, emits)]
        return [frame + first, tf.where(first > 0, 0, in_frame) + emitted, found, steps.extended(state, labels, emits)]

    zeros = tf.zeros_like(lengths)
    start = [zeros, zeros, [zeros[:, None], zeros[:, None] - 1, tf.cast(zeros[:, None], tf.float32)], state]
    shapes = tf.nest.map_structure(lambda x: tf.TensorShape([None, *x.shape[1:]]), start)
    shapes[2] = [tf.TensorShape([None, None])] * 3
    shapes[3] |= {} if steps.search.context else {WINDOW: tf.TensorShape([None, None])}
    _, _, found, state = tf.while_loop(lambda frame, *_: tf.reduce_any(frame < lengths), turn, start, shapes)
    order, counts = closed_up(found[1] >= 0)
    labels, frames, probabilities = (tf.gather(one, order[:, : tf.reduce_max(counts)], batch_dims=1) for one in found)
    return GreedyLabels(labels, frames, probabilities, counts), state


def greedy_labels(scope: BatchScope, search: TransducerSearchPlan) -> GreedyLabels:
    """For whole sequences. `scope` has the search's inputs."""
    steps = TransducerSteps(scope, search)
    encoder = {port: padded_rows(scope.layout, scope.value(port)) for port in search.parts.encoder}
    return greedy_search(steps, steps.first_state(), encoder, scope.layout.lengths(search.parts.axes.time))[0]


def build_transducer_labels(scope: BatchScope, index: int) -> None:
    """Builds a node whose layer is `TransducerLabels`."""
    node = scope.plan.nodes[index]
    with building(index, node):
        *tensors, counts = greedy_labels(scope, plan_transducer_search(scope.plan, node.path))
    scope.layout.set_lengths(node.new_dims[0], counts)
    for part, tensor in zip((None, *node.parts), tensors, strict=True):
        scope.values[Port(index, part)] = from_rows(tensor, scope.plan.template(Port(index, part)))


def with_greedy_errors(
    scope: BatchScope, ctx: BuildContext, objective: Objective, score: Score, unknown: int | None
) -> Score:
    """A transducer that cannot be searched has no error."""
    try:
        search = plan_transducer_search(scope.plan, objective.path)
    except Error:
        return score
    found, target = greedy_labels(scope, search), scope.value(search.parts.target)
    wanted = search.parts.loss.checked_labels(ctx, scope.plan.template(search.parts.logits), target)
    lengths = ctx.lengths(*without(target.dims, batch_dim))
    pairs = (found.labels, found.counts), (wanted, lengths)
    sparse = (as_sparse(labels, tf.sequence_mask(counts, tf.shape(labels)[1])) for labels, counts in pairs)
    errors = label_errors(next(sparse), next(sparse), unknown)
    return score._replace(errors=errors, error_count=tf.cast(tf.reduce_sum(lengths), tf.float32))
