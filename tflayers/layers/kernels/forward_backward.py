"""The sum over the alignments of a label sequence, and the best of them. Every op also runs on a GPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import sizes
from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.layers.kernels.step_stack import scanned
from tflayers.lazy import tf

Automaton = Literal["ctc", "rna", "hmm"]
"""In "rna" each label takes one frame, and blanks take the rest. In "hmm" there is no blank."""

_NEVER = -1e30  # finite, so that no difference of two scores is NaN
_FLOOR = -1e12  # of a frame's score: a path through -inf still beats one that the automaton forbids
_MOVES = 3  # a state is entered from itself, from the one before, or from the one before that
_NO_CLASS = -1


class FullSum(NamedTuple):
    losses: tf.Tensor  # minus the log of each sequence's sum, or 0 if it has no path
    feasible: tf.Tensor
    occupancy: tf.Tensor  # [B, T, C]: the share of the sum that has each class at each frame. It has no gradient.


class BestPath(NamedTuple):
    losses: tf.Tensor
    feasible: tf.Tensor
    classes: tf.Tensor  # [B, T]


class Trellis:
    """The paths that spell the first `counts` of `labels` [B, L] in the first `frames` of `scores` [B, T, C].

    The scores are logarithms, and T >= 1. The states form a chain. Each path is in state 0 before the first frame, and
    in the state `last` from the end of its sequence on, so that the batch needs no masks inside the loop.
    """

    def __init__(
        self,
        layout: SequenceLayout,
        automaton: Automaton,
        scores: tf.Tensor,
        frames: tf.Tensor,
        labels: tf.Tensor,
        counts: tf.Tensor,
        blank: int,
    ) -> None:
        self._layout, self._scores = layout, scores
        # The sums grow with the frames, and float32 would leave the occupancy of a long sequence two or three digits.
        self._dtype = tf.float64 if layout.target.has_float64 else tf.float32
        self._classes, allowed, self._last = _chain(automaton, labels, counts, blank)
        self._size = tf.shape(self._classes)[1]
        origins = tf.range(self._size) - tf.range(_MOVES)[:, None]
        # A loop would keep int32 on the host, and send it to a GPU in every step.
        self._origins, self._inside = tf.cast(tf.maximum(origins, 0), tf.int64), origins >= 0
        self._allowed = allowed & self._inside
        self._real = tf.sequence_mask(frames, tf.shape(scores)[1])
        own = tf.gather(tf.stop_gradient(scores), tf.maximum(self._classes, 0), axis=2, batch_dims=1)
        own = tf.where(self._classes[:, None] >= 0, tf.maximum(tf.cast(own, self._dtype), _FLOOR), _NEVER)
        self._ended = self._only(self._last)
        self._emissions = tf.transpose(tf.where(self._real[..., None], own, self._ended[:, None]), [1, 0, 2])

    def full_sum(self) -> FullSum:
        # The backward pass is the forward pass of the mirrored chain, so one loop runs both, on twice the batch.
        flipped = tf.reverse(self._allowed, [2])
        mirrored = tf.stack([tf.gather(flipped[:, move], self._origins[move], axis=1) for move in range(_MOVES)], 1)
        emissions = tf.concat([self._emissions, _mirrored(self._emissions)], 1)
        emissions = tf.concat([emissions, tf.tile(self._ended, [2, 1])[None]], 0)
        costs = self._costs(tf.concat([self._allowed, mirrored & self._inside], 0))
        first = self._only(tf.concat([tf.zeros_like(self._last), self._size - 1 - self._last], 0))
        forward, backward = tf.split(self._sweep(first, costs, emissions, _log_sum), 2, axis=1)
        total, feasible = self._total(forward)
        through = forward[:-1] + _mirrored(backward[:-1]) - self._emissions
        shares = tf.transpose(tf.cast(tf.exp(through - total[:, None]), tf.float32), [1, 2, 0])
        shares = tf.where((self._real & feasible[:, None])[:, None], shares, 0.0)
        batch, width, classes = sizes(self._scores)
        cells = tf.maximum(self._classes, 0) + tf.range(batch)[:, None] * classes
        by_class = tf.reshape(tf.math.unsorted_segment_sum(shares, cells, batch * classes), [batch, classes, width])
        occupancy = tf.transpose(by_class, [0, 2, 1])
        losses = tf.where(feasible, -tf.cast(total, tf.float32), 0.0)
        losses = with_custom_gradient(lambda _: (losses, lambda dy: -dy[:, None, None] * occupancy), self._scores)
        return FullSum(losses, feasible, occupancy)

    def best_path(self) -> BestPath:
        costs, first = self._costs(self._allowed), self._only(tf.zeros_like(self._last))
        emissions = tf.concat([self._emissions, self._ended[None]], 0)
        forward = self._sweep(first, costs, emissions, lambda arriving: tf.reduce_max(arriving, 1))
        moves = tf.argmax(tf.gather(forward[:-1], self._origins, axis=2) + costs, 2, output_type=tf.int32)

        def earlier(state: tf.Tensor, move: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(tf.maximum(state - tf.gather(move, state, batch_dims=1), 0), state.shape)

        states = tf.transpose(scanned(self._layout, earlier, moves, self._last, reverse=True))
        classes, feasible = tf.maximum(tf.gather(self._classes, states, batch_dims=1), 0), self._total(forward)[1]
        on_path = tf.gather(self._scores, classes, batch_dims=2)
        return BestPath(-tf.reduce_sum(tf.where(self._real & feasible[:, None], on_path, 0.0), 1), feasible, classes)

    def _only(self, state: tf.Tensor) -> tf.Tensor:
        return self._costs(tf.equal(tf.range(self._size), state[:, None]))

    def _costs(self, allowed: tf.Tensor) -> tf.Tensor:
        return tf.cast(~allowed, self._dtype) * _NEVER

    def _sweep(
        self, first: tf.Tensor, costs: tf.Tensor, emissions: tf.Tensor, join: Callable[[tf.Tensor], tf.Tensor]
    ) -> tf.Tensor:
        """[T + 1, B, S]: the score of the paths that are in each state at each frame."""

        def step(before: tf.Tensor, emitted: tf.Tensor) -> tf.Tensor:
            return tf.ensure_shape(join(tf.gather(before, self._origins, axis=1) + costs) + emitted, before.shape)

        return scanned(self._layout, step, emissions, first)

    def _total(self, forward: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """NaN counts as feasible, so that it reaches the loss."""
        total = tf.gather(forward[-1], self._last, batch_dims=1)
        return total, ~(total < _NEVER / 2)


def _chain(
    automaton: Automaton, labels: tf.Tensor, counts: tf.Tensor, blank: int
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each state's class [B, S], the moves that enter it [B, 3, S], and each sequence's last state."""
    if automaton == "hmm":  # its first and its last state take no frame
        labels = tf.where(tf.sequence_mask(counts, tf.shape(labels)[1]), labels, _NO_CLASS)
        classes = tf.pad(labels, [[0, 0], [1, 1]], constant_values=_NO_CLASS)
        always = classes >= _NO_CLASS
        return classes, tf.stack([always, always, ~always], 1), counts + 1
    batch, width = sizes(labels)
    pairs = tf.reshape(tf.stack([tf.zeros_like(labels) + blank, labels], 2), [batch, 2 * width])
    classes = tf.pad(pairs, [[0, 0], [0, 1]], constant_values=blank)
    always, is_label = classes >= 0, tf.not_equal(classes, blank)
    if automaton == "rna":
        return classes, tf.stack([~is_label, always, is_label], 1), 2 * counts
    differs = tf.not_equal(classes, tf.pad(classes, [[0, 0], [2, 0]], constant_values=blank)[:, :-2])
    return classes, tf.stack([always, always, differs], 1), 2 * counts


def _mirrored(by_frame: tf.Tensor) -> tf.Tensor:
    """With the frames and the states in reverse order. LiteRT cannot reverse both in one op."""
    return tf.reverse(tf.reverse(by_frame, [0]), [2])


def _log_sum(arriving: tf.Tensor) -> tf.Tensor:
    """With fewer ops than `tf.reduce_logsumexp`, which allows for infinities."""
    best = tf.reduce_max(arriving, 1)
    return best + tf.math.log(tf.reduce_sum(tf.exp(arriving - best[:, None]), 1))
