"""How a search runs a transducer's predictor label by label, and the node that gives greedy search's labels."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, replace
from types import MappingProxyType

from tflayers.compiler.labels import same_labels
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.compiler.streaming.receptive_field import Flows, lengths_key, time_of
from tflayers.compiler.transducer import TransducerParts, transducers_of
from tflayers.compiler.traversal import reachable
from tflayers.errors import Error, listing, located
from tflayers.layers.loop import StepIndex
from tflayers.layers.losses.transducer import TransducerLabels
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import leaves, owned_dim


@dataclass(frozen=True)
class TransducerSearchPlan:
    """A hypothesis keeps its last `context` labels, or all if that is None. The `windowed` nodes run on those as on a
    whole sequence. The `stepped` nodes, an LSTM and what follows it, then take one step on the newest position.
    """

    parts: TransducerParts
    flows: Flows
    key: str  # of the target
    labels: Port  # that key's input
    context: int | None
    windowed: tuple[int, ...]
    stepped: tuple[int, ...]
    shared: tuple[Port, ...]  # what the predictor and the joiner read besides frames and labels

    @property
    def blank(self) -> int:
        return self.parts.loss.blank_of(self.flows.plan.template(self.parts.logits))

    @property
    def inputs(self) -> tuple[Port, ...]:
        return *self.parts.encoder, *self.shared

    @property
    def nodes(self) -> list[int]:
        """All that the search builds itself."""
        own = (*self.windowed, *self.stepped)
        return [*own, *(inner for index in own for inner in self.flows.reads[index].inner), *self.parts.joiner]


def plan_transducer_search(plan: Plan, layer: str) -> TransducerSearchPlan:
    parts = transducers_of(plan)[layer]
    with located(f"the transducer {layer!r} cannot be searched"):
        labels = _labels_input(plan, parts)
        flows, key = Flows(plan, parts.predictor), plan.nodes[labels.node].path
        if early := [port for port in parts.encoder + parts.shared if key in plan.needed_inputs([port])]:
            raise Error(f"{plan.template(early[0]).name!r} reads the target {key!r}, which only the predictor may")
        for port in parts.predictor:
            if obstacle := flows.of[port].obstacle:
                raise Error(f"its predictor must read one label after another, as in a stream: {obstacle}")
        own = _predictor_nodes(plan, flows, parts, labels)
        read = [*parts.predictor, *(port for index in own for port in flows.reads[index].ports)]
        others = [port for port in read if port.node not in own and port != labels]
        if framed := [x for x in map(plan.template, others) if dynamic_dims(x)]:
            raise Error(f"its predictor reads {framed[0].name!r} {framed[0]}, whose frames are not the target's labels")
    stepped = _stepped(flows, parts, own)
    windowed = tuple(index for index in own if index not in stepped)
    shared = tuple(dict.fromkeys([*parts.shared, *others]))
    return TransducerSearchPlan(parts, flows, key, labels, _context(flows, windowed), windowed, stepped, shared)


def _labels_input(plan: Plan, parts: TransducerParts) -> Port:
    if parts.obstacle:
        raise Error(f"{parts.obstacle}. Join the encoder and the predictor cell by cell, as combine and linear do.")
    labels = same_labels(plan, parts.target)
    if plan.nodes[labels.node].layer is not None:
        keys = listing(plan.needed_inputs([labels]))
        raise Error(f"its target is computed from {keys}. Make it a key of extern_data.")
    return labels


def _predictor_nodes(plan: Plan, flows: Flows, parts: TransducerParts, labels: Port) -> list[int]:
    """Those that read the labels or their number, and those of a branch that the train flag has decided."""
    (length,) = dynamic_dims(plan.template(labels))
    needed = reachable((port.node for port in parts.predictor), lambda at: (p.node for p in flows.reads[at].ports))
    own = {labels.node}
    for index in sorted(needed):
        node, ports = plan.nodes[index], flows.reads[index].ports
        has_positions = any(leaves(dim) == leaves(length) for dim in dynamic_dims(node.out))
        if node.layer and (has_positions or node.block or any(port.node in own for port in ports)):
            own.add(index)
    return sorted(own - {labels.node})


def _stepped(flows: Flows, parts: TransducerParts, own: list[int]) -> tuple[int, ...]:
    """The recurrent nodes and those after them. None, unless each works on one position at a time."""
    stepped: list[int] = []
    for index in own:
        stage, ports = flows.stages.get(index), flows.reads[index].ports
        is_recurrent = stage is not None and stage.reach.resumes and _has_fixed_state(flows, index)
        if is_recurrent or any(port.node in stepped for port in ports):
            times = (time_of(flows.plan.template(port)) for port in (Port(index), *ports))
            if stage is None or stage.reach.slides or (stage.reach.resumes and not is_recurrent):
                return ()
            if any(lengths_key(time) != lengths_key(parts.axes.position) for time in times if time is not None):
                return ()
            stepped.append(index)
    return tuple(stepped)


def _has_fixed_state(flows: Flows, index: int) -> bool:
    """Whether hypotheses of different lengths can take a step together: its state neither grows nor counts steps."""
    node, inner = flows.plan.nodes[index], [flows.plan.nodes[at] for at in flows.reads[index].inner]
    if any(isinstance(one.layer, StepIndex) or dynamic_dims(one.out) for one in inner):
        return False
    cells = [one for one in inner if one.keeps_state] if node.result_of else [node]
    return all(one.layer is not None and one.layer.recurrent_direction() == 1 for one in cells)


def _context(flows: Flows, windowed: tuple[int, ...]) -> int | None:
    stages = [flows.stages[index] for index in windowed if index in flows.stages]
    if any(one.reach.resumes or one.reach.stride > 1 or one.reach.factor > 1 for one in stages):
        return None  # then a label's place in the whole text matters
    fields = (flows.of[Port(index)].field for index in windowed)
    return math.ceil(max([1, *(field.before for field in fields if field)]))


def with_transducer_labels(plan: Plan) -> Plan:
    """Each transducer that can be searched gets `<layer>/labels`, and the frame and probability of each label."""
    for layer in transducers_of(plan):
        with contextlib.suppress(Error):  # it can still be trained, and a search gives the error
            plan = _with_labels_node(plan, layer, plan_transducer_search(plan, layer))
    return plan


def _with_labels_node(plan: Plan, layer: str, search: TransducerSearchPlan) -> Plan:
    length, index = owned_dim(None, layer, "labels"), len(plan.nodes)
    dims, target, classes = [batch_dim, length], plan.template(search.labels), plan.template(search.parts.logits)
    node = Node(
        layer,
        plan.nodes[plan.ports[layer].node].place,
        TransducerLabels(),
        Data(f"{layer}/labels", dims, dtype="int32", sparse_dim=target.sparse_dim or classes.feature_dim),
        search.inputs,
        parts={name: Data(f"{layer}/{name}", dims, dtype=dtype) for name, dtype in TransducerLabels.details.items()},
        new_dims=(length,),
        params={name: name for name in plan.params_of(search.nodes)},
    )
    ports = {f"{layer}/{part or 'labels'}": Port(index, part) for part in (None, *node.parts)}
    return replace(plan, nodes=(*plan.nodes, node), ports=MappingProxyType({**ports, **plan.ports}))
