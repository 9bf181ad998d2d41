"""What an export says of its inputs and outputs."""

from __future__ import annotations

import bisect
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from tflayers.compiler.labels import classes_of, labels_key
from tflayers.compiler.plan import Plan, Port
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.search import hypotheses_of
from tflayers.errors import Error, show
from tflayers.runtime.batch import Signature
from tflayers.tensor import Data, Dim
from tflayers.tensor.data import dynamic_dims, outer_order
from tflayers.tensor.dim import evaluate, leaves

Names: TypeAlias = Literal["tflayers", "returnn"]


@dataclass(frozen=True)
class Endpoint:
    """An input or an output, and its nodes: the values, then the lengths of each dynamic axis."""

    signature: Signature
    nodes: tuple[str, ...]
    dims: tuple[str, ...] = ()  # after the batch
    vocabulary: str | None = None  # which of the description's vocabularies names its classes
    end_label: int | None = None  # the label that ends a hypothesis, which is no part of its text
    blank: int | None = None  # among scores for CTC

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Endpoint:
        axes = entry["axes"] and tuple(entry["axes"])
        name, shape, dtype, classes = (entry[key] for key in ("name", "shape", "dtype", "classes"))
        signature = Signature(name, tuple(shape), dtype, classes, axes, entry.get("default"))
        labels = (entry.get(name) for name in ("vocabulary", "end_label", "blank"))
        return cls(signature, tuple(entry["nodes"]), tuple(entry.get("dims", ())), *labels)

    def to_json(self) -> dict[str, Any]:
        return vars(self.signature) | {name: value for name, value in vars(self).items() if name != "signature"}


class NodeNamer:
    """Gives each endpoint its nodes. Their names allow few characters, and must differ even without their case."""

    def __init__(
        self, plan: Plan, names: Names, vocabularies: Mapping[str, Sequence[str]], reserved: Collection[str] = ()
    ) -> None:
        self._plan, self._names, self._vocabularies, self._reserved = plan, names, vocabularies, reserved
        self._taken = {"tflayers"}

    def input(self, key: str) -> Endpoint:
        data = self._plan.nodes[self._plan.inputs[key]].out
        if self._names == "returnn":
            endpoint = self._endpoint(key, data, key, f"extern_data/placeholders/{key}/{key}", by_axis=True)
        else:
            endpoint = self._endpoint(key, data, key, f"{key}_" if key in self._reserved else key)
        return replace(endpoint, signature=replace(endpoint.signature, default=self._plan.defaults.get(key)))

    def output(self, layer: str) -> Endpoint:
        plan, port = self._plan, self._plan.port(layer)
        base = f"{_scope_in_returnn(plan, layer)}/output_batch_major" if self._names == "returnn" else layer
        endpoint = self._endpoint(layer, data := plan.template(port), labels_key(plan, port), base)
        end_label = plan.end_label(hypotheses_of(plan, port)) if data.sparse else None
        return replace(endpoint, end_label=end_label, blank=blank_of(plan, data))

    def named(self, signature: Signature) -> Endpoint:
        """One that is no key and no layer."""
        return Endpoint(signature, self._free(signature.name, [""]))

    def _endpoint(self, name: str, data: Data, key: str | None, base: str, *, by_axis: bool = False) -> Endpoint:
        signature = Signature.of(name, data)
        base = re.sub(r"[^A-Za-z0-9_.\-/]", "_", base)
        base = base if base[0].isalnum() and not base.lower().startswith("tflayers/") else f"x{base}"
        suffixes = [""] + [
            f"_dim{signature.axes[axis] if signature.axes else axis}_size"
            if by_axis
            else f"_lengths{f'_{n}' * bool(n)}"
            for n, axis in enumerate(signature.dynamic_axes)
        ]
        dims = tuple(str(dim) for dim in outer_order(data) if not dim.is_batch_dim())
        known = key if key in self._vocabularies and data.dim else None
        return Endpoint(signature, self._free(base, suffixes), dims, known)

    def _free(self, base: str, suffixes: Sequence[str]) -> tuple[str, ...]:
        while any(f"{base}{suffix}".lower() in self._taken for suffix in suffixes):
            base += "_"
        self._taken.update(f"{base}{suffix}".lower() for suffix in suffixes)
        return tuple(base + suffix for suffix in suffixes)


def blank_of(plan: Plan, x: Data) -> int | None:
    """Among the classes that a loss such as CTC reads."""
    for objective in () if x.sparse else plan.objectives:
        if (topology := objective.loss.topology) and classes_of(plan.template(objective.output)) == classes_of(x):
            return topology.blank % (x.dim or 1)
    return None


def spelled(description: Mapping[str, Any], labels: Iterable[int], output: str | None) -> str:
    """The text of an output's labels; by default of the first output that has a vocabulary."""
    entries = {entry["name"]: entry for entry in description["outputs"] if entry.get("vocabulary")}
    if (entry := entries.get(output or next(iter(entries), ""))) is None:
        raise Error(f"the export has no vocabulary{f' for {show(output)}' if output else ''}, so it gives no text")
    key, labels = entry["vocabulary"], list(labels)
    stored = (description.get("record") or {}).get("labels", {}).get(key)
    spelling = Spelling.from_json(stored) if stored else Spelling.of_names(description["vocabularies"][key])
    return spelling.text(labels[:-1] if labels[-1:] == [entry.get("end_label")] else labels)


def least_lengths(plan: Plan, ports: Sequence[Port], inputs: Sequence[Endpoint]) -> dict[str, int]:
    """For each input of lengths, the least that leaves every layer a frame, as far as that follows from it alone."""
    dims = {dim for index in plan.needed(ports) for dim in dynamic_dims(plan.nodes[index].out)}

    def least(own: Dim) -> int:
        return least_length([dim for dim in dims if leaves(dim) == [own]], own)

    found: dict[str, int] = {}
    for endpoint in inputs:
        order = outer_order(plan.nodes[plan.inputs[endpoint.signature.name]].out)
        found |= dict(zip(endpoint.nodes[1:], (least(dim) for dim in order if dim.is_dynamic()), strict=True))
    return found


def least_length(derived: Sequence[Dim], own: Dim) -> int:
    """The least length of `own` at which all those dims have a frame."""
    return bisect.bisect_left(range(2**30), True, 1, key=lambda n: all(evaluate(dim, {own: n}) for dim in derived))


def _scope_in_returnn(plan: Plan, layer: str) -> str:
    node = plan.nodes[plan.port(layer).node]
    node = plan.nodes[node.sources[0].node] if node.result_of and node.sources else node
    return layer + (node.layer.scope_in_returnn if node.layer and node.path == layer else "")
