"""The last pass: gives parameters their full names, and follows `reuse_params` to their owners."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from tflayers.compiler.common_options import Reuse, ReuseOne
from tflayers.compiler.layer_table import LayerEntry
from tflayers.compiler.param_scopes import param_scope
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import ParamInfo
from tflayers.compiler.shape_inference import Inferred
from tflayers.errors import Error, suggest
from tflayers.layers.core.infer_context import ParamSpec


class _Declaration(NamedTuple):
    entry: LayerEntry
    spec: ParamSpec
    name: str
    # The name that checkpoints once had. Its end does not depend on any layer's name or `name_scope`, so
    # `reuse_params` pairs parameters by it.
    former: str


class ParameterPass:
    def __init__(self, parsed: Mapping[str, ParsedEntry], inferred: Mapping[str, Inferred]) -> None:
        self._parsed = parsed
        self._declared = {path: _declarations(parsed[path].entry, result) for path, result in inferred.items()}
        self._by_name: dict[str, _Declaration] = {}
        self._by_former: dict[str, _Declaration] = {}
        # The options of a layer decide for its parameters, and not those of an "extra:" version of it.
        for path in sorted(self._declared, key=lambda path: parsed[path].entry.is_extra):
            for one in self._declared[path].values():
                self._by_name.setdefault(one.name, one)
                self._by_former.setdefault(one.former, one)

    def names(self, path: str) -> dict[str, str]:
        """For each parameter of an entry, the name that it is stored under."""
        entry, names = self._parsed[path].entry, {}
        for name, user in self._declared[path].items():
            trail, spec = [user.name], user.spec
            while (shared := self._shared_with(user)) is not None:
                if shared.name in trail:
                    raise Error(f"option 'reuse_params' goes in a circle: {' -> '.join([*trail, shared.name])}")
                trail.append(shared.name)
                user = shared
            if (shape := self._by_name[trail[-1]].spec.shape) != spec.shape:
                raise Error(f"it needs {name!r} of shape {spec.shape}, but shares {trail[-1]!r} of shape {shape}")
            names[name] = trail[-1]
        derived = self._parsed[path].derived
        for key in self._parsed[path].owners:
            if key is not None and key not in names and key not in derived and entry.inner is None:
                raise Error(f"option 'reuse_params': this layer has no parameter {key!r}. {suggest(key, names)}")
        if self._parsed[path].owners and not (names or derived) and entry.inner is None and not entry.branches:
            raise Error("option 'reuse_params': this layer has no parameters. Remove it.")
        return names

    def parameter(self, name: str) -> ParamInfo:
        entry, spec, _, former = self._by_name[name]
        family, layer = self._family(entry), self._parsed[entry.path].layer
        stored_as, trainable = None, all(parsed.common.trainable for parsed in family)
        for parsed in family:
            if (checkpoint := parsed.layer.initial_checkpoint()) is not None:
                names = _relative(param_scope(parsed.entry), name), _former_relative(parsed.entry, former)
                stored_as = checkpoint[0], tuple(checkpoint[1] + one for one in names)
        return ParamInfo(
            spec,
            entry.path,
            trainable=not spec.statistic and trainable,
            l2=0.0 if spec.statistic else sum(parsed.common.L2 or 0.0 for parsed in family),
            device=next((parsed.common.param_device for parsed in family if parsed.common.param_device), None),
            stored_as=stored_as,
            former_name=former,
            frozen=not (trainable or layer.may_be_assigned or (spec.statistic and not layer.learns_statistics)),
        )

    def _family(self, entry: LayerEntry) -> list[ParsedEntry]:
        """The options of the entries around one hold for it too."""
        return [self._parsed[outer.path] for outer in entry.family if outer.path in self._parsed]

    def _shared_with(self, user: _Declaration) -> _Declaration | None:
        parsed = next((parsed for parsed in self._family(user.entry) if parsed.owners), None)
        if parsed is None:
            return None
        name = _former_relative(parsed.entry, user.former)
        reuse = parsed.common.reuse_params
        given = [reuse, (reuse.map or {}).get(name)] if isinstance(reuse, Reuse) else []
        may_create = any(isinstance(one, ReuseOne) and one.auto_create_missing for one in given)
        if name not in parsed.owners and None not in parsed.owners and not may_create:
            raise Error(f"option 'reuse_params': the map lacks {name!r}. Map it to None, or set auto_create_missing.")
        owner = parsed.owners.get(name, parsed.owners.get(None))
        if owner is None:
            return None
        shared = self._by_former.get(_joined(param_scope(owner, former=True), name))
        if shared is None and not may_create:
            raise Error(
                f"option 'reuse_params': the layer {owner.path!r} has no parameter {name!r}. "
                "Use a 'map', or set auto_create_missing."
            )
        return shared


def _declarations(entry: LayerEntry, result: Inferred) -> dict[str, _Declaration]:
    if not result.params:
        return {}
    scope, former = param_scope(entry), param_scope(entry, former=True)
    return {
        name: _Declaration(entry, spec, _joined(scope, result.stored_names[name]), _joined(former, name))
        for name, spec in result.params.items()
    }


def _joined(scope: str, name: str) -> str:
    return f"{scope}/{name}" if scope else name


def _relative(scope: str, full_name: str) -> str:
    return full_name.removeprefix(f"{scope}/")


def _former_relative(entry: LayerEntry, former_name: str) -> str:
    return _relative(param_scope(entry, former=True), former_name)
