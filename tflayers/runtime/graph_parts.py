"""Cuts a traced graph into the part that is computed once, the forward pass and the backward pass."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence

from tflayers.compiler.traversal import reachable
from tflayers.lazy import tf

# Those of TensorFlow's graph passes that make a segment faster. The others would only take time.
_PASSES = ("pruning", "common_subgraph_elimination", "constfold", "arithmetic", "loop", "dependency", "remap")


class OpStage(enum.IntEnum):
    """When an op can run, which is the latest stage of what it reads."""

    CONSTANT = 0
    ONCE = 1  # it reads only the graph around, such as the lengths
    FORWARD = 2
    BACKWARD = 3


def ops_read_by(op: tf.Operation) -> list[tf.Operation]:
    return [*(x.op for x in op.inputs), *op.control_inputs]


class GraphPart:
    """The ops of some stages that `outputs` need. `inputs` are the tensors that they read from elsewhere."""

    def __init__(self, graph: StagedGraph, outputs: Sequence[tf.Tensor], stages: Collection[OpStage]) -> None:
        def is_own(op: tf.Operation) -> bool:
            return op.type != "Placeholder" and graph.stage_of[op] in (OpStage.CONSTANT, *stages)

        def needs(op: tf.Operation) -> list[tf.Operation]:
            return list(filter(is_own, ops_read_by(op)))

        ops = reachable((x.op for x in outputs if is_own(x.op)), needs)
        read = [*outputs, *(x for op in ops for x in op.inputs)]
        self.inputs = list({x.name: x for x in read if x.op not in ops}.values())
        self._outputs = [x.name for x in outputs]
        self._read = {x.name for op in ops for x in op.inputs}  # the other inputs are only passed on
        self._graph_def = tf.compat.v1.GraphDef(versions=graph.graph_def.versions, library=graph.graph_def.library)
        names = {op.name for op in ops}
        for node in graph.graph_def.node:
            if node.name in names:
                self._graph_def.node.append(node)
                copy = self._graph_def.node[-1]
                copy.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in names]
                copy.attr.pop("_class", None)  # the op that it should be placed with may be in another part

    def built(self, given: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
        """The outputs, in the current graph. `given` has the inputs by name."""
        tensors = {x.name: given[x.name] for x in self.inputs}
        if own := [name for name in self._outputs if name not in tensors]:
            read = {name: x for name, x in tensors.items() if name in self._read}
            results = tf.graph_util.import_graph_def(self._graph_def, read, own, name="part")
            tensors |= dict(zip(own, results, strict=True))
        return [tensors[name] for name in self._outputs]

    def as_function(self) -> Callable[[Mapping[str, tf.Tensor]], list[tf.Tensor]]:
        """As `built`, but each call adds a single op. TensorFlow optimises the function once for all of them."""
        names = [x.name for x in self.inputs]

        def segment(*tensors: tf.Tensor) -> list[tf.Tensor]:
            return self.built(dict(zip(names, tensors, strict=True)))

        function = tf.function(segment, autograph=False, experimental_attributes={"_noinline": True})
        concrete = function.get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in self.inputs))
        concrete.add_to_graph()
        options = {"rewrite_options": {"optimizers": _PASSES, "meta_optimizer_iterations": "ONE"}}
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, graph_options=options).SerializeToString()

        def call(given: Mapping[str, tf.Tensor]) -> list[tf.Tensor]:
            arguments, types = [given[name] for name in names], [x.dtype for x in concrete.outputs]
            results = tf.raw_ops.PartitionedCall(args=arguments, Tout=types, f=concrete, config_proto=config)
            for result, traced in zip(results, concrete.outputs, strict=True):
                result.set_shape(traced.shape)
            return list(results)

        return call


class StagedGraph:
    """`stages` has the stage of each placeholder."""

    def __init__(self, graph: tf.Graph, stages: Mapping[tf.Operation, OpStage]) -> None:
        self.graph_def = graph.as_graph_def(add_shapes=True)
        # The graph's own order will not do: a loop's gradient makes the forward loop read ops that are newer than it.
        readers: dict[tf.Operation, list[tf.Operation]] = {op: [] for op in graph.get_operations()}
        for op in readers:
            for source in ops_read_by(op):
                readers[source].append(op)
        self.stage_of = dict.fromkeys(readers, OpStage.CONSTANT)
        for stage in OpStage:
            roots = (op for op, own in stages.items() if own == stage)
            self.stage_of |= dict.fromkeys(reachable(roots, readers.__getitem__), stage)

    def of_stage(self, stage: OpStage, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Those that an op of that stage computes, each once."""
        return list(
            {x.name: x for x in tensors if self.stage_of[x.op] == stage and x.op.type != "Placeholder"}.values()
        )
