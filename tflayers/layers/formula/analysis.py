"""Follows the batch and the dynamic axes through a formula's graph, to find what each result depends on.

It errs on one side only: an op without a rule counts as reading everything that it is given.
"""

from __future__ import annotations

import copy
import graphlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tflayers.layers.formula.axes import BATCH, ONE, Findings, Size, Tracked, Untraceable
from tflayers.layers.formula.op_rules import RANDOM_OPS, RULES, SHAPE_INPUT, Op
from tflayers.layers.formula.shapes import computed
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim

# No result shows what these see, and it must not be padding.
_SIDE_EFFECTS = ("Assert", "Assign", "Print", "PyFunc", "EagerPyFunc", "ResourceScatter")


def analyse(
    graph_def: tf.compat.v1.GraphDef, inputs: Mapping[str, Tracked], output: str, out_dims: Sequence[Dim]
) -> Findings:
    """`graph_def` must hold its shapes. `inputs` describes placeholders; any other is a constant from outside."""
    walk = _AxisTracker(graph_def, out_dims)
    (result,) = walk.run(graph_def.node, inputs, [output])
    found = walk.found
    if any(node.op.startswith(_SIDE_EFFECTS) for node in nodes_of(graph_def)):
        found.reads_time = found.reads_batch = True
    found.note(result.sizes_held)
    for dim, size in zip(out_dims, result.axes or (), strict=False):
        if not (size.is_static if dim.is_static() else size in (ONE, Size.of(dim))):
            found.note([size, Size.of(dim.dimension or dim)])
            if size.has_batch and result.is_data:
                found.unclear_op = found.unclear_op or "Transpose"
    return found


def nodes_of(graph_def: tf.compat.v1.GraphDef) -> list[tf.compat.v1.NodeDef]:
    """All nodes of the graph, including those inside its loops and branches."""
    return [*graph_def.node, *(node for function in graph_def.library.function for node in function.node_def)]


class _AxisTracker:
    def __init__(self, graph_def: tf.compat.v1.GraphDef, out_dims: Sequence[Dim]) -> None:
        self.found = Findings()
        self._functions = {function.signature.name: function for function in graph_def.library.function}
        self._varying = {dim for dim in out_dims if not dim.is_static()}

    def run(
        self, nodes: Iterable[tf.compat.v1.NodeDef], given: Mapping[str, Tracked], wanted: Sequence[str]
    ) -> list[Tracked]:
        by_name, values = {node.name: node for node in nodes}, {name: [x] for name, x in given.items()}

        def sources(name: str) -> list[str]:
            return [source for source in by_name[name].input if source[0] != "^"]

        def value(source: str) -> Tracked:
            name, *where = source.split(":")
            return values[name][min(int(where[-1]) if where else 0, len(values[name]) - 1)]

        needs: dict[str, list[str]] = {}
        todo = [source.partition(":")[0] for source in wanted]
        while todo:
            if (name := todo.pop()) not in needs:
                needs[name] = [] if name in given else [source.partition(":")[0] for source in sources(name)]
                todo += needs[name]
        for name in graphlib.TopologicalSorter(needs).static_order():
            if name not in given:
                values[name] = self._applied(Op(by_name[name], list(map(value, sources(name))), self.found))
        return list(map(value, wanted))

    def _applied(self, op: Op) -> list[Tracked]:
        kind = op.type.removeprefix("Stateless").removeprefix("Stateful")
        if kind == "IdentityN":
            return list(op.inputs)
        if kind == "PartitionedCall":
            return self._called(op, "f", op.inputs)
        if kind in ("If", "While"):
            return self._branches(op) if kind == "If" else self._loop(op)
        if (numbers := computed(op)) is not None:
            return numbers
        self.found.is_random |= "Random" in kind or kind in ("Multinomial", "TruncatedNormal", "TruncatedNormalV2")
        try:
            return self._by_rule(op)
        except Untraceable:
            return self._without_rule(op)

    def _by_rule(self, op: Op) -> list[Tracked]:
        if op.type not in RULES:
            raise Untraceable
        results = RULES[op.type](op, *op.inputs)
        for number, x in enumerate(op.inputs):
            self.found.note([] if number == SHAPE_INPUT.get(op.type) else x.sizes_held)
        tracked = []
        for axes in results if isinstance(results, list) else [results]:
            counts = Counter(factor for size in axes for factor in size.factors if not isinstance(factor, int))
            if counts[batch_dim] > 1:
                raise Untraceable
            shares_draws = op.type in RANDOM_OPS.split() and counts and not self._varying <= counts.keys()
            if shares_draws or None in counts or max(counts.values(), default=0) > 1:
                self.found.reads_time = True
            tracked.append(Tracked(axes, batch_dim in counts and any(x.is_data for x in op.inputs)))
        return tracked

    def _without_rule(self, op: Op) -> list[Tracked]:
        sizes = [size for x in op.inputs for size in (*(x.axes if x.axes is not None else [BATCH]), *x.sizes_held)]
        self.found.note(sizes)
        if not any(size.has_batch for size in sizes):
            outputs = range(max(len(op.attribute("_output_shapes").list.shape), 1))
            # Outputs with names of their own cannot be told apart in a function.
            shapes = {op.static_axes(output) for output in outputs}
            if len(shapes) == 1 and (axes := shapes.pop()) is not None:
                self.found.note(axes)
                return [Tracked(axes)]
        self.found.reads_time = self.found.reads_batch = True
        is_data = any(x.is_data for x in op.inputs) and op.type not in ("Shape", "Size", "Rank")
        if is_data:
            self.found.unclear_op = self.found.unclear_op or op.type
        return [Tracked(None, is_data)]

    def _called(self, op: Op, attribute: str, arguments: Sequence[Tracked]) -> list[Tracked]:
        function = self._functions[op.attribute(attribute).func.name]
        given = dict(zip((arg.name for arg in function.signature.input_arg), arguments, strict=True))
        return self.run(function.node_def, given, [function.ret[arg.name] for arg in function.signature.output_arg])

    def _merged(self, op: Op, firsts: Sequence[Tracked], seconds: Sequence[Tracked]) -> list[Tracked]:
        results = list(map(Tracked.merged, firsts, seconds))
        for result, *pair in zip(results, firsts, seconds, strict=True):
            if result.content is None:
                self.found.note(size for x in pair for size in x.sizes_held)
            if result.axes is None or pair[0].axes != pair[1].axes:
                self.found.reads_time = self.found.reads_batch = True
            if result.axes is None and result.is_data:
                self.found.unclear_op = self.found.unclear_op or op.type
        return results

    def _decided_by(self, op: Op, condition: Tracked) -> None:
        self.found.note([*(condition.axes or ()), *condition.sizes_held])
        if condition.is_data:
            self.found.unclear_op = self.found.unclear_op or op.type

    def _branches(self, op: Op) -> list[Tracked]:
        condition, *arguments = op.inputs
        self._decided_by(op, condition)
        return self._merged(op, self._called(op, "then_branch", arguments), self._called(op, "else_branch", arguments))

    def _loop(self, op: Op) -> list[Tracked]:
        """Sweeps over the body until what is known of its variables holds in every iteration."""
        state, before = list(op.inputs), copy.copy(self.found)
        while True:
            vars(self.found).update(vars(before))  # an earlier sweep took the counter for a constant
            after = self._merged(op, state, self._called(op, "body", state))
            if list(map(Tracked.state, after)) == list(map(Tracked.state, state)):
                self._decided_by(op, self._called(op, "cond", state)[0])
                return self._merged(op, op.inputs, state)
            state = after
