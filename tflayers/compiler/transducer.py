"""Finds a transducer's encoder, predictor and joiner among the layers that lead to its logits."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from tflayers.compiler.plan import Node, Objective, Plan, Port
from tflayers.compiler.streaming.receptive_field import Flow, Flows
from tflayers.compiler.traversal import reachable
from tflayers.errors import Error, located
from tflayers.layers.concat import CopyLayer, IdentityLayer
from tflayers.layers.core.reach import Reach, ReachContext
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss, TransducerLossLayer
from tflayers.tensor import batch_dim
from tflayers.tensor.data import dynamic_dims
from tflayers.users_code import run_users_code


class TransducerParts(NamedTuple):
    """The joiner is the nodes that have both axes and work cell by cell. The ports are what it reads."""

    loss: TransducerLoss
    logits: Port
    target: Port
    axes: LatticeAxes
    joiner: tuple[int, ...]  # in order
    encoder: tuple[Port, ...]  # with time only
    predictor: tuple[Port, ...]  # with the positions only
    shared: tuple[Port, ...]  # with neither: weights, and one value for each sequence
    whole: tuple[Port, ...]  # with both, which must be computed for the whole padded lattice
    obstacle: str | None  # why there are such ports


def transducer_of(plan: Plan, objective: Objective) -> TransducerParts:
    """For an objective whose loss is `transducer`."""
    assert isinstance(objective.loss, TransducerLoss) and objective.target is not None
    return _split(plan, objective.loss, objective.logits or objective.output, objective.target)


def transducers_of(plan: Plan) -> dict[str, TransducerParts]:
    """By the layer that has the loss."""
    return {one.path: transducer_of(plan, one) for one in plan.objectives if isinstance(one.loss, TransducerLoss)}


def transducer_before(plan: Plan, node: Node) -> TransducerParts:
    """For a node whose layer is `transducer_loss`."""
    assert isinstance(node.layer, TransducerLossLayer)
    return _split(plan, node.layer.loss, node.sources[0], node.refs[node.layer.targets])


def transducer_nodes(plan: Plan) -> set[int]:
    """The joiners, predictors and `transducer_loss` layers. The loss and the search read their inputs again."""
    layers = (index for index, node in enumerate(plan.nodes) if isinstance(node.layer, TransducerLossLayer))
    found = (parts for _, parts in _all_transducers(plan))
    return {*layers, *(index for parts in found for index in (*parts.joiner, *plan.needed(parts.predictor)))}


def _all_transducers(plan: Plan) -> Iterator[tuple[str, TransducerParts]]:
    """Those of the losses and of the network's `transducer_loss` layers, each with how messages name it."""
    for one in plan.objectives:
        if isinstance(one.loss, TransducerLoss):
            yield one.place, transducer_of(plan, one)
    for node in plan.nodes:
        if isinstance(node.layer, TransducerLossLayer) and node.path in plan.layers:
            yield node.place, transducer_before(plan, node)


def _split(plan: Plan, loss: TransducerLoss, logits: Port, target: Port) -> TransducerParts:
    axes = loss.axes_of(plan.template(logits), plan.template(target))
    obstacles: dict[Port, str | None] = {}

    def own_axes(port: Port) -> tuple[bool, ...]:
        return tuple(dim in plan.template(port).dims for dim in axes)

    def inputs(port: Port) -> list[Port]:
        if not all(own_axes(port)):
            return []
        obstacles[port] = _obstacle(plan, plan.nodes[port.node], axes)
        return [] if obstacles[port] else joiner_reads(plan.nodes[port.node])

    ports = reachable([logits], inputs)
    encoder, predictor, shared = (
        tuple(port for port in ports if own_axes(port) == kind)
        for kind in ((True, False), (False, True), (False, False))
    )
    joiner = tuple(sorted({port.node for port, obstacle in obstacles.items() if not obstacle}))
    whole = tuple(port for port, obstacle in obstacles.items() if obstacle)
    obstacle = f"{plan.nodes[whole[0].node].place} {obstacles[whole[0]]}" if whole else None
    return TransducerParts(loss, logits, target, axes, joiner, encoder, predictor, shared, whole, obstacle)


def joiner_reads(node: Node) -> list[Port]:
    """Not what a copy only keeps in the network, as a module's loss does with the updates of its batch norms."""
    return list(node.sources) if isinstance(node.layer, CopyLayer | IdentityLayer) else node.ports


def _obstacle(plan: Plan, node: Node, axes: LatticeAxes) -> str | None:
    """Why a node that has both axes cannot run on single cells."""
    if (layer := node.layer) is None:
        return "has both axes as data"
    if node.result_of or any(plan.nodes[port.node].block != node.block for port in joiner_reads(node)):
        return "has both axes as the result of a loop or a cond"
    if fixed := [dim for dim in axes if dim.is_static()]:
        return f"has the axis {fixed[0]}, which is of a fixed size"
    templates = [node.out, *node.parts.values(), *map(plan.template, joiner_reads(node))]
    if others := [dim for x in templates for dim in dynamic_dims(x) if dim not in axes]:
        return f"has the further dynamic axis {others[0]}"
    if layer.mixes_batch(node.out):
        return "mixes the sequences of a batch"
    sources = list(map(plan.template, node.sources))
    with located(node.place):
        along = run_users_code("reads_along()", lambda: layer.reads_along(*sources))
        if along is None:
            contexts = [ReachContext(node.path, plan.behavior_version, dim, node.out) for dim in axes]
            reaches = run_users_code("reach()", lambda: [layer.reach(ctx, *sources) for ctx in contexts])
            along = [dim for dim, reach in zip(axes, reaches, strict=True) if reach != Reach()]
    return next((f"may read along {dim}" for dim in along if dim in (*axes, batch_dim)), None)


def check_transducers(plan: Plan) -> Iterator[str]:
    """Refuses a predictor that sees the label which it is to predict. Gives warnings."""
    for place, parts in _all_transducers(plan):
        with located(place):
            warnings = _check_predictor(plan, parts)
        yield from (f"{place}: {text}" for text in warnings)
        if parts.obstacle and parts.loss.prune_range:
            yield (
                f"{place}: {parts.obstacle}, so it is computed for the whole lattice in spite of 'prune_range'. Join "
                "the encoder and the predictor with layers that work cell by cell, such as combine and linear."
            )


def _check_predictor(plan: Plan, parts: TransducerParts) -> list[str]:
    flows, target, warnings = Flows(plan, [parts.target, *parts.predictor]).of, plan.origin(parts.target).node, []
    labels = flows.get(parts.target, Flow())
    for port in parts.predictor:
        flow, nodes = flows.get(port, Flow()), plan.needed([port])
        if target not in nodes or labels.field is None or flow.field is None or flow.clock != labels.clock:
            continue
        name = plan.template(port).name
        rule = "Position u may read only the first u labels: pad the labels on the left alone, and use causal layers."
        if flow.field.after == math.inf:  # also where a layer does not say what it reads
            warnings.append(
                f"the predictor {name!r} may read the label that it is to predict. {rule} ({flow.obstacle})"
            )
        elif flow.field.after >= labels.field.after:
            raise Error(f"the predictor {name!r} reads the label that it is to predict. {rule}")
    return warnings[:1]
