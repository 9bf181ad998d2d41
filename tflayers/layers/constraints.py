"""Rules on the labels that a decoder may choose."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import numpy as np

from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import feature_of, need_float32, need_int
from tflayers.layers.core.infer_context import InferContext
from tflayers.layers.core.layer import Builtin, LayerRef, State, idle_if
from tflayers.layers.core.value import Value
from tflayers.lazy import tf
from tflayers.options import Count, PositiveInt, option
from tflayers.tensor import Data, batch_dim

FREE = -1
"""In a prompt, leaves the label to the model."""

_LONGEST_PHRASE = 64
_LEAST_REPEATED = 16  # labels, so that "no no no no no" can be said


class ConstrainLabelsLayer(Builtin, name="constrain_labels"):
    """In a decoder's loop, sets the scores of forbidden labels to -inf. Its output is for a `choice` on logits.

    It forces a prompt, suppresses labels, and ends a hypothesis that keeps repeating itself.
    """

    prompt: LayerRef | None = option("A layer with a fixed number of labels, which start the output.", default=None)
    prompt_choices: tuple[Count, ...] = option(
        "Where the prompt holds -1, the best of these labels is forced, such as that of a language.",
        default=(),
        recorded=False,
    )
    suppress: tuple[Count, ...] = option("Labels that are forbidden after the prompt.", default=(), recorded=False)
    suppress_first: tuple[Count, ...] = option(
        "Labels that are forbidden right after the prompt.", default=(), recorded=False
    )
    max_repeats: PositiveInt | None = option(
        f"Forces `end_label` once a phrase of up to {_LONGEST_PHRASE} labels has been repeated so often in a row, and "
        f"the repeats have at least {_LEAST_REPEATED} labels.",
        default=None,
        recorded=False,
    )
    end_label: Count | None = option(
        "For `max_repeats`: the label that ends a hypothesis.", default=None, recorded=False
    )
    previous: LayerRef | None = option('For `max_repeats`: the last label, as in "prev:output".', default=None)

    def idle_options(self) -> dict[str, str]:
        return idle_if(not self.prompt, "without 'prompt'", "prompt_choices") | idle_if(
            not self.max_repeats, "without 'max_repeats'", "end_label", "previous"
        )

    def infer(self, ctx: InferContext, x: Data) -> Data:
        need_float32(x)
        classes, size = feature_of(x)
        if not ctx.in_loop or set(x.dims) != {batch_dim, classes}:
            raise Error(f"it belongs in the unit of a loop, on one score for each class. The source is {x}.")
        for name in ("prompt_choices", "suppress", "suppress_first", "end_label"):
            if (last := np.max(vars(self)[name] or 0)) >= size:
                raise Error(f"option {name!r} has the label {last}, but the source {x.name!r} has {size} classes")
        if self.prompt:
            need_int(prompt := ctx.input(self.prompt), "prompt")
            if len(prompt.shape) != 1 or None in prompt.shape:
                raise Error(f"option 'prompt': {prompt.name!r} is {prompt}, but must have one static axis")
        if self.max_repeats:
            if self.end_label is None or self.previous is None:
                raise Error("option 'max_repeats' needs the options 'end_label' and 'previous'")
            need_int(previous := ctx.input(self.previous), "previous")
            if previous.shape:
                raise Error(f"option 'previous': {previous.name!r} is {previous}, but must be one label")
        ctx.keeps_state(hoistable=False)
        return x

    def first_state(self, ctx: BuildContext, x: Data) -> State:
        zeros = tf.zeros([ctx.layout.batch_size, _LONGEST_PHRASE], tf.int32)
        return {"steps": zeros[:, 0]} | ({"recent": zeros - 1, "repeated": zeros} if self.max_repeats else {})

    def step(self, ctx: BuildContext, state: State, x: Value) -> tuple[Value, State]:
        x, steps, size = x.starting_with(batch_dim), state["steps"], feature_of(x.data)[1]
        forced, length, new_state = tf.zeros_like(steps) + FREE, 0, {"steps": steps + 1}
        if self.max_repeats and self.previous:
            # For each period, the number of labels in a row that equal the one so far before them.
            label = tf.cast(ctx.layout.batched(ctx.input(self.previous)).tensor, tf.int32)[:, None]
            repeated = (state["repeated"] + 1) * tf.cast(tf.equal(state["recent"], label), tf.int32)
            new_state |= {"recent": tf.concat([label, state["recent"][:, :-1]], 1), "repeated": repeated}
            forced = tf.where(tf.reduce_max(repeated - _limits(self.max_repeats), 1) >= 0, self.end_label, forced)
        if self.prompt:
            prompt = tf.cast(ctx.layout.batched(ctx.input(self.prompt)).starting_with(batch_dim).tensor, tf.int32)
            length = prompt.shape[1]
            label = tf.reduce_sum(prompt * tf.cast(tf.equal(tf.range(length), steps[:, None]), tf.int32), 1)
            if self.prompt_choices:
                best = tf.argmax(tf.gather(x.tensor, self.prompt_choices, axis=1), 1, output_type=tf.int32)
                label = tf.where(tf.equal(label, FREE), tf.gather(self.prompt_choices, best), label)
            ctx.require((label >= 0) & (label < size), "the prompt holds ", label, ", which is no label")
            forced = tf.where(steps < length, label, forced)
        first = {*self.suppress, *self.suppress_first}
        rows = np.stack(
            [_penalties(self.suppress, size), _penalties(first, size), np.full(size, -math.inf, np.float32)]
        )
        penalties = tf.gather(rows, tf.where(forced > FREE, 2, tf.cast(tf.equal(steps, length), tf.int32)))
        scores = tf.where(tf.equal(tf.range(size), forced[:, None]), 0.0, x.tensor + penalties)
        return x.like(scores), new_state


def _penalties(labels: Collection[int], size: int) -> np.typing.NDArray[np.float32]:
    return np.where(np.isin(np.arange(size), list(labels)), -np.inf, 0).astype(np.float32)


def _limits(max_repeats: int) -> list[int]:
    """For each period from 1, how many labels in a row must be repeats."""
    return [max(max_repeats * period, _LEAST_REPEATED) for period in range(1, _LONGEST_PHRASE + 1)]


def repeats_at_end(labels: Sequence[int], max_repeats: int) -> int:
    """If `max_repeats` would end these labels, how many at their end repeat earlier ones. Otherwise 0."""
    for period, limit in enumerate(_limits(max_repeats), 1):
        if len(labels) >= limit + period and labels[-limit:] == labels[-limit - period : -period]:
            return limit
    return 0
