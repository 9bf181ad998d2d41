"""The segments that the option `recompute_scope` asks for, and what keeps layers from being computed again."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tflayers.compiler.blocks import members_of, outside_inputs, with_inner_nodes
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.compiler.segments import PlanSegment, gradient_layer, kept_ports, segment_of
from tflayers.compiler.transducer import transducer_nodes
from tflayers.errors import Error


def scope_segments(
    plan: Plan, members: Sequence[int], outputs: Sequence[Port], excluded: Collection[int]
) -> list[PlanSegment]:
    """One for each scope, with the arguments of `SegmentFinder`. Its nodes need not be consecutive."""
    if not any(node.recompute_scope for node in plan.nodes) or gradient_layer(plan, outputs):
        return []
    outputs = kept_ports(plan, outputs)
    readers: dict[Port, set[int]] = {port: {-1} for port in outputs}
    for index in plan.needed(outputs):
        for port in plan.nodes[index].ports:
            readers.setdefault(port, set()).add(index)
    results: dict[int, list[Port]] = {}
    for port in readers:
        results.setdefault(port.node, []).append(port)

    def segment(group: list[int]) -> PlanSegment:
        whole = {inner for index in group for inner in with_inner_nodes(plan, index)}
        read = [port for index in group for port in results.get(index, ()) if readers[port] - whole]
        if len(whole) == len(group):
            return segment_of(plan, group, read)
        inputs = dict.fromkeys(port for at in group for port in outside_inputs(plan, at) if port.node not in whole)
        return PlanSegment(tuple(group), tuple(inputs), tuple(plan.params_of(whole)), tuple(read), tuple(group))

    return [segment(sorted(group)) for group in _groups(plan, members, excluded)]


def _groups(plan: Plan, members: Sequence[int], excluded: Collection[int]) -> Iterator[list[int]]:
    """A segment is built with its last node, so a group ends as soon as another node reads it.

    A node without a scope joins the groups whose results it reads. Otherwise it would keep those for its gradient.
    """
    growing: dict[str, list[int]] = {}
    scopes: dict[int, str | None] = {}
    for index in members:
        scope = scopes[index] = _scope_of(plan, index)
        needs = {need for inner in with_inner_nodes(plan, index) for need in plan.nodes[inner].needs}
        read = [name for name, group in growing.items() if plan.nodes[index].result_of or needs.intersection(group)]
        joined = [name for name in read if any(scopes[need] == name for need in needs.intersection(growing[name]))]
        if index in excluded or _obstacle(plan, index):
            scope = None
        elif scope is None and joined:
            scope = joined[0]
            growing[scope] += [other for name in joined[1:] for other in growing.pop(name)]
        yield from [growing.pop(name) for name in read if name != scope and name in growing]
        if scope is not None:
            growing.setdefault(scope, []).append(index)
    yield from growing.values()


def _scope_of(plan: Plan, index: int) -> str | None:
    """A cond or a loop counts as part of a scope that is inside it."""
    nodes = (plan.nodes[inner] for inner in sorted(with_inner_nodes(plan, index), reverse=True))
    return next((node.recompute_scope for node in nodes if node.recompute_scope and _computes(node)), None)


def _computes(node: Node) -> bool:
    """Plain variables and constants have nothing to compute again."""
    is_random = node.layer is not None and node.layer.is_random(training=True) is not False
    return bool(node.ports or node.result_of or is_random or node.param_dropout or node.param_noise)


def _obstacle(plan: Plan, index: int) -> str | None:
    for node in (plan.nodes[inner] for inner in with_inner_nodes(plan, index)):
        if node.result_of or node.beam or any(plan.nodes[port.node].beam for port in node.ports):
            return "a loop"
        if node.new_dims:
            return "a layer that gives new sequence lengths"
        if node.layer is None or not node.layer.is_self_contained():
            return "a layer that runs your own code, prints, or carries state between batches"
    return None


def scope_warnings(plan: Plan) -> list[str]:
    """One for each reason why training keeps something that is in a scope."""
    if not any(node.recompute_scope for node in plan.nodes):
        return []
    ports = [port for objective in plan.objectives for port in objective.ports]
    everywhere = "a network with a gradient layer" if gradient_layer(plan, ports) else None
    in_transducer, first = transducer_nodes(plan), dict[str, int]()
    for index in members_of(plan, "", (port.node for port in ports)):
        why = everywhere or ("a transducer's predictor and joiner" if index in in_transducer else None)
        if _scope_of(plan, index) and (why := why or _obstacle(plan, index)):
            first.setdefault(why, index)
    return [scope_warning(plan.nodes[index], why) for why, index in first.items()]


def scope_warning(node: Node, obstacle: str) -> str:
    return (
        f"{node.place}: 'recompute_scope' (rf.gradient_checkpoint_scope) has no effect on {obstacle}, "
        "so its activations are kept. Move it out of the scope."
    )


def check_recomputable(plan: Plan) -> None:
    """For the setting `recompute_activations`."""
    if node := gradient_layer(plan, [port for objective in plan.objectives for port in objective.ports]):
        raise Error(
            f"{node.place}: the setting 'recompute_activations' is not supported if a loss depends on a gradient "
            "layer, which needs the activations. Remove the setting."
        )
