"""`StreamPlan`: the part of a plan that some outputs need in a stream, or the reason why they cannot have one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tflayers.compiler.plan import Plan, Port
from tflayers.compiler.streaming.receptive_field import Flows, separate_clocks
from tflayers.compiler.traversal import reachable
from tflayers.errors import Error
from tflayers.tensor import Data


@dataclass(frozen=True)
class StreamPlan:
    flows: Flows
    outputs: Mapping[str, Port]
    nodes: tuple[int, ...]  # in order, and without those that another node runs
    inputs: Mapping[str, Data]
    clock: str  # the key whose frames count the time. Every input that has frames has its dim.

    @property
    def plan(self) -> Plan:
        return self.flows.plan

    @property
    def inner(self) -> list[int]:
        return sorted({member for index in self.nodes for member in self.flows.reads[index].inner})

    @property
    def params(self) -> list[str]:
        nodes = (self.plan.nodes[index] for index in (*self.nodes, *self.inner))
        return sorted({name for node in nodes for name in node.params.values()})


def obstacle_of(flows: Flows, name: str) -> str | None:
    """Why that layer cannot stream, if so."""
    flow = flows.of[flows.plan.ports[name]]
    return "it has no time axis. Name a layer that has one." if flow.is_constant else flow.obstacle


def plan_stream(plan: Plan, names: Sequence[str]) -> StreamPlan:
    if not names:
        raise Error("name at least one layer to stream")
    outputs = {name: plan.port(name) for name in names}
    flows = Flows(plan, outputs.values())
    for name in names:
        if obstacle := obstacle_of(flows, name):
            raise Error(f"{name!r} cannot stream: {obstacle}")
    first, *others = dict.fromkeys(flows.of[port].clock or "" for port in outputs.values())
    if others:
        raise Error(f"these layers cannot share a stream: {separate_clocks(first, others[0])}")
    needed = {*reachable((port.node for port in outputs.values()), lambda at: (p.node for p in flows.reads[at].ports))}
    if not any(flows.of[Port(index)].timing for index in plan.inputs.values() if index in needed):
        needed.add(plan.inputs[first])  # only its length is read
    inputs = {key: plan.nodes[index].out for key, index in plan.inputs.items() if index in needed}
    clock = next(key for key in inputs if flows.of[Port(plan.inputs[key])].timing)
    return StreamPlan(flows, outputs, tuple(sorted(needed)), inputs, clock)
