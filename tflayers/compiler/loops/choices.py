"""Finds the `choice` layers by which a loop searches, and the earlier search on whose hypotheses it runs."""

from __future__ import annotations

from dataclasses import replace

from tflayers.compiler.plan import Loop, Port
from tflayers.compiler.shape_inference import ShapeInference
from tflayers.errors import Error
from tflayers.layers.search import SCORE, ChoiceLayer
from tflayers.layers.target_labels import ScoredTarget


def pruning_choices(templates: ShapeInference, loop: str) -> dict[int, ChoiceLayer]:
    """The layers that prune the hypotheses of that loop, by their nodes."""
    body = ((index, node.layer) for index, node in enumerate(templates.nodes) if node.loop == loop)
    return {index: layer for index, layer in body if isinstance(layer, ChoiceLayer) and layer.picks_class()}


def with_search(templates: ShapeInference, loop: Loop) -> Loop:
    """`loop` has all else that decides its steps."""
    inside = {i: node for i, node in enumerate(templates.nodes) if f"{node.loop}/".startswith(f"{loop.key}/")}
    within = templates.beam_of(
        [*(i for node in inside.values() for i in node.needs), *(port.node for port in loop.ports)]
    )
    if not (choices := pruning_choices(templates, loop.key)):
        return replace(loop, within=within)
    if loop.outer or loop.branch:
        raise Error("a loop cannot search inside another loop or a cond. Move it out.")
    for node in inside.values():
        if node.layer and node.layer.mixes_batch(node.out):
            raise Error(f"in a search the batch holds hypotheses, which {node.place} would mix. Move it out.")
    before = [*choices.values()][-1].beam_size
    for index, choice in choices.items():
        path = inside[index].path
        if inside[index].block != loop.key:
            raise Error(f"the choice {path!r} cannot search in a branch of a cond. Move it out.")
        if choice.keep_beams and choice.beam_size % before:
            raise Error(
                f"the choice {path!r} has 'keep_beams', so its 'beam_size' must be a multiple of the "
                f"{before} hypotheses that it gets"
            )
        before = choice.beam_size
    scored = (i for i, node in inside.items() if isinstance(node.layer, ScoredTarget) and node.block == loop.key)
    return replace(loop, choices=tuple(choices), scores=tuple(Port(i, SCORE) for i in scored), within=within)
