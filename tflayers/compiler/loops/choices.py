"""Finds the `choice` by which a loop searches."""

from __future__ import annotations

from tflayers.compiler.shape_inference import ShapeInference
from tflayers.errors import Error, listing


def pruning_choice(templates: ShapeInference, loop: str) -> int | None:
    """The node that prunes the hypotheses of that loop, if it has any."""
    body = {index: node for index, node in enumerate(templates.nodes) if node.loop == loop}
    choices = {index: node for index, node in body.items() if node.layer and node.layer.picks_class()}
    if len(choices) > 1:
        raise Error(f"search allows one choice in a loop, not {listing(node.path for node in choices.values())}")
    for index, choice in choices.items():
        if choice.block != loop:
            raise Error(f"the choice {choice.path!r} cannot search in a branch of a cond. Move it out.")
        for node in templates.nodes:
            if f"{node.loop}/".startswith(f"{loop}/") and node.layer and node.layer.mixes_batch(node.out):
                raise Error(f"in a search the batch holds hypotheses, which {node.place} would mix. Move it out.")
        return index
    return None
