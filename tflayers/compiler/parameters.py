"""The last pass: gives parameters their full names, and follows `reuse_params` to their owners."""

from __future__ import annotations

import os
from collections.abc import Mapping

from tflayers.compiler.common_options import Reuse
from tflayers.compiler.entries import Entry
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Parameter
from tflayers.errors import Error, suggest
from tflayers.layers.core.infer_context import ParamSpec
from tflayers.layers.nesting import LoadOnInit, SubnetworkLayer


class ParameterPass:
    def __init__(self, parsed: Mapping[str, ParsedEntry], declared: Mapping[str, Mapping[str, ParamSpec]]) -> None:
        self._parsed = parsed
        self._declared = declared
        self._by_name: dict[str, tuple[Entry, ParamSpec]] = {}
        for path, specs in declared.items():
            for name, spec in specs.items():
                self._by_name.setdefault(_joined(parsed[path].entry, name), (parsed[path].entry, spec))

    def names(self, path: str) -> dict[str, str]:
        """For each parameter of an entry, the name that it is stored under."""
        entry, names = self._parsed[path].entry, {}
        for name, spec in self._declared[path].items():
            trail = [_joined(entry, name)]
            user = entry
            while (shared := self._shared_with(user, trail[-1])) is not None:
                if shared in trail:
                    raise Error(f"option 'reuse_params' goes in a circle: {' -> '.join([*trail, shared])}")
                trail.append(shared)
                user = self._by_name[shared][0]
            if (shape := self._by_name[trail[-1]][1].shape) != spec.shape:
                raise Error(f"it needs {name!r} of shape {spec.shape}, but shares {trail[-1]!r} of shape {shape}")
            names[name] = trail[-1]
        for key in self._parsed[path].owners:
            if key is not None and key not in names and entry.inner is None:
                raise Error(f"option 'reuse_params': this layer has no parameter {key!r}. {suggest(key, names)}")
        if self._parsed[path].owners and not names and entry.inner is None and not entry.branches:
            raise Error("option 'reuse_params': this layer has no parameters. Remove it.")
        return names

    def parameter(self, name: str) -> Parameter:
        entry, spec = self._by_name[name]
        family = self._family(entry)
        stored_as = None
        for parsed in family:
            if isinstance(parsed.layer, SubnetworkLayer) and (load := parsed.layer.load_on_init) is not None:
                load = load if isinstance(load, LoadOnInit) else LoadOnInit(filename=load)
                stored_as = os.fspath(load.filename), load.params_prefix + _relative(parsed.entry, name)
        return Parameter(
            spec,
            entry.path,
            trainable=not spec.statistic and all(parsed.common.trainable for parsed in family),
            l2=0.0 if spec.statistic else sum(parsed.common.L2 or 0.0 for parsed in family),
            device=next((parsed.common.param_device for parsed in family if parsed.common.param_device), None),
            stored_as=stored_as,
        )

    def _family(self, entry: Entry) -> list[ParsedEntry]:
        """The options of the entries around one hold for it too."""
        return [self._parsed[outer.path] for outer in entry.family if outer.path in self._parsed]

    def _shared_with(self, entry: Entry, full_name: str) -> str | None:
        parsed = next((parsed for parsed in self._family(entry) if parsed.owners), None)
        if parsed is None:
            return None
        name = _relative(parsed.entry, full_name)
        may_create = isinstance(parsed.common.reuse_params, Reuse) and parsed.common.reuse_params.auto_create_missing
        if name not in parsed.owners and None not in parsed.owners and not may_create:
            raise Error(f"option 'reuse_params': the map lacks {name!r}. Map it to None, or set auto_create_missing.")
        owner = parsed.owners.get(name, parsed.owners.get(None))
        if owner is None or (may_create and _joined(owner, name) not in self._by_name):
            return None
        if _joined(owner, name) not in self._by_name:
            raise Error(f"option 'reuse_params': the layer {owner.path!r} has no parameter {name!r}. Use a 'map'.")
        return _joined(owner, name)


def _joined(entry: Entry, name: str) -> str:
    return f"{entry.param_scope}/{name}" if entry.param_scope else name


def _relative(entry: Entry, full_name: str) -> str:
    return full_name.removeprefix(f"{entry.param_scope}/")
