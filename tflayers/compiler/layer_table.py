"""The first pass: lays nested dicts out as one flat table of paths, and finds what a name refers to."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from tflayers.compiler.common_options import InputOptions
from tflayers.errors import Error, located, show, suggest
from tflayers.layers.core.layer import LAYERS, Layer
from tflayers.layers.loop import BODY, Previous, StepOf

MAX_LAYERS = 200_000
MAX_NESTING = 32
_REMARKS = ("#info", "#copy_param_mode")  # no layers; the second matters in pretraining alone
EXTRA = re.compile(r"^extra((?:\.\w+)*):")
"""Starts the name of a second version of a layer, with that layer's parameters. With ".search", its choices search."""


class Ref(NamedTuple):
    """An entry or an input by its path, or a sub-output of one."""

    path: str
    part: str | None = None
    view: Literal["previous", "step", "index", "stacked"] | None = None  # how it is seen across a loop's border
    loop: str | None = None
    held: bool = False  # as it is seen from outside a masked_computation in a loop: unchanged on the skipped steps

    @property
    def read_from(self) -> str:
        """The entry that must be inferred first. A loop and its unit count as one."""
        return self.loop if self.view == "stacked" and self.loop else self.path


@dataclass(eq=False)
class Scope:
    """The names that the layers of one dict can use."""

    owner: LayerEntry | None
    loop: LayerEntry | None = None  # the rec layer whose unit holds them
    body: str | None = None  # the path of the innermost body of a while_loop that holds them
    entries: dict[str, LayerEntry] = field(default_factory=dict)
    sources: dict[str, LayerEntry] = field(default_factory=dict)  # what a subnetwork's "data:<key>" means

    @property
    def loops(self) -> list[LayerEntry]:
        """The rec layers around it, from the innermost on."""
        return [] if self.loop is None else [self.loop, *self.loop.scope.loops]


@dataclass(eq=False)
class LayerEntry:
    path: str
    spec: Any
    scope: Scope
    parent: LayerEntry | None
    branch: str | None = None
    inner: Scope | None = None
    body: Scope | None = None  # of a while_loop. Unlike `inner`, it cannot be read from outside by its layers' names.
    branches: dict[str, LayerEntry] = field(default_factory=dict)
    shown_as: LayerEntry | None = None  # for an entry that the user did not write: the one that it is part of
    layer_class: type[Layer] | None = None  # for such an entry: a class that has no name
    is_copy: bool = False  # whether a name such as "extra.search:decoder" has made it from the entry "decoder"

    @property
    def is_loop(self) -> bool:
        """Whether it is a rec layer whose unit is a network."""
        return self.cls.nested_layers == "unit" and isinstance(self.get("unit"), Mapping)

    @property
    def is_premasked(self) -> bool:
        """Whether it is a masked_computation whose source has only the frames to keep."""
        return self.cls.nested_layers == "masked unit" and bool(self.get("masked_from")) and self.scope.loop is None

    @property
    def adds_initial_output(self) -> bool:
        """Whether `initial_output` is where a running sum starts, in a loop and outside."""
        return self.cls.sums_from_initial_output and self.get("initial_output") is not None

    @property
    def masked_unit(self) -> LayerEntry | None:
        return self.inner.entries["output"] if self.inner is not None and _is_masked(self.inner) else None

    @property
    def loop_path(self) -> str | None:
        """The innermost loop that holds it, by its key in `Plan.loops`."""
        return self.scope.loop.path if self.scope.loop else self.scope.body

    @property
    def is_private(self) -> bool:
        """Whether it is in a branch, an inner loop or the body of a while_loop, and so is no output and has no loss."""
        return self.branch is not None or self.scope.body is not None or len(self.scope.loops) > 1

    @property
    def is_in_lattice(self) -> bool:
        """Whether it is written in a loop's unit, but lies after the loop."""
        return self.scope.loop is None and any(one.is_loop for one in [*(self.shown_as or self).family][1:])

    @property
    def is_extra(self) -> bool:
        """Whether it is a second version of a layer, or lies inside one."""
        return any(map(EXTRA.match, self.path.split("/")))

    @functools.cached_property
    def always_searches(self) -> bool:
        """Whether it is built as in search mode, also in training."""
        extra = EXTRA.match(self.path.rpartition("/")[2])
        return bool(extra and "search" in extra[1].split(".")) or bool(self.parent and self.parent.always_searches)

    @property
    def family(self) -> Iterator[LayerEntry]:
        """The entry and those around it."""
        entry: LayerEntry | None = self
        while entry is not None:
            yield entry
            entry = entry.parent

    def get(self, option: str) -> Any:
        return self.spec.get(option) if isinstance(self.spec, Mapping) else None

    @property
    def class_name(self) -> str:
        return name.lower() if isinstance(name := self.get("class"), str) else ""

    @functools.cached_property
    def cls(self) -> type[Layer]:
        """The class that it names, or `Layer` if there is none. Parsing reports that."""
        return LAYERS.get(self.class_name, Layer)

    @property
    def place(self) -> str:
        if self.shown_as is not None:
            return self.shown_as.place
        place = f"layer {self.path!r} ({self.class_name})" if self.class_name in LAYERS else f"layer {self.path!r}"
        return f"{origin}: {place}" if (origin := getattr(self.spec, "origin", None)) else place  # from the frontend


def input_path(key: str) -> str:
    return f"data:{key}"


class LayerTable:
    """Every entry of a network by its path. Those in `lattice` are taken out of their loop."""

    def __init__(self, network: object, keys: Collection[str], lattice: Collection[str] = ()) -> None:
        if not isinstance(network, Mapping):
            raise Error(f"the network must be a dict of layers, not {show(network)}", value=network)
        self.keys, self._lattice = keys, lattice
        self.entries: dict[str, LayerEntry] = {}
        self.registered: dict[str, LayerEntry] = {}
        self.resolved: set[Ref] = set()  # what the entries that were parsed so far refer to
        self.top = self._add_scope(network, None, 0)

    def _add_scope(
        self, network: Mapping[Any, Any], owner: LayerEntry | None, depth: int, body: str | None = None
    ) -> Scope:
        scope = Scope(owner)
        if owner is not None:
            scope.loop, scope.body = owner if owner.is_loop else owner.scope.loop, body or owner.scope.body
        for name, spec in network.items():
            if not isinstance(name, str) or not name or "/" in name or name.startswith(("data:", "base:", "prev:")):
                where = f"{owner.place}: " if owner else ""
                raise Error(
                    f"{where}{show(name)} cannot name a layer. Use text without '/', 'data:', 'base:' or 'prev:'."
                )
            if name.startswith("#") and name not in _REMARKS:
                raise Error(f"the network's entry {name!r} is not supported. Remove it.")
            if name not in _REMARKS:
                path = f"{body or owner.path}/{name}" if owner else name
                own = replace(scope, loop=None) if path in self._lattice else scope
                scope.entries[name] = self._add(
                    LayerEntry(path, spec, own, owner, owner.branch if owner else None), depth
                )
        return scope

    def _add(self, entry: LayerEntry, depth: int) -> LayerEntry:
        if depth > MAX_NESTING:
            raise Error(f"layer {show(entry.path)}: networks are nested more than {MAX_NESTING} deep")
        if len(self.entries) >= MAX_LAYERS:
            raise Error(f"the network has more than {MAX_LAYERS:,} layers")
        self.entries[entry.path] = entry
        with located(entry.place):
            if implied := entry.cls.implied_options(entry.path.rpartition("/")[2], entry.spec):
                entry.spec = {**entry.spec, **implied}
        if isinstance(key := entry.get("register_as_extern_data"), str) and not any(e.is_copy for e in entry.family):
            if key in self.registered:
                other = self.registered[key].path
                raise Error(f"{entry.place}: option 'register_as_extern_data': {other!r} registers {key!r} already")
            self.registered[key] = entry
        if entry.cls.nested_layers == "subnetwork":
            with located(entry.place):
                network = entry.cls.inner_network(entry.spec)
            if isinstance(network, Mapping):
                entry.inner = self._add_scope(network, entry, depth + 1)
                self._add_sources(entry, entry.inner)
        elif entry.is_loop:
            entry.inner = self._add_scope(entry.get("unit"), entry, depth + 1)
            self._add_sources(entry, entry.inner)
        elif entry.cls.nested_layers == "masked unit" and isinstance(entry.get("unit"), Mapping):
            entry.inner = Scope(entry, entry.scope.loop, entry.scope.body)
            self._add_sources(entry, entry.inner)
            unit = LayerEntry(f"{entry.path}/unit", entry.get("unit"), entry.inner, entry, entry.branch)
            entry.inner.entries["output"] = self._add(unit, depth + 1)
        elif entry.cls.nested_layers == "branches":
            if isinstance(spec := entry.get("condition"), Mapping):  # it becomes a layer beside the cond
                name = f"{entry.path.replace('/', ':')}:condition"
                beside = LayerEntry(f"{entry.path}/condition", spec, entry.scope, entry, entry.branch)
                entry.scope.entries[name] = self._add(beside, depth + 1)
                entry.spec = {**entry.spec, "condition": name}
            for name in ("true_layer", "false_layer"):
                if isinstance(spec := entry.get(name), Mapping):
                    path = f"{entry.path}/{name}"
                    branch = LayerEntry(path, spec, entry.scope, entry, path)
                    branch.path += "/rec" * branch.is_loop  # two blocks cannot have one name
                    entry.branches[name] = self._add(branch, depth + 1)
        elif entry.cls.nested_layers == "body" and isinstance(entry.get(BODY), Mapping):
            if entry.scope.loop is not None:
                raise Error(f"{entry.place}: it cannot be inside a rec layer. Make that a while_loop too.")
            entry.body = self._add_scope(entry.get(BODY), entry, depth + 1, f"{entry.path}/{BODY}")
            self._add_step_inputs(entry, entry.body)
        return entry

    def _add_step_inputs(self, loop: LayerEntry, body: Scope) -> None:
        """An entry for each key of `frames` and `state`. Parsing the loop reports what is ill-formed in those."""
        state, frames, growing = (
            given if isinstance(given := loop.get(name), Mapping) else {} for name in ("state", "frames", "growing")
        )
        shared = given if isinstance(given := loop.get("shared"), list | tuple) else ()
        specs: dict[str, tuple[type[Layer], dict[str, Any]]] = {
            key: (StepOf, {"from": name, "axis": loop.get("axis")}) for key, name in frames.items()
        }
        for key, pair in state.items():
            if isinstance(pair, list | tuple) and pair:
                specs[key] = Previous, {"initial": pair[0], "growing": growing.get(key, ()), "shared": key in shared}
        scope = replace(loop.scope, body=body.body)  # they are nodes of the body, but name the layers around it
        for key, (cls, spec) in specs.items():
            path, spec = f"{body.body}/data:{key}", {"class": None, **spec}
            entry = LayerEntry(path, spec, scope, loop, loop.branch, shown_as=loop, layer_class=cls)
            body.sources[key] = self.entries[path] = entry

    def _add_sources(self, entry: LayerEntry, inner: Scope) -> None:
        """A subnetwork's sources are copy layers of the enclosing scope."""
        given = entry.get("masked_from") if entry.is_premasked else entry.spec.get("from", "data")
        sources = list(given) if isinstance(given, list | tuple) else [given]
        options = {
            name: entry.spec[name] for name in InputOptions.fields if name in entry.spec.keys() - entry.cls.fields
        }
        groups = {"data": sources} if sources else {}
        if not entry.spec.get("concat_sources", True):
            groups = {str(i): [name] for i, name in enumerate(sources)}
            groups |= {name: [name] for name in sources if isinstance(name, str) and name not in groups}
            groups |= {"data": sources[:1]} if sources else {}
        for key, names in groups.items():
            spec = {"class": "copy", "from": names, **options}
            if entry.is_loop and entry.get("axis") is not None:
                spec |= {"class": "reinterpret_data", "set_axes": {"T": entry.get("axis")}}
            source = LayerEntry(f"{entry.path}/data:{key}", spec, entry.scope, entry, entry.branch, shown_as=entry)
            inner.sources[key] = self.entries[source.path] = source

    def resolve(self, scope: Scope, name: str) -> Ref:
        self.resolved.add(ref := self._resolve(scope, name))
        return ref

    def _resolve(self, scope: Scope, name: str) -> Ref:
        loops = scope.loops
        while name.startswith("base:"):
            if scope.owner is None:
                raise Error(f"{name!r} reaches outside the network. 'base:' is for layers of a subnetwork or a loop.")
            scope, name = _around(scope), name.removeprefix("base:")
        if name.startswith("prev:") or name == ":i":
            if scope.loop is None and scope.owner is not None and scope.owner.is_loop:
                raise Error(f"a layer of the lattice cannot read {name!r}. Copy that to a layer, and read the copy.")
            if scope.loop is None:
                raise Error(f"{name!r} has a meaning only inside a loop")
            if name == ":i":
                return Ref(scope.loop.path, view="index", loop=scope.loop.path)
            now = self._resolve(scope, name.removeprefix("prev:")) if name.count("prev:") == 1 else None
            if now is None or now.view is not None or self.loop_of(now.path) is not scope.loop:
                raise Error(f"{name!r} must name a layer of the loop. Copy the value to one, and take 'prev:' of that.")
            return now._replace(view="previous", loop=scope.loop.path, held=False)
        is_key = name not in scope.entries and (name == "data" or name.startswith("data:"))
        ref = self.resolve_key(scope, name.partition(":")[2] or "data") if is_key else self._layer(scope, name)
        home = self.loop_of(ref.path)
        if home is not None and home not in loops:
            if home.scope.loop not in (None, *loops):
                raise Error(f"{name!r} lies in an inner loop. Copy it to a layer of the outer one, and read that.")
            return ref._replace(view="stacked", loop=home.path)
        return stepped(ref, scope) if is_key and home is not scope.loop else ref

    def loop_of(self, path: str) -> LayerEntry | None:
        return self.entries[path].scope.loop if path in self.entries else None

    def _layer(self, scope: Scope, name: str) -> Ref:
        (head, slash, rest), held = name.partition("/"), False
        if head not in scope.entries and (original := scope.entries.get(EXTRA.sub("", head))):
            path = original.path.removesuffix(EXTRA.sub("", head)) + head
            copy = LayerEntry(path, original.spec, scope, original.parent, original.branch, is_copy=True)
            scope.entries[head] = self._add(copy, sum(1 for _ in original.family) - 1)
        while slash and head in scope.entries and (inner := scope.entries[head].inner):
            if _is_masked(inner):
                inner, held = inner.entries["output"].inner or inner, held or inner.loop is not None
            scope, (head, slash, rest) = inner, rest.partition("/")
        if head in scope.entries:
            return Ref(scope.entries[head].path, rest if slash else None, held=held)
        if scope.owner is not None and head in _around(scope).entries:
            hint = f"Did you mean 'base:{head}'?"
        elif head in self.keys:
            hint = f"Did you mean 'data:{head}'?"
        else:
            hint = suggest(EXTRA.sub("", head), [*scope.entries, "data"])
        raise Error(f"unknown layer {show(name)}. {hint}")

    def resolve_key(self, scope: Scope, key: str, *, is_target: bool = False) -> Ref:
        """A data key with all its frames, even inside a loop."""
        known = [*self.keys, *self.registered]
        while scope.owner is not None:
            own_key = "data" if key == "source" and scope.owner.is_loop else key
            if own_key in scope.sources and not (is_target and key in self.keys):
                return Ref(scope.sources[own_key].path)
            known += scope.sources
            scope = scope.owner.scope
        if key in self.registered:
            return Ref(self.registered[key].path)
        if key not in self.keys:
            raise Error(f"extern_data has no key {show(key)}. {suggest(key, known)}")
        return Ref(input_path(key))


def stepped(ref: Ref, scope: Scope) -> Ref:
    """Inside a loop, a data key means its current frame."""
    return ref if scope.loop is None else ref._replace(view="step", loop=scope.loop.path)


def _is_masked(scope: Scope) -> bool:
    return scope.owner is not None and scope.owner.cls.nested_layers == "masked unit"


def _around(scope: Scope) -> Scope:
    """What "base:" means. A masked_computation and its unit count as one level."""
    outer = scope.owner.scope if scope.owner else scope
    return _around(outer) if _is_masked(outer) else outer
