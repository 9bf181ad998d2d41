"""Builds a transducer's joiner on a list of cells, instead of on the padded lattice.

The plan's own joiner nodes stay in the graph. TensorFlow drops them unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tflayers.compiler.dependencies import Dependencies
from tflayers.compiler.plan import Objective, Port
from tflayers.compiler.transducer import TransducerParts, joiner_reads, transducer_before, transducer_of
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.transducer import Cells
from tflayers.layers.losses import Score
from tflayers.layers.losses.transducer import SequenceLosses, at_cells
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.loops.rows import from_rows
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import dynamic_dims, row_order


class _CellLayout(SequenceLayout):
    """Each row is a sequence of one frame and one position, so the joiner's nodes keep their templates."""

    @property
    def may_have_no_rows(self) -> bool:
        return True

    def length(self, dim: Dim) -> int:
        return dim.dimension or 1

    def width(self, dim: Dim) -> int | tf.Tensor:
        return self.batch_size if dim == batch_dim else self.length(dim)

    def masked(self, x: Value, fill: float = 0) -> Value:
        return replace(x, fill=fill)


def joiner_logits(
    scope: BatchScope, parts: TransducerParts, rows: Mapping[Port, tf.Tensor], owner: tf.Tensor
) -> tf.Tensor:
    """The logits of any cells, as [cells, classes]. `owner` has each cell's sequence, as a row of `scope`.

    `rows` has the value of each port of `encoder`, `predictor` and `whole` at those cells: the cells first, then its
    static axes in their `row_order`. The `shared` ports must have been built in `scope`.
    """
    if not parts.joiner:
        return rows[parts.logits]

    def fetch(port: Port) -> Value:
        if port in rows:
            tensor, template = rows[port], scope.plan.template(port)
            for _ in dynamic_dims(template):
                tensor = tf.expand_dims(tensor, 1)
            return from_rows(tensor, template)
        x = scope.value(port)
        return x.like(tf.gather(x.tensor, owner, axis=x.axis(batch_dim))) if batch_dim in x.dims else x

    layout = _CellLayout(tf.size(owner), {}, scope.layout.target)
    cells = scope.within(replace(scope.trace, layout=layout, checks=[], sharing=None), fetch)
    for index in parts.joiner:
        with building(index, node := scope.plan.nodes[index]):
            cells.values |= cells.outputs(index, Dependencies(tuple(joiner_reads(node))))
    scope.adopt_checks(cells, owner)
    logits = cells.value(parts.logits)
    return tf.reshape(logits.arranged(row_order(logits.data)).tensor, [-1, logits.data.dim])


def _losses(scope: BatchScope, ctx: BuildContext, parts: TransducerParts) -> SequenceLosses:
    def logits_at(cells: Cells) -> tf.Tensor:
        ports = (*parts.encoder, *parts.predictor, *parts.whole)
        rows = {port: at_cells(scope.layout, scope.value(port), parts.axes, cells) for port in ports}
        return joiner_logits(scope, parts, rows, cells.sequence)

    return parts.loss.losses(ctx, scope.plan.template(parts.logits), logits_at, scope.value(parts.target))


def score_transducer(scope: BatchScope, ctx: BuildContext, objective: Objective) -> Score:
    losses, feasible, labels = _losses(scope, ctx, transducer_of(scope.plan, objective))
    return Score(tf.reduce_sum(losses), tf.cast(tf.reduce_sum(labels), tf.float32), infeasible=~feasible)


def build_transducer_loss(scope: BatchScope, index: int) -> None:
    """Builds a node whose layer is `transducer_loss`."""
    node = scope.plan.nodes[index]
    with building(index, node):
        ctx = scope.context(node, inputs={ref: scope.value(port) for ref, port in node.refs.items()})
        scope.values[Port(index)] = from_rows(_losses(scope, ctx, transducer_before(scope.plan, node)).losses, node.out)
