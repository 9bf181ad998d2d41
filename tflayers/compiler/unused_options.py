"""Warns of options that are legal, but can do nothing where they stand."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tflayers.compiler.common_options import InputOptions
from tflayers.compiler.layer_table import LayerEntry, Ref
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.pipeline import Pipeline
from tflayers.options import Options, convert_option, field_types


def idle_option_warnings(passes: Pipeline, needed: Sequence[str]) -> list[str]:
    """All entries must have been parsed, so that a layer which only the other mode needs counts as a reader."""
    check = _Check(passes)
    return [f"{passes.table.entries[path].place}: {text}" for path in needed for text in check.warnings(path)]


class _Check:
    def __init__(self, passes: Pipeline) -> None:
        self._passes, entries = passes, passes.table.entries
        self._read = {ref.path for ref in passes.table.resolved}
        self._started = {ref.path for ref in passes.table.resolved if ref.view == "previous" or ref.held}
        for parsed in passes.parsed.values():
            if parsed.entry.scope.loop and parsed.layer.holds_source_in_loop:
                self._started |= {ref.path for ref in parsed.sources}
        # What this mode does not need may have parameters in the other.
        owners = [one.layer for one in passes.parameters.values()]
        owners += [path for path in entries if path not in passes.inferred]
        self._with_params = {outer.path for path in owners for outer in entries[path].family}

    def warnings(self, path: str) -> Iterator[str]:
        parsed = self._passes.parsed[path]
        entry = parsed.entry
        if entry.shown_as is not None or any(outer.is_copy for outer in entry.family):
            return
        yield from _given(entry.spec, parsed.common, self._common(parsed))
        yield from _given(entry.spec, parsed.written, parsed.written.idle_options())
        if not isinstance(norm := parsed.common.batch_norm, bool) and isinstance(entry.get("batch_norm"), Mapping):
            yield from (
                f"in 'batch_norm', {text}" for text in _given(entry.get("batch_norm"), norm, norm.idle_options())
            )
        if entry.is_loop:
            yield from _given(entry.spec, parsed.layer, _of_loop(parsed))
        if parsed.written.takes == "joined":
            yield from _given(entry.spec, parsed.input, self._input(entry))
        if parsed.loss is not None:
            given = parsed.common.loss_opts or {}
            yield from (f"in 'loss_opts', {text}" for text in _given(given, parsed.loss, parsed.loss.idle_options()))

    def _common(self, parsed: ParsedEntry) -> dict[str, str]:
        entry, idle = parsed.entry, dict[str, str]()
        if parsed.loss is None:
            names = ("loss_opts", "loss_scale", "only_on_eval", "loss_only_on_non_search")
            idle |= dict.fromkeys(names, "without 'loss'")
        elif not parsed.loss.is_trained and parsed.common.loss_factor:
            idle["loss_scale"] = "on a loss that is only reported"
        if entry.path not in self._with_params:
            idle |= {} if entry.is_extra else {"L2": "on a layer without parameters"}
            for name in self._passes.param_names[entry.path].values():
                owner = self._passes.table.entries[self._passes.parameters[name].layer]
                for option in ("L2", "trainable", "param_device"):
                    if not (entry.is_extra and entry.get(option) == owner.get(option)):
                        idle[option] = f"on shared parameters. Give it to {owner.path!r}."
            if not self._passes.param_names[entry.path]:
                idle["param_dropout"] = idle["param_variational_noise"] = "on a layer without parameters"
        elif (own := self._passes.inferred[entry.path].params.values()) and all(one.statistic for one in own):
            idle["L2"] = idle["param_dropout"] = idle["param_variational_noise"] = (
                "on a layer whose parameters get no gradient"
            )
        if parsed.common.param_dropout is None:
            idle["param_dropout_min_ndim"] = "without 'param_dropout'"
        if entry.is_private and not (entry.branch and entry.path in self._read):
            where = "in a branch, an inner loop or the body of a while_loop"
            idle |= dict.fromkeys(("is_output_layer", "only_on_search"), where)
        if (unread := self._without_start(entry)) is not None:
            idle["initial_output"] = unread
        if self._passes.templates.data(self._passes.templates.ports[Ref(entry.path)]).dim is None:
            idle["n_out"] = "on an output without features or classes"
        return idle

    def _without_start(self, entry: LayerEntry) -> str | None:
        if entry.adds_initial_output or entry.get("initial_output") == "zeros":
            return None
        if entry.scope.loop is None:
            return None if "initial_output" in entry.cls.fields else "outside a loop"
        if entry.path in self._started or entry.masked_unit is not None:
            return None
        owner = entry.scope.owner
        if owner is not None and not owner.is_loop and entry.scope.entries.get("output") is entry:
            return f"on the output of a subnetwork. Give it to {owner.path!r}."
        return "unless a layer reads this one with 'prev:'"

    def _input(self, entry: LayerEntry) -> dict[str, str]:
        if entry.inner is not None and not any(one.path in self._read for one in entry.inner.sources.values()):
            return dict.fromkeys(InputOptions.fields, "because no layer inside reads the source")
        names = ("dropout_noise_shape", "dropout_axis", "dropout_on_forward")
        return {} if "dropout" in entry.spec else dict.fromkeys(names, "without 'dropout'")


def _of_loop(loop: ParsedEntry) -> dict[str, str]:
    assert loop.entry.inner is not None
    unit, limits = loop.entry.inner.entries, ("max_seq_len", "max_seq_len_via")
    idle = {} if "end" in unit else {"include_eos": "without a layer 'end'"}
    if loop.frames is not None and "end" not in unit:
        idle |= dict.fromkeys(limits, "because the loop has the frames of its source")
    elif (loop.target or loop.size_target) and not any(one.cls.is_choice for one in unit.values()):
        idle |= dict.fromkeys((*limits, "include_eos"), "because the loop has the frames of its target")
    return idle


def _given(given: Mapping[str, object], options: Options, idle: Mapping[str, str]) -> Iterator[str]:
    """A value that asks for nothing is no error: a default, or 0 and False where the default is None."""
    cls: Any = type(options)
    for name in idle:
        if name in given and (name != "loss_scale" or given[name] is not None):
            kind, default = field_types(cls)[name], options.fields[name].default
            value = convert_option(name, given[name], kind)
            if value != convert_option(name, default, kind) and (value or default):
                fix = "" if idle[name].endswith(".") else ". Remove it."
                yield f"the option {name!r} has no effect {idle[name]}{fix}"
