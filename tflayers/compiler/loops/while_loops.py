"""Turns a `while_loop` into a `Loop`.

Its state is explicit and has the templates of its first values, so the entries of its body are inferred once, like any
others. This closes their cycles, and adds the loop's results.
"""

from __future__ import annotations

from dataclasses import replace

from tflayers.compiler.layer_table import Ref
from tflayers.compiler.loops.choices import pruning_choices, with_search
from tflayers.compiler.parsing import ParsedEntry
from tflayers.compiler.plan import Loop, Node, Port
from tflayers.compiler.shape_inference import ShapeInference
from tflayers.errors import Error
from tflayers.layers.constants import ConstantLayer
from tflayers.layers.containers import Branch
from tflayers.layers.core.layer import LayerRef
from tflayers.layers.core.value import without
from tflayers.layers.loop import (
    BODY,
    DEFAULT_MAX_STEPS,
    Growth,
    LastState,
    Stacked,
    StepCount,
    WhileLoopLayer,
    need_one_count,
)
from tflayers.tensor import Data, batch_dim
from tflayers.tensor.data import renamed
from tflayers.tensor.dim import leaves


def add_while_loop(templates: ShapeInference, parsed: ParsedEntry) -> ParsedEntry:
    """Returns the entry as an identity, whose source is the number of steps."""
    layer, entry, key = parsed.layer, parsed.entry, f"{parsed.entry.path}/{BODY}"
    assert isinstance(layer, WhileLoopLayer)
    _check_keys(layer)
    ports = {ref: templates.port(at) for ref, at in parsed.refs.items()}
    loop = templates.loops[key] = with_search(templates, _loop(templates, parsed, layer, ports))
    body = [node for node in templates.nodes if f"{node.loop}/".startswith(f"{key}/")]
    if loop.within is None and (beam := templates.beam_of(port.node for port in ports.values())):
        loop = templates.loops[key] = replace(loop, within=beam)

    out = Data(entry.path, [batch_dim], "int32")
    count = Node(
        entry.path, entry.place, StepCount(loop=key), out, branch=entry.branch, loop=entry.loop_path, beam=loop.beam
    )
    templates.ports[Ref(key)] = templates.add_result(count)

    def add_part(name: str, node: Node) -> None:
        node = replace(node, out=renamed(node.out, f"{entry.path}/{name}"))
        templates.ports[Ref(entry.path, name)] = templates.add_result(node)

    for name, (_, later) in layer.state.items():
        state, feedback = ports[Branch(BODY, f"data:{name}")], ports[Branch(BODY, later)]
        growths = [Growth(*dims) for dims in layer.growing.get(name, ())]
        x, got = templates.data(state), templates.data(feedback)
        wanted = x.replacing({one.current: one.next for one in growths})
        if {batch_dim, *got.dims} != set(wanted.dims) or got.dtype != wanted.dtype:
            raise Error(
                f"state {name!r}: its next value must be {wanted}, with the same Dims, but {got.name!r} is {got}"
            )
        templates.nodes[state.node] = replace(templates.nodes[state.node], feedback=feedback)
        lasts = {one.current: one.last for one in growths}
        last = replace(count, layer=LastState(loop=key), out=x.replacing(lasts), sources=(state,))
        add_part(name, replace(last, new_dims=tuple(lasts.values())))
    own_dims = {dim for node in body for dim in node.new_dims}
    for name in layer.stacked:
        y = templates.data(port := ports[Branch(BODY, name)])
        if any(own_dims.intersection(leaves(dim)) for dim in y.dims):
            raise Error(f"option 'stacked': {y.name!r} {y} has an axis that changes from step to step")
        out = y.with_dims([batch_dim, loop.time, *without(y.dims, batch_dim)], time_dim=loop.time)
        add_part(name, replace(count, layer=Stacked(loop=key), out=out, sources=(port,)))
    return replace(parsed, sources=(Ref(key),), refs={})


def _check_keys(layer: WhileLoopLayer) -> None:
    if twice := [name for name in (*layer.frames, *layer.stacked) if name in layer.state]:
        raise Error(f"{twice[0]!r} is a key of 'state', so it cannot be in 'frames' or 'stacked' too. Rename it.")
    for option, names in (("growing", layer.growing), ("shared", layer.shared)):
        if unknown := [name for name in names if name not in layer.state]:
            raise Error(f"option {option!r}: {unknown[0]!r} is no key of 'state'")


def _loop(templates: ShapeInference, parsed: ParsedEntry, layer: WhileLoopLayer, ports: dict[LayerRef, Port]) -> Loop:
    entry, axis, key = parsed.entry, layer.axis, f"{parsed.entry.path}/{BODY}"
    start, end = ports[layer.condition] if layer.condition else None, ports.get(Branch(BODY, "output"))
    for x in (templates.data(port) for port in (start, end) if port):
        if x.dtype != "bool" or x.shape:
            raise Error(f"{x.name!r} {x} must be one bool for each sequence. Use compare, and reduce.")
    given, limit, frames = layer.max_seq_len, None, None
    if leaves(axis) != [axis] or axis in templates.dim_origins:
        if given is not None:
            raise Error(f"{axis!r} gives the steps, so remove 'max_seq_len', or give a new Dim(None) as the 'axis'")
        frames = templates.helper(parsed, ConstantLayer(value=False, shape=(axis,)))
    elif isinstance(given, LayerRef):
        need_one_count(templates.data(limit := ports[given]), "max_seq_len")
    elif given is None and end is None:
        raise Error(
            "nothing ends the loop. Give its body an 'output', or give 'max_seq_len', or an 'axis' with lengths."
        )
    elif given is not None or pruning_choices(templates, key):
        limit = templates.helper(parsed, ConstantLayer(value=DEFAULT_MAX_STEPS if given is None else given))
    return Loop(
        key,
        entry.path,
        entry.place,
        axis,
        frames,
        axis if frames else None,
        hoists=layer.optimize_move_layers_out,
        holds_state=True,
        start=start,
        end=end,
        ends_on=False,
        limit=limit,
        outer=entry.loop_path,
        branch=entry.branch,
    )
