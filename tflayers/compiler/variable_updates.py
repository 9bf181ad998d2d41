"""Decides what each `variable_read` sees, and refuses the updates that could not be carried out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tflayers.compiler.blocks import with_inner_nodes
from tflayers.compiler.plan import Node, Plan, Port
from tflayers.errors import Error, located
from tflayers.layers.batch_ops import AccumulateMeanLayer, VariableAssignLayer, VariableReadLayer
from tflayers.layers.concat import IdentityLayer
from tflayers.layers.containers import CondLayer
from tflayers.tensor import batch_dim


def check_updates(plan: Plan) -> None:
    """An update that only training makes counts only if a loss needs it, so a network without losses can still run."""
    trained = set(plan.needed(port for one in plan.objectives if not one.only_on_eval for port in one.ports))
    for index in sorted({*trained, *_needed(plan)}):
        node = plan.nodes[index]
        if isinstance(node.layer, VariableAssignLayer) and index in trained:
            if (name := _variable_of(plan, node)) in plan.parameters and plan.parameters[name].frozen:
                fix = "Remove it from 'freeze', or with 'lora' name it in 'also_train'."
                with located(node.place):
                    raise Error(f"option 'var': the parameter {name!r} is frozen. {fix}", option="var")
        elif isinstance(node.layer, CondLayer) and batch_dim in plan.template(node.refs[node.layer.condition]).dims:
            for inner in (plan.nodes[at] for at in with_inner_nodes(plan, index)):
                if _updates(plan, inner, training=index in trained):
                    with located(inner.place):
                        raise Error(
                            f"it changes a parameter, which no branch of {node.path!r} can, because each sequence has "
                            "its own 'condition'. Move it out of the branch, or give one condition for the whole batch."
                        )


def with_stored_reads(plan: Plan) -> Plan:
    """A read that depends on no assignment becomes the variable itself, and so does not see what is built before it.

    Any other read gives the latest value that has been built. So each assignment must come before it or after it.
    """
    nodes, needed = list(plan.nodes), _needed(plan)
    for index, read in enumerate(plan.nodes):
        if not isinstance(read.layer, VariableReadLayer) or not (name := _variable_of(plan, read)):
            continue
        earlier = _assignments(plan, name, plan.needed([Port(index)]))
        if not earlier:
            nodes[index] = replace(read, layer=IdentityLayer(), sources=(read.refs[read.layer.var],))
            continue
        for at in _assignments(plan, name, needed) if index in needed else ():
            if not (at in earlier or index in plan.needed([Port(at)]) or _exclude_each_other(read, nodes[at])):
                with located(read.place):
                    raise Error(
                        f"it reads {name!r} after {nodes[earlier[-1]].path!r}, but neither before nor after "
                        f"{nodes[at].path!r}. Name one of the two in the other's 'control_dependencies'.",
                        option="control_dependencies",
                    )
    return replace(plan, nodes=tuple(nodes))


def _needed(plan: Plan) -> list[int]:
    return plan.needed(port for name, port in plan.ports.items() if name in plan.layers)


def _variable_of(plan: Plan, node: Node) -> str:
    """The name of the parameter that its option `var` stands for, or "" if that is no variable."""
    assert isinstance(node.layer, VariableReadLayer | VariableAssignLayer)
    variable = plan.nodes[plan.origin(node.refs[node.layer.var]).node]
    return next(iter(variable.params.values()), "") if variable.layer and variable.layer.may_be_assigned else ""


def _assignments(plan: Plan, name: str, among: Iterable[int]) -> list[int]:
    found = (at for at in among if isinstance(plan.nodes[at].layer, VariableAssignLayer))
    return [at for at in found if _variable_of(plan, plan.nodes[at]) == name]


def _updates(plan: Plan, node: Node, *, training: bool) -> bool:
    if isinstance(node.layer, AccumulateMeanLayer) and training:
        return not any(plan.parameters[name].frozen for name in node.params.values())
    return isinstance(node.layer, VariableAssignLayer)


def _exclude_each_other(a: Node, b: Node) -> bool:
    """Whether they lie in the two branches of one `cond`."""
    steps = zip((a.branch or "").split("/"), (b.branch or "").split("/"), strict=False)
    return next(({*pair} for pair in steps if pair[0] != pair[1]), None) == {"true_layer", "false_layer"}
