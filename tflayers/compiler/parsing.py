"""The second pass: turns one entry into a `Layer`, its common options and its references."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tflayers.compiler.common_options import CommonOptions, InputOptions, Reuse, ReuseOne
from tflayers.compiler.dim_substitution import with_changed_dims
from tflayers.compiler.layer_table import MAX_NESTING, LayerEntry, LayerTable, Ref, stepped
from tflayers.errors import Error, ErrorList, closest, in_option, show, suggest
from tflayers.layers.containers import Branch
from tflayers.layers.core.layer import LAYERS, Layer, LayerRef, SourcePart
from tflayers.layers.loop import LoopLayer
from tflayers.layers.loop_access import RecUnstackLayer
from tflayers.layers.losses import LOSSES, Loss
from tflayers.layers.search import TARGET, ChoiceLayer, JointChoice
from tflayers.layers.target_labels import ScoredTarget, TargetLabel, TargetLabels
from tflayers.layers.unsupported import unrunnable_loss
from tflayers.options import convert_option, from_mapping, refusals
from tflayers.tensor import Dim
from tflayers.tensor.axes import Axes

# Classes of the dialect that we know of, so that they get a refusal and not a guess at a misspelling.
_UNSUPPORTED_CLASSES = frozenset("kenlm hdf_dump".split()) | {
    *("batch_softmax", "concat_attention", "gauss_window_attention", "image_summary", "framewise_statistics"),
    *("synthetic_gradient", "tikhonov_regularization"),
}


class DerivedParam(NamedTuple):
    """A parameter that `reuse_params` replaces by a function of another layer's parameters, or by a layer's output."""

    options: ReuseOne
    owner: LayerEntry | None
    source: Ref | None


@dataclass(frozen=True)
class ParsedEntry:
    entry: LayerEntry
    layer: Layer
    written: Layer  # `layer`, unless this mode puts another in its place
    common: CommonOptions
    input: InputOptions
    loss: Loss | None
    sources: tuple[Ref, ...]
    refs: Mapping[LayerRef, Ref]
    target: Ref | None
    size_target: Ref | None
    owners: Mapping[str | None, LayerEntry | None]  # of shared parameters, by their names. The key None means all.
    warnings: tuple[str, ...] = ()
    lengths_from: tuple[Ref, ...] = ()
    loss_refs: Mapping[LayerRef, Ref] = field(default_factory=dict)
    frames: Ref | None = None  # for a loop: its source
    limits: Mapping[LayerRef, Ref] = field(default_factory=dict)  # for a loop: the layers in `max_seq_len`
    masks: tuple[Ref, ...] = ()  # of each masked_computation that holds it, from the innermost on
    initial: Ref | None = None  # the layer that `initial_output` names
    derived: Mapping[str | None, DerivedParam] = field(default_factory=dict)  # by name, as `owners`
    unit: tuple[ParsedEntry, ...] = ()  # for a loop: its needed entries, each after those that it reads in a step

    @property
    def same_step_refs(self) -> list[Ref]:
        """What its nodes read."""
        optional = (
            ref for ref in (self.size_target, *self.masks, *(one.source for one in self.derived.values())) if ref
        )
        return [*self.sources, *self.refs.values(), *self.lengths_from, *optional]

    @property
    def all_refs(self) -> list[Ref]:
        return [
            *self.same_step_refs,
            *self.limits.values(),
            *self.loss_refs.values(),
            *(ref for ref in (self.target, self.frames, self.initial) if ref),
        ]

    @property
    def outer_refs(self) -> list[Ref]:
        """`all_refs`, and for a loop what its unit reads from outside."""
        inner, path = {one.entry.path for one in self.unit}, self.entry.path
        refs = [*self.all_refs, *(ref for one in self.unit for ref in one.outer_refs)]
        return [
            ref
            for ref in refs
            if ref.read_from not in inner and (ref.view, ref.loop) not in (("stacked", path), ("index", path))
        ]

    def with_dims(self, change: Callable[[Dim], Dim]) -> ParsedEntry:
        options = self.layer, self.common, self.input
        if (changed := with_changed_dims(options, change)) is options:
            return self
        return replace(self, layer=changed[0], common=changed[1], input=changed[2])


def parse_entry(table: LayerTable, entry: LayerEntry, default_target: str, search: bool) -> ParsedEntry:
    cls, spec = _layer_class(entry), dict(entry.spec)
    del spec["class"]
    search = search or entry.always_searches
    if cls.source_option and spec.get(cls.source_option) is not None:
        if spec.get("from"):
            raise Error(f"{cls.source_option!r} is another name for 'from'. Remove one.", option=cls.source_option)
        spec["from"] = convert_option(cls.source_option, spec[cls.source_option], str)
    names, axes = _source_names(cls, spec.pop("from", None if cls.takes == "none" else "data"))
    if cls is ChoiceLayer and len(names) > 1:
        cls = JointChoice
    if axes:
        if "axes" in spec:
            raise Error("the axes are given in 'from' and in 'axes'. Remove one.")
        spec["axes"] = axes
    if cls is RecUnstackLayer and spec.get("axis") is None and entry.scope.loop is not None:
        spec["axis"] = entry.scope.loop.get("axis")
    if entry.branches:
        spec |= {name: Branch(name) for name in entry.branches}
    misplaced = [name for name in InputOptions.fields if name in spec and name not in cls.fields]
    if misplaced and cls.takes != "joined":
        raise Error(
            f"this class has no option {misplaced[0]!r}. Put a copy layer with it before this one.", option=misplaced[0]
        )
    known = {"from": None, **cls.fields, **CommonOptions.fields, **InputOptions.fields}
    if plain := [name for name in spec if name not in known and name in vars(cls).get("__annotations__", ())]:
        raise Error(f"{cls.__name__}.{plain[0]} is no option. Declare it as `{plain[0]}: ... = option(...)`.")
    errors = ErrorList()
    errors.add(*refusals(spec, known, (*cls.unsupported, *CommonOptions.unsupported)))
    errors.raise_any()
    spec = {name: value for name, value in spec.items() if name in known}
    layer = cls(**{name: spec.pop(name) for name in cls.fields if name in spec})
    input_options = InputOptions(**{name: spec.pop(name) for name in InputOptions.fields if name in spec})
    common = CommonOptions(**spec)
    norm_options = {} if isinstance(common.batch_norm, bool) else vars(common.batch_norm)
    if named := [name for name, value in norm_options.items() if isinstance(value, LayerRef)]:
        raise Error(
            f"option 'batch_norm': {named[0]!r} cannot name a layer here. Use the class batch_norm.",
            option="batch_norm",
        )

    def resolve(option: str, name: str) -> Ref:
        with in_option(option):
            return table.resolve(entry.scope, name)

    def resolve_target(option: str, name: str) -> Ref:
        if name.startswith("layer:"):
            return resolve(option, name.removeprefix("layer:"))
        with in_option(option):
            return table.resolve_key(entry.scope, name, is_target=True)

    layer = layer.with_named_layers(functools.partial(_find_layer, table, entry))
    names = () if entry.is_premasked and entry.is_in_lattice else names
    sources = tuple(resolve("from", _with_part(name, layer.source_part())) for name in names)
    if cls is RecUnstackLayer and any(
        ref.view or table.loop_of(ref.path) is entry.scope.loop for ref in sources if entry.scope.loop
    ):
        raise Error("option 'from' must name a layer outside the loop, as in 'base:<name>'", option="from")
    loss = _loss(entry, common)
    around = entry.scope.loop and entry.scope.loop.get("target")
    around = around[0] if isinstance(around, list | tuple) and around else around
    choice = layer if isinstance(layer, ChoiceLayer) else None
    if len(common.targets) > 1 and not entry.is_loop and not (choice and len(common.targets) == len(names)):
        raise Error("option 'target': only a loop, or a choice with as many sources, takes several", option="target")
    further_targets = [resolve_target("target", name) for name in common.targets[1:]]
    needs_target = (loss is not None and loss.needs_target) or (choice is not None and not (search or choice.search))
    key = next(iter(common.targets), None) or (
        (around if isinstance(around, str) else default_target) if needs_target else None
    )
    notes, written = [], layer
    try:
        target = resolve_target("target", key) if key else None
    except Error as error:
        if loss is not None or layer.uses_target:
            raise
        target = None
        notes.append(f"{error} (This layer has no use for a target.)")
    if entry.inner is not None:  # its sources and their dropout belong to the entries inside
        if "output" not in entry.inner.entries:
            raise Error(
                f"the {'unit' if entry.is_loop else 'subnetwork'} has no layer 'output'. Give that name to its result."
            )
        output = Ref(entry.inner.entries["output"].path)
        sources = (output._replace(view="stacked", loop=entry.path) if table.loop_of(output.path) is entry else output,)
        input_options = InputOptions()
    elif not sources and cls.takes != "none":
        raise Error("option 'from' is empty, but this class needs a source", option="from")
    elif choice is not None:
        if entry.loop_path is None:
            raise Error("a choice belongs in the unit of a loop. To pick each frame's best class, reduce by 'argmax'.")
        if not (search if choice.search is None else choice.search):
            if len(further_targets) != len(sources) - 1:
                raise Error("option 'target': a choice that does not search needs one for each source", option="target")
            labels = [_current_label(table, entry, one, "with 'search': False") for one in (target, *further_targets)]
            adds = search if choice.add_to_beam_scores is None else choice.add_to_beam_scores
            if adds and choice.picks_class() and _has_beam(table, entry, search):
                layer, sources = ScoredTarget(input_type=choice.input_type), (*labels, *sources)
            else:
                layer, sources = (TargetLabels(), (labels[0], *labels)) if labels[1:] else (TargetLabel(), (*labels,))
        elif choice.add_to_beam_scores is False:
            raise Error("option 'add_to_beam_scores': a choice that searches must. Set 'search' to False too.")

    def resolve_ref(option: str, ref: LayerRef) -> Ref:
        if isinstance(ref, SourcePart):
            return sources[0]._replace(part=ref.name)
        return (
            _in_branch(table, entry, ref)
            if isinstance(ref, Branch)
            else resolve(option, _with_part(ref.name, ref.part))
        )

    unread = ["mask"] * (entry.is_premasked and entry.is_in_lattice)
    refs = {
        ref: resolve_ref(name, ref)
        for name, value in (*vars(layer).items(), (layer.option_of_further_refs, layer.further_refs()))
        if name not in unread
        for ref in (
            value if isinstance(value, tuple | list) else value.values() if isinstance(value, dict) else [value]
        )
        if isinstance(ref, LayerRef)
    }
    if layer is choice and choice.cheating:
        refs[TARGET] = _current_label(table, entry, target, "with 'cheating'")
    size_target = None if layer.may_name_loop_size and common.size_target == around else common.size_target
    shared = _owner_names(common).items()
    owners = {name: _owner(table, resolve("reuse_params", other)) if other else None for name, other in shared}
    return ParsedEntry(
        entry,
        layer,
        written,
        common,
        input_options,
        loss,
        sources,
        refs,
        target,
        resolve_target("size_target", size_target) if size_target else None,
        owners,
        warnings=tuple(notes),
        lengths_from=tuple(resolve("lengths_from", name) for name in common.lengths_from),
        loss_refs={ref: resolve("loss_opts", ref.name) for ref in (loss.refs if loss else ())},
        derived={
            name: DerivedParam(
                one, owners[name], resolve("reuse_params", one.layer_output) if one.layer_output else None
            )
            for name, one in _derivations(entry, common).items()
        },
        **_loop_refs(table, entry, layer),
    )


def _find_layer(
    table: LayerTable, entry: LayerEntry, name: str, through_copies: bool, *, in_loops: bool = True
) -> Layer | None:
    for _ in range(MAX_NESTING):
        ref = table.resolve(entry.scope, name)
        if ref.part is not None or ref.path not in table.entries:
            return None
        entry = table.entries[ref.path]
        if entry.loop_path is not None and not in_loops:
            return None
        if through_copies and entry.cls.nested_layers == "subnetwork":
            name = f"{entry.path.rpartition('/')[2]}/output"
        elif through_copies and entry.class_name == "copy" and isinstance(entry.get("from"), str):
            name = entry.get("from")
        else:
            with contextlib.suppress(Error):  # parsing that entry reports it
                cls = _layer_class(entry)
                return cls(**{key: entry.spec[key] for key in cls.fields if key in entry.spec})
            break
    return None


def _has_beam(table: LayerTable, entry: LayerEntry, search: bool) -> bool:
    """Whether a choice of the entry's loop searches."""
    choices = (one for one in table.entries.values() if one.cls.is_choice and one.loop_path == entry.loop_path)
    return any(search if one.get("search") is None else one.get("search") for one in choices)


def _current_label(table: LayerTable, entry: LayerEntry, target: Ref | None, why: str) -> Ref:
    if target is None:
        raise Error(f"{why}, the option 'target' is needed")
    home = table.entries[target.path].loop_path if target.path in table.entries else None
    if home and (home == entry.loop_path or entry.scope.loop is None or target.view):
        return target
    if entry.scope.loop is None:
        raise Error("option 'target': in a while_loop, it must be a key of 'frames', or 'layer:<a layer of the body>'")
    return stepped(target, entry.scope)


def _in_branch(table: LayerTable, entry: LayerEntry, ref: Branch) -> Ref:
    if entry.body is not None:
        with in_option(ref.name):
            return table.resolve(entry.body, ref.member or "output")
    branch = entry.branches[ref.name]
    if ref.member is None:
        return Ref(branch.path)
    with in_option(ref.name):
        if branch.inner is None:
            raise Error(f"it must be a subnetwork, to have the layer {ref.member!r}")
        return table.resolve(branch.inner, ref.member)


def _loop_refs(table: LayerTable, entry: LayerEntry, layer: Layer) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if isinstance(layer, LoopLayer) and entry.inner is not None:
        found["frames"] = Ref(entry.inner.sources["data"].path) if "data" in entry.inner.sources else None
        with in_option("max_seq_len"):
            named = layer.max_seq_len.refs if layer.max_seq_len else ()
            found["limits"] = {ref: table.resolve(entry.scope, ref.name.removeprefix("base:")) for ref in named}
    for masked in (outer for outer in entry.family if outer is not entry and outer.masked_unit):
        is_source = entry.shown_as is masked and not masked.is_premasked
        holds_state = masked.scope.loop is entry.scope.loop is not None
        # Outside a loop the mask selects the source's frames. Inside, it holds the unit's state.
        if isinstance(masked.get("mask"), str) and (is_source or holds_state):
            with in_option("mask"):
                found["masks"] = (*found.get("masks", ()), table.resolve(masked.scope, masked.get("mask")))
    initial = entry.get("initial_output")
    has_use = entry.scope.loop is not None or entry.adds_initial_output
    if has_use and isinstance(initial, str) and initial not in ("zeros", "ones", "var"):
        with in_option("initial_output"):
            found["initial"] = table.resolve(entry.scope, initial)
    return found


def _with_part(name: str, part: str | None) -> str:
    return name if part is None else f"{name}/{part}"


def _layer_class(entry: LayerEntry) -> type[Layer]:
    if entry.layer_class is not None:
        return entry.layer_class
    if not isinstance(entry.spec, Mapping):
        raise Error(f'a layer is a dict such as {{"class": "linear", ...}}, not {show(entry.spec)}', value=entry.spec)
    if "class" not in entry.spec:
        near = closest("class", map(str, entry.spec))
        raise Error(f"the option 'class' is missing. {f'Is {near!r} meant for it?' if near else 'Add it.'}")
    if entry.is_loop:
        return LoopLayer
    if entry.class_name in LAYERS:
        return LAYERS[entry.class_name]
    given = entry.spec["class"]
    if entry.class_name in _UNSUPPORTED_CLASSES:
        message = f"the class {entry.class_name!r} is not supported. The layer reference lists those that are."
    else:
        message = f"unknown class {show(given)}. {suggest(given, LAYERS)}"
    raise Error(message, option="class", value=given)


def _source_names(cls: type[Layer], given: object) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The names in `from`, and the axes that come with them for a class that takes pairs."""
    plain_names = str | tuple[str, ...] | None
    parsed = convert_option(
        "from", given, plain_names | tuple[tuple[str, Axes], ...] if cls.takes == "pairs" else plain_names
    )
    items: tuple[Any, ...] = (parsed,) if isinstance(parsed, str) else parsed or ()
    if items and cls.takes == "none":
        raise Error("this class takes no source. Remove the option 'from'.", option="from")
    if items and isinstance(items[0], tuple):
        return tuple(name for name, _ in items), tuple(axis for _, axis in items)
    return items, ()


def _loss(entry: LayerEntry, common: CommonOptions) -> Loss | None:
    if common.loss is None:
        return None
    if unrunnable := unrunnable_loss(common.loss, common.loss_opts or {}):
        return unrunnable
    if common.loss not in LOSSES:
        with in_option("loss"):
            raise Error(f"unknown loss {show(common.loss)}. {suggest(common.loss, LOSSES)}")
    if entry.is_private:
        raise Error(
            "a branch of a cond, an inner loop or the body of a while_loop cannot have a loss. "
            "Give it to a layer outside."
        )
    with in_option("loss_opts"):
        return from_mapping(LOSSES[common.loss], common.loss_opts or {})


def _owner_names(common: CommonOptions) -> dict[str | None, str | None]:
    reuse = common.reuse_params
    if not isinstance(reuse, Reuse):
        return {} if reuse is None else {None: reuse}
    names: dict[str | None, str | None] = {None: reuse.reuse_layer} if reuse.reuse_layer or reuse.derives else {}
    return names | {
        name: one.reuse_layer if isinstance(one, ReuseOne) else one for name, one in (reuse.map or {}).items()
    }


def _derivations(entry: LayerEntry, common: CommonOptions) -> dict[str | None, ReuseOne]:
    if not isinstance(reuse := common.reuse_params, Reuse):
        return {}
    named: list[tuple[str | None, object]] = [(None, reuse), *(reuse.map or {}).items()]
    found = {name: one for name, one in named if isinstance(one, ReuseOne) and one.derives}
    if found and (entry.inner is not None or entry.branches):
        raise Error("option 'reuse_params': give 'custom' and 'layer_output' to the inner layer with the parameter")
    return found


def _owner(table: LayerTable, ref: Ref) -> LayerEntry:
    if ref.path not in table.entries or ref.part is not None:
        raise Error(f"option 'reuse_params': {ref.path!r} is no layer with parameters", option="reuse_params")
    return table.entries[ref.path]
