"""From a network dict to its `Plan`."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

from tflayers.compiler.carried_states import check_carried_states
from tflayers.compiler.extern_data import defaults_of, read_extern_data
from tflayers.compiler.labels import check_declared_labels, with_spellings
from tflayers.compiler.lattice import lattice_layers, starts_lattice
from tflayers.compiler.layer_table import LayerEntry, LayerTable, Ref, input_path
from tflayers.compiler.pipeline import Pipeline
from tflayers.compiler.plan import Node, Plan, template_of
from tflayers.compiler.recompute_scopes import scope_warnings
from tflayers.compiler.shape_inference import ShapeInference
from tflayers.compiler.transducer import check_transducers
from tflayers.compiler.transducer_search import with_transducer_labels
from tflayers.compiler.unused_options import idle_option_warnings
from tflayers.compiler.variable_updates import check_updates, with_stored_reads
from tflayers.errors import Error, NetworkWarning, closest
from tflayers.layers.custom_param import CustomParam
from tflayers.layers.losses.base import DecodedLabels
from tflayers.options import Count, convert_option
from tflayers.tensor import Data, Dim

MAX_BEHAVIOR_VERSION = 38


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


def check_behavior_version(version: object, noun: str) -> None:
    if convert_option("behavior_version", version, Count, noun) > MAX_BEHAVIOR_VERSION:
        raise Error(f"behavior_version {version} is not supported. The highest is {MAX_BEHAVIOR_VERSION}.")


def make_plans(
    network: object,
    extern_data: object,
    behavior_version: int,
    default_target: str = "classes",
    task: str | None = None,
) -> tuple[Plan, Plan]:
    """The plan for training and evaluation, and the one for search.

    A config may build its network for one `task`. It then need not work in the other mode.
    """
    planned = functools.partial(make_plan, network, extern_data, behavior_version, default_target=default_target)
    for_search = functools.partial(planned, search=True)
    try:
        plan = planned()
    except Error as error:
        if task != "search":
            raise
        search_plan = for_search()
        return _refused(search_plan, f"{error} (With the task 'search', the network can only search.)"), search_plan
    if not plan.differs_in_search:
        return plan, plan
    try:
        return _with_search_plan(plan, network, for_search)
    except Error as error:
        entries = LayerTable(network, plan.inputs).entries.values()
        if task not in (None, "search"):
            text = f"{error} (To search, the config needs `++task search`.)"
        elif task is None and any(map(starts_lattice, entries)):
            text = f"{error} (To search, write the network without 'masked_from' and its lattice.)"
        else:
            raise
        return replace(plan, warnings=(*plan.warnings, text)), _refused(plan, text)


def _refused(other_mode: Plan, why: str) -> Plan:
    return replace(other_mode, objectives=(), refusal=why)


def _with_search_plan(plan: Plan, network: object, for_search: Callable[..., Plan]) -> tuple[Plan, Plan]:
    try:
        return plan, for_search()
    except Error as error:  # an error in a layer with `only_on_search` must not stop training
        if not any(map(_is_search_only, LayerTable(network, plan.inputs).entries.values())):
            raise
        search_plan = for_search(with_search_only=False)
        others = (text for text in plan.warnings if not text.startswith(str(error)))
        return replace(plan, warnings=(*others, f"{error} (Search must do without this layer.)")), search_plan


def make_plan(
    network: object,
    extern_data: object,
    behavior_version: int,
    *,
    search: bool = False,
    with_search_only: bool = True,
    default_target: str = "classes",
) -> Plan:
    check_behavior_version(behavior_version, "the")
    inputs = read_extern_data(extern_data)
    table = LayerTable(network, inputs)
    roots = [path for path, entry in table.entries.items() if _is_root(entry, search)]
    if not with_search_only:
        roots = [path for path in roots if not _is_search_only(table.entries[path])]
    if not roots and not any(_is_root(entry, not search) for entry in table.entries.values()):
        near = closest("output", table.top.entries)
        raise Error(
            f"the network has no layer 'output', and no loss. {f'Is {near!r} meant for it?' if near else 'Add one.'}"
        )

    passes = Pipeline(table, ShapeInference(inputs, behavior_version), default_target, search)
    if not search and (lattice := lattice_layers(passes, roots)):
        table = LayerTable(network, inputs, lattice)
        passes = Pipeline(table, passes.templates, default_target, search)
    needed = passes.run(roots)
    # What nothing needs comes last, so that it cannot give a Dim its lengths before a needed layer does.
    notes = [f"{table.entries[path].place}: {text}" for path in needed for text in passes.inferred[path].warnings]
    errors = passes.run_unneeded()
    notes += [*idle_option_warnings(passes, needed), *errors]
    plan = replace(_assemble(passes, inputs, needed, notes, search), defaults=defaults_of(extern_data, inputs))
    plan = with_stored_reads(with_spellings(plan, extern_data))
    if not search:
        check_carried_states(plan, table)
        check_updates(plan)
    notes = [*plan.warnings, *check_declared_labels(plan, extern_data), *check_transducers(plan), *scope_warnings(plan)]
    return with_transducer_labels(replace(plan, warnings=tuple(notes)))


def _is_search_only(entry: LayerEntry) -> bool:
    return any(outer.get("only_on_search") for outer in entry.family)


def _is_root(entry: LayerEntry, search: bool) -> bool:
    if entry.is_private or (not search and _is_search_only(entry)):
        return False
    return bool(
        entry.path == "output"
        or entry.get("is_output_layer")
        or entry.get("only_on_search")
        or _has_loss(entry, search)
    )


def _has_loss(entry: LayerEntry, search: bool) -> bool:
    return bool(entry.get("loss")) and not entry.get("loss_only_on_non_search" if search else "only_on_search")


def _with_params(passes: Pipeline, node: Node) -> Node:
    """Gives a node the names of its parameters, and the dropout and the noise of its entry or of one around that."""
    names = passes.param_names.get(node.path, {})
    specs = passes.inferred[node.path].params if names else {}
    ranks = {name: len(spec.shape) for name, spec in specs.items() if spec.dtype == "float32" and not spec.statistic}
    family = [
        passes.parsed[one.path].common for one in passes.table.entries[node.path].family if one.path in passes.parsed
    ]
    rates = {}
    if common := next((one for one in family if one.param_dropout is not None), None):
        least = common.param_dropout_min_ndim or 0
        rates = {name: common.param_dropout or 0.0 for name, rank in ranks.items() if rank >= least}
    noise = next((one.param_variational_noise for one in family if one.param_variational_noise is not None), None)
    params = {name: names.get(name, "") for name in node.params}
    return replace(node, params=params, param_dropout=rates, param_noise=dict.fromkeys(ranks, noise) if noise else {})


def _assemble(passes: Pipeline, inputs: Mapping[str, Data], needed: list[str], notes: list[str], search: bool) -> Plan:
    entries, templates = passes.table.entries, passes.templates
    named = {}
    for ref, port in list(templates.ports.items()):
        if ref.view is None and not ref.held and ref.path in passes.param_names:
            if (loop := entries[ref.path].scope.loop) is None:
                named[ref] = port
            elif ref.part is None and not entries[ref.path].is_private:
                port = templates.ports.get(ref._replace(held=True), port)
                if not templates.changes_length(templates.data(port), loop.path):
                    named[ref] = templates.stacked(port, loop.path)
    nodes = tuple(_with_params(passes, node) if node.params else node for node in templates.nodes)
    nodes = tuple(
        replace(node, params=passes.param_names.get(node.layer.owner or "", {}))
        if isinstance(node.layer, CustomParam)
        else node
        for node in nodes
    )
    keys = {key: templates.ports[Ref(input_path(key))] for key in inputs}
    ports = {input_path(key): port for key, port in keys.items()} | ({"data": keys["data"]} if "data" in keys else {})
    key_at = {input_path(key): key for key in inputs}
    layers = {data.name: data for data in inputs.values()}
    classes: dict[str, str] = {}
    kept = set(needed)
    for ref, port in named.items():
        if (entry := entries[ref.path]).shown_as is None and not entry.is_private:
            name = ref.path if ref.part is None else f"{ref.path}/{ref.part}"
            ports[name], classes[name] = port, entry.class_name
            if ref.path in kept and not isinstance(nodes[port.node].layer, DecodedLabels):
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
        targets=MappingProxyType(
            {path: key_at.get(parsed.target.path) for path, parsed in passes.parsed.items() if parsed.target}
        ),
        loops=MappingProxyType(templates.loops),
        objectives=tuple(objective for objective in objectives if objective is not None),
        parameters=MappingProxyType(passes.parameters),
        gaps=MappingProxyType(gaps),
        dim_origins=MappingProxyType(templates.dim_origins),
        differs_in_search=any(
            entry.get("only_on_search") or entry.get("loss_only_on_non_search") or entry.is_loop or entry.cls.is_choice
            for entry in entries.values()
        ),
        former_param_names=MappingProxyType(
            {name: one.former_name for name, one in passes.parameters.items() if one.former_name != name}
        ),
    )
