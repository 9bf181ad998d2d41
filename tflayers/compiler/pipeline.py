"""Takes each entry through the passes, and decides which errors are only warnings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from tflayers.compiler.layer_table import LayerTable
from tflayers.compiler.loops.shape_inference import add_loop
from tflayers.compiler.loops.while_loops import add_while_loop
from tflayers.compiler.objectives import add_objective, check_beam_readers
from tflayers.compiler.parameters import ParameterPass
from tflayers.compiler.parsing import ParsedEntry, parse_entry
from tflayers.compiler.plan import ParamInfo
from tflayers.compiler.shape_inference import Inferred, ShapeInference
from tflayers.compiler.traversal import in_dependency_order, reachable
from tflayers.errors import Error, located
from tflayers.tensor.rewriting import pairing_by_size

_MAX_WARNED_ERRORS = 20  # finding a suggestion takes time in proportion to the network


class Pipeline:
    """Parses, orders and infers entries. Each entry goes through each pass once."""

    def __init__(self, table: LayerTable, templates: ShapeInference, default_target: str, search: bool) -> None:
        self.table, self.templates, self.default_target, self.search = table, templates, default_target, search
        self.units: dict[str, list[str]] = {}  # for each loop, the entries of its unit that are needed
        self.parsed: dict[str, ParsedEntry] = {}
        self.inferred: dict[str, Inferred] = {}
        self.param_names: dict[str, dict[str, str]] = {}
        self.parameters: dict[str, ParamInfo] = {}

    def run(self, roots: Sequence[str]) -> list[str]:
        """The roots and all that they need, in order. Raises the first error."""
        needed = self.needed(roots)
        for path in self.table.entries:
            if path in needed and (loop := self.table.loop_of(path)) is not None:
                self.units.setdefault(loop.path, []).append(path)
        for path in sorted(self.units, key=len, reverse=True):  # inner loops first
            self._order_unit(path)
        outermost = map(self._outermost, (*roots, *(path for path in self.table.entries if path in needed)))
        order, cycles = in_dependency_order(outermost, self._needs)
        if cycles:
            raise self._cycle_error(cycles[0])
        for path in order:
            self._infer(path)
        order = list(self.inferred)
        check_beam_readers(self.templates)
        sharing = ParameterPass(self.parsed, self.inferred)
        for path in order:
            self._name_params(sharing, path)
        self.parameters = {name: sharing.parameter(name) for path in order for name in self.param_names[path].values()}
        return order

    def needed(self, roots: Sequence[str]) -> Collection[str]:
        """Parses the roots and all that they need."""
        # An owner of shared parameters is needed too, but not first: it may well read the layer that shares them.
        return reachable(roots, self._wants)

    def run_unneeded(self) -> list[str]:
        """The same for the other entries. Returns their errors as warnings."""
        errors: list[Error] = []

        def attempt(step: Callable[[str], object], paths: Iterable[str]) -> None:
            for path in paths:
                try:
                    if len(errors) < _MAX_WARNED_ERRORS:
                        step(path)
                except Error as error:
                    errors.append(error)

        attempt(self._parse, [path for path in self.table.entries if path not in self.parsed])
        # The unit of a loop is inferred as a whole, so what it does not need is only parsed.
        unneeded = {
            path: None for path, parsed in self.parsed.items() if not (parsed.entry.scope.loop or parsed.entry.is_loop)
        }
        order, cycles = in_dependency_order(unneeded, self._needs)
        errors += map(self._cycle_error, cycles[:1])
        order = [path for path in order if path in self.parsed and path not in self.inferred and path in unneeded]
        attempt(self._infer, (path for path in order if all(map(self.templates.has, self.parsed[path].all_refs))))
        name_params = functools.partial(self._name_params, ParameterPass(self.parsed, self.inferred))
        attempt(name_params, (path for path in order if path in self.inferred))
        return list(dict.fromkeys(f"{error} (No output or loss needs this layer.)" for error in errors))

    def _parse(self, path: str) -> None:
        with located(self.table.entries[path].place):
            parsed = parse_entry(self.table, self.table.entries[path], self.default_target, self.search)
        self.parsed[path] = parsed if self.templates.keeps_dims_apart else parsed.with_dims(pairing_by_size)

    def _wants(self, path: str) -> list[str]:
        """Every entry that must be in the plan with this one, in any order."""
        self._parse(path)
        parsed = self.parsed[path]
        entry = parsed.entry
        others = [entry.scope.loop, *parsed.owners.values()]
        if entry.is_loop and entry.inner is not None:
            choices = [one for one in entry.inner.entries.values() if one.cls.is_choice]
            reads_target = any(one.get("target") or not one.get("search") for one in choices)
            has_length = parsed.target or parsed.size_target or reads_target
            others.append(
                entry.inner.entries.get("end") if self.search or entry.always_searches or not has_length else None
            )
        return [*self._read_by(path), *(other.path for other in others if other is not None)]

    def _read_by(self, path: str) -> list[str]:
        return [ref.path for ref in self.parsed[path].all_refs if ref.path in self.table.entries]

    def _outermost(self, path: str) -> str:
        loops = self.table.entries[path].scope.loops
        return loops[-1].path if loops else path

    def _needs(self, path: str) -> list[str]:
        """What must come first. A loop and its unit count as one entry."""
        refs = self.parsed[path].outer_refs if path in self.parsed else []
        return [self._outermost(ref.path) for ref in refs if ref.path in self.table.entries]

    def _order_unit(self, path: str) -> None:
        unit = dict.fromkeys(self.units[path])

        def in_same_step(inner: str) -> Iterable[str]:
            refs = self.parsed[inner].outer_refs
            return (ref.read_from for ref in refs if ref.view != "previous" and ref.read_from in unit)

        order, cycles = in_dependency_order(unit, in_same_step)
        if cycles:
            raise self._cycle_error(cycles[0], "Read one of them with 'prev:'.")
        self.parsed[path] = replace(self.parsed[path], unit=tuple(self.parsed[inner] for inner in order))

    def _infer(self, path: str) -> None:
        if path in self.units:
            search = self.search or self.table.entries[path].always_searches
            self.inferred |= add_loop(self.templates, self.parsed[path], search=search)
        with located(self.table.entries[path].place):
            parsed = self.parsed[path]
            result = self.templates.add(add_while_loop(self.templates, parsed) if parsed.entry.body else parsed)
            add_objective(self.templates, parsed, result, search=self.search)
        self.inferred[path] = result

    def _name_params(self, sharing: ParameterPass, path: str) -> None:
        with located(self.table.entries[path].place):
            self.param_names[path] = sharing.names(path)

    def _cycle_error(self, cycle: list[str], fix: str = "Change a 'from' to break it.") -> Error:
        names = [repr(path) for path in (*cycle, cycle[0])]
        shown = names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]
        place = self.table.entries[cycle[0]].place
        return Error(f"{place}: it depends on itself in a cycle: {' -> '.join(shown)}. {fix}")
