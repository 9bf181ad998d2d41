"""`choice`: beam search in a loop."""

from __future__ import annotations

from typing import Literal

from tflayers.frontend.backends.layers import LayersBackend
from tflayers.frontend.core.errors import checked, user_error
from tflayers.frontend.core.session import backend
from tflayers.frontend.core.tensor import Tensor, need_float, need_int, own_axis_of, static_size, template, with_dims
from tflayers.frontend.ops.creation import cast
from tflayers.frontend.ops.reduce import reduce_argmax
from tflayers.options import PositiveInt
from tflayers.tensor import Dim, batch_dim

InputType = Literal["log_prob", "prob", "logits"]


def choice(
    source: Tensor,
    *,
    axis: Dim,
    beam_size: int,
    target: Tensor | None = None,
    input_type: InputType = "log_prob",
    length_normalization: bool = True,
) -> Tensor:
    """In the body of a loop: the next label, from `source`, which scores each class of `axis`.

    Without a `target`, the loop becomes a beam search that keeps `beam_size` hypotheses of each sequence. The body is
    still written for one hypothesis: the state and the results follow those that survive. `length_normalization` ranks
    them by their score per step.

    With a `target`, which is this step's true label, the result is that label, except when the network runs in search.
    """
    size = static_size(own_axis_of(need_float(source), axis), "axis")
    if others := source.remaining_dims([batch_dim, axis]):
        raise user_error(f"the source {source} must be one score for each class, but has {others[0]!r} too")
    options = {
        "beam_size": checked("beam_size", beam_size, PositiveInt),
        "input_type": checked("input_type", input_type, InputType),
        "length_normalization": checked("length_normalization", length_normalization, bool),
    }
    if target is not None:
        if need_int(target, "target").remaining_dims(batch_dim):
            raise user_error(
                f"'target' is {target}, but must be this step's label. Give the labels to rf.scan as 'xs'."
            )
        if target.sparse_dim is not None and target.sparse_dim.dimension != size:
            raise user_error(f"the source has {size} classes, but 'target' has {target.sparse_dim.dimension}")
        target = with_dims(cast(target, "int32"), [batch_dim])
    source, out = with_dims(source, [batch_dim]), template([batch_dim], "int32", axis)
    if isinstance(tracer := backend(), LayersBackend):
        return out.holding(tracer.choice(source, target, options, out))
    if target is None and beam_size > 1:
        raise user_error("the eager backend has no beam search. Give rf.choice a 'target', or 'beam_size' 1.")
    return out.holding((reduce_argmax(source, axis=axis) if target is None else target).raw_tensor)
