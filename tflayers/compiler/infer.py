"""Runs the passes in turn, and decides which mistakes matter."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from tflayers.compiler.entries import Entry, Ref, Table, input_path
from tflayers.compiler.extern_data import read_extern_data
from tflayers.compiler.graphs import in_dependency_order, reachable
from tflayers.compiler.loops import add_loop
from tflayers.compiler.parameters import ParameterPass
from tflayers.compiler.parsing import ParsedEntry, parse_entry
from tflayers.compiler.plan import Parameter, Plan, template_of
from tflayers.compiler.templates import Inferred, TemplatePass
from tflayers.errors import Error, NetworkWarning, closest, located
from tflayers.options import Count, convert_option
from tflayers.tensor import Data, Dim

MAX_BEHAVIOR_VERSION = 24
_MAX_WARNED_MISTAKES = 20  # finding a suggestion takes time in proportion to the network


def infer(
    network: Mapping[str, Any], extern_data: Mapping[str, Any], *, behavior_version: int = 24, search: bool = False
) -> Plan:
    """Every layer's dims and every parameter's shape. Never imports TensorFlow."""
    plan = make_plan(network, extern_data, behavior_version, search=search)
    warn_all(plan.warnings)
    return plan


def warn_all(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, NetworkWarning, stacklevel=3)


def make_plans(
    network: object, extern_data: object, behavior_version: int, default_target: str = "classes"
) -> tuple[Plan, Plan]:
    """The plan for training and evaluation, and the one for search."""
    plan = make_plan(network, extern_data, behavior_version, default_target=default_target)
    if not plan.differs_in_search:
        return plan, plan
    return plan, make_plan(network, extern_data, behavior_version, search=True, default_target=default_target)


def make_plan(
    network: object,
    extern_data: object,
    behavior_version: int,
    *,
    search: bool = False,
    default_target: str = "classes",
) -> Plan:
    if convert_option("behavior_version", behavior_version, Count, "the") > MAX_BEHAVIOR_VERSION:
        raise Error(f"behavior_version {behavior_version} is not supported. The highest is {MAX_BEHAVIOR_VERSION}.")
    inputs = read_extern_data(extern_data)
    table = Table(network, inputs)
    roots = [path for path, entry in table.entries.items() if _is_root(entry, search)]
    if not roots and not any(_is_root(entry, not search) for entry in table.entries.values()):
        near = closest("output", table.top.entries)
        raise Error(
            f"the network has no layer 'output', and no loss. {f'Is {near!r} meant for it?' if near else 'Add one.'}"
        )

    passes = _Passes(table, TemplatePass(inputs, behavior_version), default_target, search)
    needed = passes.run(roots)
    # What nothing needs comes last, so that it cannot give a Dim its lengths before a needed layer does.
    notes = [f"{table.entries[path].place}: {text}" for path in needed for text in passes.inferred[path].warnings]
    notes += passes.run_spare()
    return _assemble(passes, inputs, needed, notes, search)


def _is_root(entry: Entry, search: bool) -> bool:
    if entry.branch is not None or (not search and any(outer.get("only_on_search") for outer in entry.family)):
        return False
    return bool(
        entry.path == "output"
        or entry.get("is_output_layer")
        or entry.get("only_on_search")
        or _has_loss(entry, search)
    )


def _has_loss(entry: Entry, search: bool) -> bool:
    return bool(entry.get("loss")) and not entry.get("loss_only_on_non_search" if search else "only_on_search")


class _Passes:
    """Parses, orders and infers entries. Each entry goes through each pass once."""

    def __init__(self, table: Table, templates: TemplatePass, default_target: str, search: bool) -> None:
        self.table, self.templates, self.default_target, self.search = table, templates, default_target, search
        self.units: dict[str, list[str]] = {}  # for each loop, the entries of its unit that are needed
        self.parsed: dict[str, ParsedEntry] = {}
        self.inferred: dict[str, Inferred] = {}
        self.param_names: dict[str, dict[str, str]] = {}
        self.parameters: dict[str, Parameter] = {}

    def run(self, roots: Sequence[str]) -> list[str]:
        """The roots and all that they need, in order. Raises the first mistake."""
        # An owner of shared parameters is needed too, but not first: it may well read the layer that shares them.
        needed = reachable(roots, self._wants)
        for path in self.table.entries:
            if path in needed and (loop := self.table.loop_of(path)) is not None:
                self.units.setdefault(loop.path, []).append(path)
        outermost = map(self._outermost, (*roots, *(path for path in self.table.entries if path in needed)))
        order, cycles = in_dependency_order(outermost, self._needs)
        if cycles:
            raise self._cycle_error(cycles[0])
        for path in order:
            self._infer(path)
        order = list(self.inferred)
        sharing = self._sharing()
        for path in order:
            self._name_params(sharing, path)
        self.parameters = {name: sharing.parameter(name) for path in order for name in self.param_names[path].values()}
        return order

    def run_spare(self) -> list[str]:
        """The same for the other entries. Returns their mistakes."""
        mistakes: list[Error] = []

        def attempt(step: Callable[[str], object], paths: Iterable[str]) -> None:
            for path in paths:
                try:
                    if len(mistakes) < _MAX_WARNED_MISTAKES:
                        step(path)
                except Error as error:
                    mistakes.append(error)

        attempt(self._parse, [path for path in self.table.entries if path not in self.parsed])
        # The unit of a loop is inferred as a whole, so what is spare in it is only parsed.
        spare = {
            path: None for path, parsed in self.parsed.items() if not (parsed.entry.scope.loop or parsed.entry.is_loop)
        }
        order, cycles = in_dependency_order(spare, self._needs)
        mistakes += map(self._cycle_error, cycles[:1])
        order = [path for path in order if path in self.parsed and path not in self.inferred and path in spare]
        attempt(self._infer, (path for path in order if all(map(self.templates.has, self.parsed[path].all_refs))))
        attempt(
            functools.partial(self._name_params, self._sharing()), (path for path in order if path in self.inferred)
        )
        return list(dict.fromkeys(f"{error} (No output or loss needs this layer.)" for error in mistakes))

    def _parse(self, path: str) -> None:
        with located(self.table.entries[path].place):
            self.parsed[path] = parse_entry(self.table, self.table.entries[path], self.default_target, self.search)

    def _wants(self, path: str) -> list[str]:
        """Every entry that must be in the plan with this one, in any order."""
        self._parse(path)
        parsed = self.parsed[path]
        entry = parsed.entry
        others = [entry.scope.loop, *parsed.owners.values()]
        if entry.is_loop and entry.inner is not None:
            has_length = (
                parsed.frames
                or parsed.target
                or any(one.class_name == "choice" for one in entry.inner.entries.values())
            )
            others.append(entry.inner.entries.get("end") if self.search or not has_length else None)
        return [*self._read_by(path), *(other.path for other in others if other is not None)]

    def _read_by(self, path: str, *, same_step: bool = False) -> list[str]:
        refs = self.parsed[path].all_refs if path in self.parsed else []
        return [
            ref.path for ref in refs if ref.path in self.table.entries and not (same_step and ref.view == "previous")
        ]

    def _outermost(self, path: str) -> str:
        loop = self.table.loop_of(path)
        return path if loop is None else loop.path

    def _needs(self, path: str) -> list[str]:
        """What must come first. A loop and its unit count as one entry."""
        read = [self._outermost(need) for part in (path, *self.units.get(path, ())) for need in self._read_by(part)]
        return [need for need in read if need != path] if self.table.entries[path].is_loop else read

    def _infer(self, path: str) -> None:
        if path in self.units:
            unit = dict.fromkeys(self.units[path])
            order, cycles = in_dependency_order(
                unit, lambda inner: (need for need in self._read_by(inner, same_step=True) if need in unit)
            )
            if cycles:
                raise self._cycle_error(cycles[0], "Read one of them with 'prev:'.")
            self.inferred |= add_loop(self.templates, self.parsed[path], [self.parsed[inner] for inner in order])
        with located(self.table.entries[path].place):
            self.inferred[path] = self.templates.add(self.parsed[path])

    def _sharing(self) -> ParameterPass:
        return ParameterPass(self.parsed, {path: result.params for path, result in self.inferred.items()})

    def _name_params(self, sharing: ParameterPass, path: str) -> None:
        with located(self.table.entries[path].place):
            self.param_names[path] = sharing.names(path)

    def _cycle_error(self, cycle: list[str], fix: str = "Change a 'from' to break it.") -> Error:
        names = [repr(path) for path in (*cycle, cycle[0])]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        place = self.table.entries[cycle[0]].place
        return Error(f"{place}: it depends on itself in a cycle: {' -> '.join(shown)}. {fix}")


def _assemble(passes: _Passes, inputs: Mapping[str, Data], needed: list[str], notes: list[str], search: bool) -> Plan:
    entries, templates = passes.table.entries, passes.templates
    named = {}
    for ref, port in list(templates.ports.items()):
        if ref.view is None and ref.path in passes.param_names:
            if (loop := entries[ref.path].scope.loop) is None:
                named[ref] = port
            elif ref.part is None and entries[ref.path].branch is None:
                named[ref] = templates.stacked(port, loop.path)
    nodes = tuple(
        replace(node, params={name: passes.param_names.get(node.path, {}).get(name, "") for name in node.params})
        if node.params
        else node
        for node in templates.nodes
    )
    keys = {key: templates.ports[Ref(input_path(key))] for key in inputs}
    ports = {input_path(key): port for key, port in keys.items()} | ({"data": keys["data"]} if "data" in keys else {})
    layers = {data.name: data for data in inputs.values()}
    classes: dict[str, str] = {}
    kept = set(needed)
    for ref, port in named.items():
        if (entry := entries[ref.path]).shown_as is None and entry.branch is None:
            name = ref.path if ref.part is None else f"{ref.path}/{ref.part}"
            ports[name], classes[name] = port, entry.class_name
            if ref.path in kept:
                layers[name] = template_of(nodes, port)
    gaps: dict[Dim, int] = {}
    for result in passes.inferred.values():
        gaps |= {dim: max(gap, gaps.get(dim, 0)) for dim, gap in result.gaps.items()}
    objectives = [passes.inferred[path].objective for path in needed if _has_loss(entries[path], search)]
    return Plan(
        layers=MappingProxyType(layers),
        params=MappingProxyType({name: parameter.spec.shape for name, parameter in passes.parameters.items()}),
        warnings=tuple(notes),
        behavior_version=templates.behavior_version,
        nodes=nodes,
        ports=MappingProxyType(ports),
        classes=MappingProxyType(classes),
        inputs=MappingProxyType({key: port.node for key, port in keys.items()}),
        loops=MappingProxyType(templates.loops),
        objectives=tuple(objective for objective in objectives if objective is not None),
        parameters=MappingProxyType(passes.parameters),
        gaps=MappingProxyType(gaps),
        dim_origins=MappingProxyType(templates.dim_origins),
        differs_in_search=any(
            entry.get("only_on_search") or entry.get("loss_only_on_non_search") or entry.is_loop
            for entry in entries.values()
        ),
    )
