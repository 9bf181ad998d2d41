"""Builds a plan into the graph that is being traced: its inputs, its nodes and its loops."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from tflayers.compiler.blocks import members_of
from tflayers.compiler.plan import Node, Objective, Plan, Port
from tflayers.compiler.transducer import transducer_nodes
from tflayers.layers.core.build_context import Trace
from tflayers.layers.core.value import Value
from tflayers.layers.losses import Prediction, Score
from tflayers.layers.losses.sums import total_of
from tflayers.layers.losses.transducer import TransducerLabels, TransducerLoss, TransducerLossLayer
from tflayers.layers.search import BestHypothesis
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building, scope_name
from tflayers.runtime.loops.free_running import FreeRunningLoop
from tflayers.runtime.loops.run import run_loop
from tflayers.runtime.segment_calls import SegmentCalls
from tflayers.runtime.transducer import build_transducer_loss, score_transducer
from tflayers.runtime.transducer_greedy import build_transducer_labels, with_greedy_errors
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.data import dynamic_dims, outer_order


class Lowering:
    """One graph. `feeds` holds, for each key that is needed, its tensor and the lengths of its dynamic axes."""

    def __init__(
        self, plan: Plan, trace: Trace, feeds: Mapping[str, Sequence[tf.Tensor]], *, zero_padded: bool
    ) -> None:
        self.plan, self.trace, self.layout = plan, trace, trace.layout
        self._feeds, self._zero_padded = feeds, zero_padded
        self._scope = BatchScope(plan, trace, run_loop)
        self._searches: dict[str, FreeRunningLoop] = {}

    def build(self, ports: Iterable[Port]) -> None:
        ports = list(ports)
        members = members_of(self.plan, "", (port.node for port in ports))
        segments = SegmentCalls(self._scope, members, ports, transducer_nodes(self.plan))
        for index in members:
            node = self.plan.nodes[index]
            if node.layer is None:
                with building(index, node):
                    self._scope.values[Port(index)] = self._input(node)
            elif index in segments:
                segments.build(index)
            elif node.beam is not None and node.beam == node.result_of:
                earlier = self._searches.get(self.plan.loops[node.beam].within or "")
                search = run_loop(earlier.scope if earlier else self._scope, index, members, earlier)
                if isinstance(search, FreeRunningLoop):
                    self._searches[node.beam] = search
            elif isinstance(node.layer, BestHypothesis):
                search = self._search(self.plan.nodes[node.sources[0].node])
                with building(index, node):
                    source = search.scope.value(node.sources[0])
                    rows = search.best_rows(source, normalised=node.layer.length_normalization)
                    self._scope.values[Port(index)] = search.at_rows(source, node.out, rows)
                    assert search.scope.trace.beam is not None
                    score = tf.gather(search.scope.trace.beam.scores, rows)
                    self._scope.values[Port(index, "score")] = Value(score, node.parts["score"], (batch_dim,))
            elif isinstance(node.layer, TransducerLossLayer):
                build_transducer_loss(self._home(node), index)
            elif isinstance(node.layer, TransducerLabels):
                build_transducer_labels(self._scope, index)
            else:
                self._home(node).build(index, members)
        for search in reversed(self._searches.values()):
            search.adopt_checks()

    def result(self, port: Port, *, zero_padded: bool = False) -> list[tf.Tensor]:
        """A built value as it leaves the graph. Of hypotheses, that is each sequence's best."""
        node = self.plan.nodes[port.node]
        x = self._home(node).value(port)
        if node.beam is not None:
            template = x.data.replacing({dim: Dim() for dim in dynamic_dims(x.data)})
            search = self._search(node)
            x = search.at_rows(x, template, search.best_rows(x, normalised=False))
        return self._scope.result(x, zero_padded=zero_padded)

    def value(self, port: Port) -> Value:
        """A built value that has no hypotheses."""
        return self._scope.value(port)

    def hypotheses(self, port: Port) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """A value for each hypothesis, each one's score, and whether the limit cut it off."""
        search = self._search(self.plan.nodes[port.node])
        return search.scope.result(search.scope.value(port), zero_padded=False), search.scores, search.cut_off

    def score(self, objective: Objective, unknown: int | None) -> Score:
        scope = self._home(node := self.plan.nodes[objective.output.node])
        loss, value = objective.loss, scope.value(objective.logits or objective.output)
        inputs = {ref: scope.value(port) for ref, port in objective.inputs.items()}
        counted = inputs[loss.count] if loss.count else None
        ctx = scope.context(Node(objective.path, objective.place, None, value.data), inputs=inputs)
        prediction = Prediction(value, objective.logits is not None, objective.normalised, objective.spelling)
        with tf.name_scope(f"{scope_name(objective.output.node, node)}_loss"):
            if isinstance(loss, TransducerLoss):
                score = score_transducer(scope, ctx, objective)
                score = score if ctx.training else with_greedy_errors(scope, ctx, objective, score, unknown)
            else:
                score = loss.score(ctx, prediction, objective.target and scope.value(objective.target), unknown)
            if counted is None:
                return score
            follows_loss = loss.counts_once(value.data) and batch_dim not in counted.dims
            return score._replace(count=total_of(ctx, counted, once=loss.count_once or follows_loss))

    def _search(self, node: Node) -> FreeRunningLoop:
        return self._searches[node.beam or ""]

    def _home(self, node: Node) -> BatchScope:
        return self._scope if node.beam is None else self._search(node).scope

    def _input(self, node: Node) -> Value:
        tensor, *all_lengths = self._feeds[node.path]
        order = outer_order(node.out)
        ctx = self._scope.context(node)
        # An axis whose lengths another key has given goes by a stand-in until both are compared.
        fed: dict[Dim, Dim] = {}
        for dim, lengths in zip((dim for dim in order if dim.is_dynamic()), all_lengths, strict=True):
            gives_lengths = dim in node.new_dims and not self.layout.has_lengths(dim)
            fed[dim] = dim if gives_lengths else Dim(name=dim.name)
            self.layout.set_lengths(fed[dim], lengths)
        dims = tuple(fed.get(dim, dim) for dim in order)
        if not self._zero_padded:  # a caller of the frozen graph may pad wider than needed
            tensor = tensor[tuple(slice(self.layout.width(dim) if dim.is_dynamic() else None) for dim in dims)]
        x = Value(tensor, node.out, dims, fill=0 if self._zero_padded else None)
        for dim, own in fed.items():
            if own != dim:
                have, want = self.layout.lengths(own), self.layout.lengths(dim)
                shared = f" frames, but the Dim {dim.name!r} that it shares with {ctx.origins(dim)} has "
                ctx.require(tf.equal(have, want), "it has ", have, shared, want, "")
                x = self.layout.remap(x, own, dim)
        return x
