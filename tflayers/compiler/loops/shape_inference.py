"""Turns a `rec` layer's network into a `Loop`: finds its steps and its state, and infers its entries."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tflayers.compiler.layer_table import Ref
from tflayers.compiler.loops.choices import with_search
from tflayers.compiler.loops.initial_outputs import start_from
from tflayers.compiler.loops.state_templates import AddEntry, add_previous, current_template, first_templates
from tflayers.compiler.objectives import add_objective
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Loop, Port
from tflayers.compiler.shape_inference import Inferred, ShapeInference
from tflayers.errors import Error, in_option, located
from tflayers.layers.constants import ConstantLayer
from tflayers.layers.loop import DEFAULT_MAX_STEPS, LoopLayer, MaxSteps, StepOf, need_one_count
from tflayers.layers.masked_computation import Held
from tflayers.layers.reinterpret import ReinterpretDataLayer, Relabel
from tflayers.layers.reshape import SqueezeLayer
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.axes import find_axis
from tflayers.tensor.dim import leaves, owned_dim, single_step_dim
from tflayers.tensor.matching import match_dims

_MAX_PASSES = 12  # each carries a changed template across one more `prev:`


def add_loop(templates: ShapeInference, loop: ParsedEntry, *, search: bool) -> dict[str, Inferred]:
    """Adds the entries of its unit. The loop's own entry follows them."""

    def add(parsed: ParsedEntry) -> dict[str, Inferred]:
        inner = add_loop(templates, parsed, search=search) if parsed.unit else {}
        with located(parsed.entry.place):
            return inner | {parsed.entry.path: templates.add(parsed)}

    unit, path = loop.unit, loop.entry.path
    with located(loop.entry.place):
        templates.loops[path] = _timing(templates, loop, unit, search=search)
    previous = list(
        dict.fromkeys(ref for one in unit for ref in one.outer_refs if (ref.view, ref.loop) == ("previous", path))
    )
    first_node, results = len(templates.nodes), _infer_unit(templates, unit, previous, add)
    for ref in previous:
        with located(templates.added[ref.path].entry.place):
            _close_cycle(templates, results, ref)
    _start_held(templates, results, first_node, path)
    with located(loop.entry.place):
        _finish(templates, loop, unit)
    for parsed in unit:
        with located(parsed.entry.place):
            add_objective(templates, parsed, results[parsed.entry.path], search=search)
    return results


def _timing(templates: ShapeInference, loop: ParsedEntry, unit: Sequence[ParsedEntry], *, search: bool) -> Loop:
    layer, path = loop.layer, loop.entry.path
    assert isinstance(layer, LoopLayer)
    choices = [parsed for parsed in unit if parsed.layer.is_choice]
    forced = [parsed.sources[0] for parsed in unit if parsed.written.is_choice and not parsed.layer.is_choice]
    has_end = any(parsed.entry.path == f"{path}/end" for parsed in unit)
    # A choice that cheats has nothing to keep in the beam once its target has ended.
    cheats = any(parsed.entry.get("cheating") for parsed in choices)
    has_limit = layer.max_seq_len is not None or layer.max_seq_len_via is not None
    if layer.max_seq_len is not None and layer.max_seq_len_via is not None:
        raise Error("give 'max_seq_len' or 'max_seq_len_via', not both")
    # A search that aligns a known sequence has that sequence's length.
    aligns = loop.size_target is not None and bool(choices) and (cheats or bool(forced))
    ends_by_itself = search and choices and not cheats and not aligns and (has_end or has_limit)
    targets = [loop.size_target, loop.target, *forced, *(parsed.target for parsed in choices)]
    given = [loop.frames] if ends_by_itself else [loop.frames, *targets]
    frames = next((templates.port(Ref(ref.path, ref.part)) for ref in given if ref is not None), None)
    with in_option("axis"):
        frames, steps = _along_axis(templates, loop, unit, frames)
    if frames is None and not has_end and not has_limit:
        raise Error("nothing ends the loop. Give it 'from' or 'target', or a layer 'end', or 'max_seq_len'.")
    with in_option("from"):
        if frames is not None and loop.entry.scope.loop and templates.data(frames).time_dim is None:
            raise Error(
                "its source has no time axis to loop over. To take one step in each step of the outer loop, use the "
                "class 'subnetwork'."
            )
        frames_time = frames and find_axis(templates.data(frames), "T")
    may_end_early = has_end and not aligns and (bool(choices) or not any(targets))
    time = frames_time if frames_time is not None and not may_end_early else steps or owned_dim(None, path, "steps")
    options = layer.optimize_move_layers_out, layer.back_prop is not False, layer.include_eos
    return Loop(
        path,
        path,
        loop.entry.place,
        time,
        frames,
        frames_time,
        *options,
        outer=loop.entry.loop_path,
        branch=loop.entry.branch,
    )


def _along_axis(
    templates: ShapeInference, loop: ParsedEntry, unit: Sequence[ParsedEntry], frames: Port | None
) -> tuple[Port | None, Dim | None]:
    """The loop's frames, given `rec_unstack` and the option `axis`; and any new Dim that names its steps."""
    assert isinstance(loop.layer, LoopLayer)
    axis = loop.layer.axis
    if frames is None and (unstack := next((one for one in unit if isinstance(one.layer, StepOf)), None)):
        assert isinstance(unstack.layer, StepOf)
        with located(unstack.entry.place):
            time = unstack.layer.frames_axis(templates.data(source := templates.port(unstack.sources[0])))
        frames = templates.helper(loop, ReinterpretDataLayer(set_axes={"T": time}), source)
    if axis is None or loop.frames is not None:  # the source has made that axis its time
        return frames, None
    if not isinstance(axis, Dim) or axis == single_step_dim:
        raise Error("without a source, it must be a Dim for the steps. For a single step, use the class 'subnetwork'.")
    if frames is not None:
        time = find_axis(templates.data(frames), "T")
        return frames if time == axis else templates.helper(loop, Relabel(pairs={time: axis}), frames), None
    if any(leaf not in templates.dim_nodes for leaf in leaves(axis)):
        return None, axis
    frames = templates.helper(loop, ConstantLayer(shape=(batch_dim, axis)))
    return templates.helper(loop, ReinterpretDataLayer(set_axes={"T": axis}), frames), None


def _infer_unit(
    templates: ShapeInference, unit: Sequence[ParsedEntry], previous: Sequence[Ref], add: AddEntry
) -> dict[str, Inferred]:
    """Infers the unit until each `prev:` has the template of its layer. The first pass nearly always confirms them."""
    assumed = first_templates(templates, unit, previous, add)
    for _ in range(_MAX_PASSES):
        mark, results = templates.mark(), dict[str, Inferred]()
        for ref, template in assumed.items():
            add_previous(templates, ref, template)
        for parsed in unit:
            results |= add(parsed)
        found = {ref: current_template(templates, ref) for ref in previous}
        if not (changed := [ref for ref in previous if not _alike(found[ref], assumed[ref])]):
            return results
        assumed = found
        templates.undo(mark)
    place, template = templates.added[changed[0].path].entry.place, assumed[changed[0]]
    raise Error(f"{place}: it must have one shape at every step, but grows to {template} through its own 'prev:'")


def _alike(a: Data, b: Data) -> bool:
    same_axes = len(match_dims(a, b)) == len(a.dims) == len(b.dims)
    return same_axes and (a.dtype, a.sparse, a.dim, a.shape) == (b.dtype, b.sparse, b.dim, b.shape)


def _finish(templates: ShapeInference, parsed: ParsedEntry, unit: Sequence[ParsedEntry]) -> None:
    """Finds what ends a free-running loop, and what prunes its hypotheses."""
    path = parsed.entry.path
    loop = templates.loops[path]
    layer, end, limit = parsed.layer, None, None
    assert isinstance(layer, LoopLayer)
    if loop.time != loop.frames_time:
        end = templates.port(Ref(f"{path}/end")) if templates.has(Ref(f"{path}/end")) else None
        if end is not None and set(templates.data(end).shape) == {1}:  # as a sigmoid's single feature gives it
            end = templates.helper(templates.added[f"{path}/end"], SqueezeLayer(axis="static"), end)
        if end is not None and ((data := templates.data(end)).dtype != "bool" or data.shape):
            raise Error(f"the layer 'end' is {data}, but must be one bool for each sequence. Use compare, and squeeze.")
        with in_option("max_seq_len"):
            if layer.max_seq_len is not None:
                named = [templates.port(parsed.limits[ref]) for ref in layer.max_seq_len.refs]
                limit = templates.helper(parsed, MaxSteps(limit=layer.max_seq_len), *named)
            elif layer.max_seq_len_via is not None:
                limit = templates.port(parsed.refs[layer.max_seq_len_via])
                need_one_count(templates.data(limit), "max_seq_len_via")
            elif loop.frames is None:
                limit = templates.helper(parsed, ConstantLayer(value=DEFAULT_MAX_STEPS))
    templates.loops[path] = with_search(templates, replace(loop, end=end, limit=limit))


def _close_cycle(templates: ShapeInference, results: Mapping[str, Inferred], ref: Ref) -> None:
    """Ties a `prev:` to its layer, and to that layer's first value."""
    index, mask = templates.ports[ref].node, templates.mask(templates.added[ref.path])
    templates.need_fixed_lengths(templates.nodes[index].out, ref.loop or "", "read with 'prev:'")
    start_from(templates, results, index, ref)
    templates.nodes[index] = replace(
        templates.nodes[index], mask=mask, feedback=templates.port(Ref(ref.path, ref.part))
    )


def _start_held(templates: ShapeInference, results: Mapping[str, Inferred], first_node: int, loop: str) -> None:
    """Gives each value that a mask holds the one that it has until the mask is first true."""
    held_views = {port.node: ref for ref, port in templates.ports.items() if ref.held and ref.view is None}
    for index, node in enumerate(templates.nodes[first_node:], first_node):
        if isinstance(node.layer, Held) and node.loop == loop:
            parsed = templates.added[node.path]
            ref = held_views.get(index) or (Ref(node.path) if parsed.entry.masked_unit else parsed.sources[0])
            if ref.path in results and (index in held_views or len(parsed.sources) == 1):
                with located(node.place):
                    start_from(templates, results, index, ref)
