"""What the losses with a blank share: CTC and the transducer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import ClassVar

from tflayers.errors import Error, show
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.checks import class_count, feature_of
from tflayers.layers.core.value import Value
from tflayers.layers.losses.base import Loss
from tflayers.lazy import tf
from tflayers.options import Offset, option
from tflayers.tensor import Data, batch_dim

_BLANK_NAME = re.compile(r"[<\[].*(blank|blk|pad|eps).*[>\]]|<b>|_*blank_*|[_ε∅]|", re.IGNORECASE)
_SYMBOL_NAME = re.compile(r"[<\[].*[>\]]|[^\w\s]+")  # such as "<s>" or "-", which some use as the blank


def labels_in_range(ctx: BuildContext, target: Value, classes: int, blank: int | None) -> tf.Tensor:
    """The target as [B, labels]. Each batch must show that it holds only labels. Its padding holds one too."""
    target = ctx.layout.masked(ctx.layout.batched(ctx.layout.padded(target))).starting_with(batch_dim)
    labels, what = tf.cast(target.tensor, tf.int32), f"a class beyond {classes - 1}"
    wrong = (labels < 0) | (labels >= classes)
    if blank is not None:
        wrong, what = wrong | tf.equal(labels, blank), f"the blank, class {blank}, or {what}"
    ctx.require_none(target.like(wrong), f"the target holds {what}")
    return tf.where(wrong, int(blank == 0), labels)


class LossWithBlank(Loss):
    has_blank = True
    blank_name: ClassVar[str]  # as messages call it

    blank_index: Offset = option(
        "The blank's index. By default the blank is an extra class after the target's. Give its index if it is one "
        "of the target's classes.",
        default=-1,
    )

    @property
    def extra_classes(self) -> int:
        return int(self.blank_index == -1)

    def blank_of(self, output: Data) -> int:
        if not -(classes := feature_of(output)[1]) <= self.blank_index < classes or classes < 2:
            raise Error(f"option 'blank_index' is {self.blank_index}, but the logits have {classes} classes")
        return self.blank_index % classes

    def recorded_options(self, output: Data) -> dict[str, object]:
        """What the model record notes, because a search reads the trained outputs by it."""
        return {"blank_index": self.blank_of(output)}

    def check_classes(self, output: Data, target: Data) -> None:
        if not target.sparse or len(target.dims) != 2 or batch_dim not in target.dims:
            raise Error(f"the target {target.name!r} {target} must be a sequence of class indices. Declare it sparse.")
        classes = class_count(target)
        if feature_of(output)[1] not in (classes + 1, max(classes, 2)):
            raise Error(
                f"the output has {output.dim} classes, but needs the target's {classes} and a blank. Remove n_out."
            )
        self.blank_of(output)

    def checked_labels(self, ctx: BuildContext, output: Data, target: Value) -> tf.Tensor:
        return labels_in_range(ctx, target, feature_of(output)[1], self.blank_of(output))

    def check_labels(self, output: Data, target: Data, names: Sequence[str]) -> list[str]:
        """If the blank is one of the target's classes, that is meant, or the output is one class short.

        Two things speak for the second: that the blank was not given by its number, and that it has a label's name.
        """
        blank = self.blank_of(output)
        name = names[blank] if blank < len(names) else None
        if not target.sparse or output.dim != target.dim or (names and _BLANK_NAME.fullmatch(name or "")):
            return []
        signs = (self.blank_index < 0) + (name is not None and not _SYMBOL_NAME.fullmatch(name))
        message = (
            f"the output has only the {target.dim} classes of the target {target.name!r}, so class {blank}"
            f"{'' if name is None else f', {show(name)},'} is taken for {self.blank_name}. If that is a real label, "
            "give the output one more, last class for the blank: remove 'n_out', or in a module use `classes + 1`. "
            "If it is "
            + (
                f"the blank, say so with 'blank_index': {blank}."
                if self.blank_index < 0
                else "the blank, rename it '<blank>'."
            )
        )
        if signs == 2:
            raise Error(message)
        return [message] * signs
