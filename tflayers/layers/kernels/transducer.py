"""The transducer's loss on built-in ops.

A sequence's lattice has a cell for each frame and each position, which counts the labels given so far. Two arcs leave a
cell: the blank, and the target's next label. Everything here works on a flat list of cells, so that it serves the real
cells of a batch and a band of them alike.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tflayers.layers.kernels.custom_gradient import with_custom_gradient
from tflayers.layers.kernels.step_stack import scan
from tflayers.lazy import tf

NEVER = -1e30
"""The score of an arc that does not exist. Unlike minus infinity, it can be subtracted from itself."""

BAND_ROUNDING = 0.4
"""A sharp alignment is centred on a multiple of 0.5. There, float noise must not decide where the band starts."""

_LEAST_SUM = 1e-30  # if the two simple logits are sure of different classes, their product underflows


class Lattice(NamedTuple):
    """The sizes of each sequence's lattice. All indices here are int64, because a GPU keeps int32 on the host."""

    frames: tf.Tensor
    labels: tf.Tensor
    one_label_per_frame: bool


class Cells(NamedTuple):
    sequence: tf.Tensor
    frame: tf.Tensor
    position: tf.Tensor


def all_cells(lattice: Lattice) -> Cells:
    return _cells(lattice.frames, lattice.labels + 1)


def _cells(frames: tf.Tensor, widths: tf.Tensor) -> Cells:
    """Each sequence's first `widths` positions in each of its frames."""
    counts = frames * widths
    ends, rows = tf.cumsum(counts), tf.range(tf.reduce_sum(counts))
    sequence = tf.searchsorted(ends, rows, side="right", out_type=tf.int64)
    index, width = rows - tf.gather(ends - counts, sequence), tf.gather(widths, sequence)
    frame = index // width
    return Cells(sequence, frame, index - frame * width)


def arc_scores(logits: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """The log-softmax of `logits` [cells, C] at `classes` [cells, 2]. It keeps one large tensor, for the gradient."""
    rows = tf.range(tf.shape(classes, tf.int64)[0])[:, None]
    index = tf.stack([tf.broadcast_to(rows, tf.shape(classes)), classes], -1)

    def forward(logits: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        best = tf.reduce_max(logits, 1, keepdims=True)
        powers = tf.exp(logits - best)
        sums = tf.reduce_sum(powers, 1, keepdims=True)

        def gradient(given: tf.Tensor) -> tf.Tensor:
            return tf.tensor_scatter_nd_add(powers * (tf.reduce_sum(given, 1, keepdims=True) / -sums), index, given)

        return tf.gather_nd(logits, index) - best - tf.math.log(sums), gradient

    return with_custom_gradient(forward, logits)


def simple_arc_scores(
    encoder: tf.Tensor, predictor: tf.Tensor, cells: Cells, classes: tf.Tensor, smoothing: float
) -> tf.Tensor:
    """As `arc_scores` for the sum of the logits `encoder` [B, T, C] and `predictor` [B, P, C], which is never formed.

    `smoothing` is the share of the predictor's scores alone.
    """
    encoder, predictor = tf.nn.log_softmax(encoder), tf.nn.log_softmax(predictor)
    sums = tf.gather_nd(tf.matmul(tf.exp(encoder), tf.exp(predictor), transpose_b=True), tf.stack(cells, 1))

    def picked(scores: tf.Tensor, place: tf.Tensor) -> tf.Tensor:
        _, width, count = tf.unstack(tf.shape(scores, tf.int64))
        return tf.gather(tf.reshape(scores, [-1]), ((cells.sequence * width + place) * count)[:, None] + classes)

    joined = picked(encoder, cells.frame) - tf.math.log(sums + _LEAST_SUM)[:, None]
    return picked(predictor, cells.position) + (1 - smoothing) * joined


def with_delay_penalty(lattice: Lattice, cells: Cells, arcs: tf.Tensor, penalty: float | tf.Tensor) -> tf.Tensor:
    """A label loses `penalty` for each frame that it comes after the middle of its sequence (Kang et al. 2023)."""
    early = tf.cast(tf.gather(lattice.frames - 1, cells.sequence) - 2 * cells.frame, tf.float32)
    return arcs + (early * penalty)[:, None] * [0.0, 0.5]


def lattice_loss(lattice: Lattice, cells: Cells, arcs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Minus the log of each sequence's sum over all paths through `cells`, and each arc's share of that sum.

    `arcs` [cells, 2] has the log-probabilities of the blank and of the next label.
    """

    def forward(arcs: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., tf.Tensor]]:
        totals, shares = _forward_backward(lattice, cells, tf.stop_gradient(arcs))
        return (-totals, shares), lambda given, _: -tf.gather(given, cells.sequence)[:, None] * shares

    losses, shares = with_custom_gradient(forward, arcs)
    return losses, tf.stop_gradient(shares)


def _forward_backward(lattice: Lattice, cells: Cells, arcs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each step takes one arc, which stays at its position or advances by one.

    So a step is a diagonal of the lattice, or with one label per frame, a frame.
    """
    frames, labels, by_frame = lattice
    steps, step = (frames, cells.frame) if by_frame else (frames + labels, cells.frame + cells.position)
    count, width = tf.maximum(tf.reduce_max(steps), 1), tf.reduce_max(labels) + 1
    at_end = tf.equal(cells.position, tf.gather(labels, cells.sequence))
    arcs = tf.where(at_end[:, None] & [False, True], NEVER, tf.maximum(arcs, NEVER))
    # A sequence that has ended stays where it is, at no cost.
    empty = tf.where((tf.range(count)[:, None] >= steps)[:, :, None, None] & [True, False], 0.0, NEVER)
    index = tf.stack([step, cells.sequence, cells.position], 1)
    grid = tf.tensor_scatter_nd_update(tf.tile(empty, [1, 1, tf.cast(width, tf.int32), 1]), index, arcs)
    stay, advance = tf.unstack(grid, 2, axis=-1)  # [steps, B, positions]

    # The backward pass is a forward pass on the mirrored lattice, so both run in one loop, as twice the rows.
    first, last = (tf.where(tf.equal(tf.range(width), place[:, None]), 0.0, NEVER) for place in (0 * labels, labels))
    scores, offsets = _path_scores(
        tf.concat([first, tf.reverse(last, [1])], 0),
        tf.concat([stay, tf.reverse(stay, [0, 2])], 1),
        tf.concat([advance, _from_next(tf.reverse(advance, [0, 2]))], 1),
    )
    forwards, backwards = tf.split(scores, 2, 1)
    totals = tf.split(offsets, 2)[0] + tf.reduce_max(forwards[-1] + last, 1)
    before, after = forwards[:-1], tf.reverse(backwards, [0, 2])[1:]
    # Every path takes one arc in each step. So a step's shares sum to 1, whatever its scores are relative to.
    through = tf.stack([before + stay + after, before + advance + _from_next(after)], -1)
    shares = tf.nn.softmax(tf.reshape(through, [-1, 2 * width]))
    return totals, tf.gather_nd(tf.reshape(shares, tf.shape(through)), index)


def _from_next(scores: tf.Tensor) -> tf.Tensor:
    return tf.pad(scores[:, :, 1:], [[0, 0], [0, 0], [0, 1]], "CONSTANT", NEVER)


def _path_scores(start: tf.Tensor, stay: tf.Tensor, advance: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The summed paths to each position, before the first step and after each; and what the last are relative to.

    A step's best score is taken off, or float32 would lose a digit each time that the sequence is ten times longer.
    """

    def step(state: tuple[tf.Tensor, tf.Tensor], arcs: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        stayed, advanced = state[0] + arcs[0], tf.pad((state[0] + arcs[1])[:, :-1], [[0, 0], [1, 0]], "CONSTANT", NEVER)
        larger = tf.maximum(stayed, advanced)
        scores = larger + tf.nn.softplus(tf.minimum(stayed, advanced) - larger)
        best = tf.reduce_max(scores, 1, keepdims=True)
        return scores - best, best

    scores, bests = scan(step, (stay, advance), (start, tf.zeros_like(start[:, :1])))
    return tf.concat([start[None], scores], 0), tf.reduce_sum(bests, [0, 2])


def band(lattice: Lattice, cells: Cells, shares: tf.Tensor, size: int) -> Cells:
    """In each frame, `size` positions around the mean of the paths that have those `shares` of the arcs of `cells`.

    A path always leads through the band. It is wider for a sequence that has too many labels for that.
    """
    frames, labels, by_frame = lattice
    widths = size if by_frame else tf.maximum(-(-labels // tf.maximum(frames, 1)) + 1, size)
    widths = tf.minimum(labels + 1, widths)
    frame, place = tf.range(tf.reduce_max(frames)), tf.stack([cells.sequence, cells.frame], 1)
    visits = tf.reduce_sum(shares, 1)
    sums = tf.scatter_nd(
        place,
        tf.stack([visits * tf.cast(cells.position, tf.float32), visits], 1),
        [tf.size(frames, tf.int64), tf.size(frame, tf.int64), 2],
    )
    lowest = sums[..., 0] / tf.maximum(sums[..., 1], 0.5) - tf.cast(widths[:, None] - 1, tf.float32) / 2
    starts = tf.cast(tf.floor(lowest + BAND_ROUNDING), tf.int64)
    # It starts at the first position and ends at the last. In between, it never falls, nor rises faster than a path.
    rise, last = 1 if by_frame else widths[:, None] - 1, (labels + 1 - widths)[:, None]
    starts = tf.maximum(starts, tf.maximum(last - (frames[:, None] - 1 - frame) * rise, 0))
    starts = _least_from_here(tf.minimum(starts, tf.minimum(last, frame * rise)))
    starts = frame * rise - _least_from_here(frame * rise - starts)
    sequence, frame, offset = _cells(frames, widths)
    return Cells(sequence, frame, offset + tf.gather_nd(starts, tf.stack([sequence, frame], 1)))


def _least_from_here(values: tf.Tensor) -> tf.Tensor:
    """The minimum of each column and all later ones. Each round looks twice as far."""

    def further(reach: tf.Tensor, values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return 2 * reach, tf.minimum(values, tf.concat([values[:, reach:], values[:, -reach:]], 1))

    values = tf.ensure_shape(values, [None, None])
    shapes = tf.TensorShape([]), tf.TensorShape([None, None])
    return tf.while_loop(lambda reach, values: reach < tf.shape(values)[1], further, (1, values), shapes)[1]
