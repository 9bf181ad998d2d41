"""Builds segments as calls of functions: one for the forward pass, and one for the gradients."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tflayers.compiler.plan import Plan, Port
from tflayers.compiler.recompute_scopes import check_recomputable, scope_segments, scope_warning
from tflayers.compiler.segments import PlanSegment, SegmentFinder
from tflayers.errors import NetworkWarning, located
from tflayers.layers.containers import Branch
from tflayers.layers.core.build_context import Check, Replica, salt_of
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.layers.kernels.low_rank import terms_of, with_update
from tflayers.lazy import tf
from tflayers.runtime.batch_scope import BatchScope, building
from tflayers.runtime.graph_parts import GraphPart, OpStage, StagedGraph


class _Operand(NamedTuple):
    """A tensor that a segment reads."""

    tensor: tf.Tensor
    param: str | None  # the parameter that it is
    learns: bool  # whether it needs a gradient

    def terms(self) -> list[tuple[tf.Tensor, bool]]:
        """What the functions are given for it, and whether each needs a gradient."""
        if terms := terms_of(self.tensor):
            return list(zip(terms, (self.learns, True, True), strict=True))
        return [(self.tensor, self.learns)]


@dataclass(frozen=True)
class _ReplicaProbe(Replica):
    """Notes what layers want summed, instead of summing it."""

    sums: list[tf.Tensor] = field(default_factory=list)

    def summed(self, tensor: tf.Tensor) -> tf.Tensor:
        self.sums.append(tensor)
        return tensor


class SegmentCalls:
    """Of the nodes `members`, those that the graph's options put into segments."""

    def __init__(
        self, scope: BatchScope, members: Sequence[int], outputs: Sequence[Port], excluded: Collection[int]
    ) -> None:
        trace, target = scope.trace, scope.layout.target
        shares = target.uses("shared_blocks") and not target.stored and target.processor != "gpu"
        self._scope, segments = scope, list[PlanSegment]()
        if trace.recompute_activations:  # its segments come first: scopes would cut the blocks into small pieces
            check_recomputable(scope.plan)
            finder = SegmentFinder(scope.plan, members, outputs, excluded)
            segments += [*(finder.take_repeats() if shares else []), *finder.take_rest()]
        taken = {*excluded, *(index for segment in segments for index in segment.nodes)}
        scoped = scope_segments(scope.plan, members, outputs, taken) if trace.differentiating else []
        segments += scoped
        if shares and not trace.recompute_activations:
            finder = SegmentFinder(scope.plan, members, outputs, excluded)
            finder.leave_out(scoped)
            segments += finder.take_repeats()
        self._scoped = {segment.nodes[-1] for segment in scoped}
        self._segment_of = {index: segment for segment in segments for index in segment.nodes}
        self._learning = _learning_nodes(scope.plan) if segments and trace.differentiating else set()
        self._param_names = {tensor.ref(): name for name, tensor in trace.params.items()} if segments else {}
        self._traced: dict[Hashable, _TracedSegment] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._segment_of

    def build(self, index: int) -> None:
        """A segment is built in the turn of its last node, when all that it reads is there."""
        segment, scope = self._segment_of[index], self._scope
        if index != segment.nodes[-1]:
            return
        values = list(map(scope.value, segment.inputs))
        read = [(x.tensor, port.node in self._learning) for x, port in zip(values, segment.inputs, strict=True)]
        read += [(scope.trace.params[name], False) for name in segment.params]
        slots = {tensor.ref(): self._operand(tensor, learns) for tensor, learns in read}
        operands, wiring = list(slots.values()), tuple(list(slots).index(tensor.ref()) for tensor, _ in read)
        forms = [(tuple(map(x.data.dims.index, x.dims)), x.packed, x.fill) for x in values]
        are_inputs = [x.data.name in scope.trace.inputs for x in values]
        kinds = [
            (one.param is None, one.param in scope.trace.frozen, *((x.shape, learns) for x, learns in one.terms()))
            for one in operands
        ]
        scoped = index in self._scoped
        key = segment.structure, scoped, wiring, *forms, *are_inputs, *kinds
        if key not in self._traced or (scoped and self._traced[key].checks):
            self._traced[key] = _TracedSegment(scope, segment, operands, scoped=scoped)
        if not self._traced[key].is_usable:
            if scoped:
                obstacle = "layers with batch norm on several devices"
                warnings.warn(scope_warning(scope.plan.nodes[segment.nodes[0]], obstacle), NetworkWarning, stacklevel=1)
            for member in segment.nodes:
                scope.build(member)
        else:
            with building(index, scope.plan.nodes[index]):
                scope.values |= self._traced[key].call(segment, operands)

    def _operand(self, tensor: tf.Tensor, learns: bool) -> _Operand:
        if (name := self._param_names.get(tensor.ref())) is not None:
            learns = self._scope.trace.differentiating and self._scope.plan.parameters[name].trainable
        return _Operand(tensor, name, learns and _takes_gradient(tensor))


def _learning_nodes(plan: Plan) -> set[int]:
    """Those that may depend on a trainable parameter."""
    trainable = {*plan.low_rank, *(name for name, parameter in plan.parameters.items() if parameter.trainable)}
    found: set[int] = set()
    for index, node in enumerate(plan.nodes):
        if node.result_of or not (trainable.isdisjoint(node.params.values()) and found.isdisjoint(node.needs)):
            found.add(index)
    return found


class _TracedSegment:
    """Traces one copy with its gradients into a graph of its own, and makes the functions from that graph's parts.

    TensorFlow could differentiate a function's call itself. But it would keep each tensor whose shape a gradient
    reads, and would compute the masks and indices again in each call.
    """

    def __init__(self, scope: BatchScope, segment: PlanSegment, operands: Sequence[_Operand], *, scoped: bool) -> None:
        self._scope, self._scoped = scope, scoped
        # For each seed, its node's position or else the name that several layers draw under, and its role.
        self._draws: list[tuple[int | str, str]] = []
        with scope.layout.branch():
            function = tf.compat.v1.wrap_function(lambda: self._trace(segment, operands), [])
        if not self.is_usable:
            return
        stages = {x.op: OpStage.ONCE for x in function.inputs}
        stages |= {x.op: OpStage.FORWARD for x in (*self._fed, self._seeds)}
        graph = StagedGraph(function.graph, stages | {x.op: OpStage.BACKWARD for x in self._given})
        again = [OpStage.FORWARD] * (scoped or scope.trace.recompute_activations)
        backward = GraphPart(graph, self._gradients, [OpStage.BACKWARD, *again])
        saved = graph.of_stage(OpStage.FORWARD, backward.inputs)
        checked = [x for check in self.checks for x in (check.holds, *check.values)]
        self._results = [*(y.tensor for y in self._outputs), *self._updates.values(), *checked, *saved]
        forward = GraphPart(graph, self._results, [OpStage.FORWARD])
        shared = graph.of_stage(OpStage.ONCE, [*forward.inputs, *backward.inputs])
        self._shared = _by_name(function.inputs, function.captured_inputs)
        self._shared |= _by_name(shared, GraphPart(graph, shared, [OpStage.ONCE]).built(self._shared))
        self._forward = forward.as_function()
        self._backward = backward.as_function() if self._gradients else None

    def _trace(self, segment: PlanSegment, operands: Sequence[_Operand]) -> None:
        scope, placeholder = self._scope, tf.compat.v1.placeholder
        terms = [[placeholder(x.dtype, x.shape) for x, _ in one.terms()] for one in operands]
        inner = {
            one.tensor.ref(): own[0] if len(own) == 1 else with_update(*own)
            for one, own in zip(operands, terms, strict=True)
        }
        params = {one.param: inner[one.tensor.ref()] for one in operands if one.param}
        self._fed, self._seeds = [x for own in terms for x in own], placeholder(tf.int64, [None, 2])

        def salt(path: str, role: str) -> tf.Tensor:
            self._draws.append((segment.nodes.index(index) if path == node.path else path, role))
            return tf.gather(self._seeds, len(self._draws) - 1) - scope.trace.seed

        def fetch(port: Port) -> Value:
            return replace(x := scope.value(port), tensor=inner[x.tensor.ref()])

        replica = _ReplicaProbe(scope.trace.replica.has_data) if scope.trace.replica else None
        trace = replace(scope.trace, params=params, checks=[], updates={}, salt=salt, replica=replica)
        own = scope.within(trace, fetch)
        own.values |= {port: fetch(port) for port in segment.inputs}
        for index in segment.nodes:
            node = scope.plan.nodes[index]
            with located(node.place):  # without a name scope, by which an op's failure would name the wrong copy
                refs = {ref: own.value(port) for ref, port in node.refs.items() if not isinstance(ref, Branch)}
                values, _ = own.apply(node, list(map(own.value, node.sources)), refs)
            own.values |= {Port(index, part): value for part, value in values.items()}
        # A check's message names one copy's layer, so only a scope, which is then traced for each copy, may have one.
        # And each sum over the replicas needs an op of its own.
        self.is_usable = (self._scoped or not trace.checks) and not (replica and replica.sums)
        self.checks = [Check(tf.identity(x.holds), x.parts, tuple(map(tf.identity, x.values))) for x in trace.checks]
        outputs = list(map(own.value, segment.outputs))
        # Without the identity, an output could be an input, or the same tensor as another output.
        self._outputs = [replace(y, tensor=tf.identity(y.tensor)) for y in outputs]
        # An operand that is only passed on stays the tensor that it is, by which later layers recognise a parameter.
        places = {x.ref(): at for at, x in enumerate(inner.values())}
        self._passed = {
            y.tensor.name: places[x.tensor.ref()]
            for x, y in zip(outputs, self._outputs, strict=True)
            if x.tensor.ref() in places
        }
        self._updates = {[one.param for one in operands].index(name): x for name, x in trace.updates.items()}
        computed = (y.tensor for y in self._outputs if y.tensor.name not in self._passed)
        self._differentiable = list(filter(_takes_gradient, computed)) if scope.trace.differentiating else []
        self._given = [placeholder(y.dtype, y.shape) for y in self._differentiable]
        learning = [at for at, (_, learns) in enumerate(_terms(operands)) if learns and self._given]
        found = tf.gradients(self._differentiable, [self._fed[at] for at in learning], self._given) if learning else []
        self._learning = [at for at, x in zip(learning, found, strict=True) if x is not None]
        self._gradients = [tf.convert_to_tensor(x) for x in found if x is not None]

    def call(self, segment: PlanSegment, operands: Sequence[_Operand]) -> dict[Port, Value]:
        nodes, tensors = [self._scope.plan.nodes[index] for index in segment.nodes], [x for x, _ in _terms(operands)]
        draws = [(nodes[owner].path if isinstance(owner, int) else owner, role) for owner, role in self._draws]
        salts = tf.constant([[salt_of(*draw), 0] for draw in draws] or [[0, 0]], tf.int64)
        # Not the salts alone: TensorFlow would make a copy of the function for each constant argument.
        known = self._shared | _by_name([*self._fed, self._seeds], [*tensors, self._scope.trace.seed + salts])
        known |= _by_name(self._results, self._forward(known))
        self._scope.trace.updates |= {operands[at].param or "": known[x.name] for at, x in self._updates.items()}
        self._scope.trace.checks += [
            Check(known[check.holds.name], check.parts, tuple(known[x.name] for x in check.values))
            for check in self.checks
        ]
        results, backward = [known[y.name] for y in self._differentiable], self._backward

        def gradients(*given: tf.Tensor) -> list[tf.Tensor]:
            assert backward
            return backward(known | _by_name(self._given, list(map(tf.convert_to_tensor, given))))

        if backward:
            marked = with_custom_gradient(lambda *_: (results, gradients), *(tensors[at] for at in self._learning))
        else:
            marked = list(map(tf.stop_gradient, results))
        final, values = known | _by_name(self._differentiable, marked), {}
        final |= {name: operands[at].tensor for name, at in self._passed.items()}
        for port, y in zip(segment.outputs, self._outputs, strict=True):
            out = self._scope.plan.template(port)
            dims = tuple(out.dims[y.data.dims.index(dim)] for dim in y.dims)
            values[port] = replace(y, tensor=final[y.tensor.name], data=out, dims=dims)
        return values


def _takes_gradient(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _terms(operands: Sequence[_Operand]) -> list[tuple[tf.Tensor, bool]]:
    return [term for one in operands for term in one.terms()]


def _by_name(traced: Sequence[tf.Tensor], built: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
    return {x.name: tensor for x, tensor in zip(traced, built, strict=True)}
