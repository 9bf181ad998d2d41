"""Compares sequences of labels in the graph: by their edit distance, in labels or in words, and by BLEU."""

from __future__ import annotations

from typing import NamedTuple

from tflayers.datasets.text.spelling import Spelling
from tflayers.errors import Error
from tflayers.layers.core.build_context import BuildContext
from tflayers.layers.core.sequence_layout import nonempty
from tflayers.layers.core.value import Value, without
from tflayers.layers.kernels.ctc import as_sparse
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import INT_TYPES

_BLEU_ORDER = 4


class Tokens(NamedTuple):
    """Sequences of labels or of words."""

    items: tf.Tensor  # [batch, width], at least 1 wide
    real: tf.Tensor

    @property
    def counts(self) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(self.real, tf.int32), 1)


def label_axis(x: Data, role: str, fix: str) -> Dim:
    if x.dtype not in INT_TYPES or len(x.dims) != 2 or batch_dim not in x.dims:
        raise Error(f"the {role} {x.name!r} {x} must be a sequence of class indices. {fix}")
    return without(x.dims, batch_dim)[0]


def labels_of(ctx: BuildContext, x: Value) -> tuple[tf.Tensor, tf.Tensor]:
    """[batch, time] indices, and which of them are real."""
    x = ctx.layout.padded(x).starting_with(batch_dim)
    return tf.cast(x.tensor, tf.int32), tf.sequence_mask(ctx.lengths(x.dims[1]), tf.shape(x.tensor)[1])


def tokens_of(ctx: BuildContext, x: Value, spelling: Spelling | None, unknown: int | None = None) -> Tokens:
    """The labels of `x`, or with a `spelling` its words. The label `unknown` is made to match nothing."""
    labels, real = labels_of(ctx, x)
    labels = labels if unknown is None else tf.where(tf.equal(labels, unknown), -1, labels)
    tokens = Tokens(nonempty(labels, 1), nonempty(real, 1))
    return tokens if spelling is None else _words(tokens, spelling)


def _words(labels: Tokens, spelling: Spelling) -> Tokens:
    size, real = len(spelling.labels), labels.real
    for affix, start in ((spelling.prefix, 0), (spelling.postfix, labels.counts[:, None] - len(spelling.postfix))):
        if affix:
            place = tf.range(tf.shape(real)[1])[None, :] - start
            inside = real & (place >= 0) & (place < len(affix))
            agrees = inside & tf.equal(labels.items, tf.gather(affix, tf.clip_by_value(place, 0, len(affix) - 1)))
            real &= ~(inside & tf.equal(Tokens(labels.items, agrees).counts, len(affix))[:, None])
    # The target's unknown label, and a label beyond the vocabulary, each spell a word that matches no other.
    texts = [*map(spelling.written, range(size)), b" \xfe ", b" \xff ", b""]
    index = tf.where(labels.items < 0, size + 1, tf.minimum(labels.items, size))
    words = tf.strings.split(tf.strings.reduce_join(tf.gather(texts, tf.where(real, index, size + 2)), 1))
    width = tf.maximum(tf.reduce_max(counts := words.row_lengths()), 1)
    return Tokens(words.to_tensor(shape=tf.stack([words.nrows(), width])), tf.sequence_mask(counts, width))


def edit_distances(found: Tokens, wanted: Tokens) -> tf.Tensor:
    distances = tf.edit_distance(as_sparse(*found), as_sparse(*wanted), normalize=False)
    return tf.ensure_shape(distances, [None])


def sentence_bleu(found: Tokens, wanted: Tokens) -> tf.Tensor:
    """From 0 to 1. The k-th order without a match counts as 2 ** -k matches, and one without n-grams is left out."""

    def equal_items(other: Tokens) -> tf.Tensor:
        return tf.equal(found.items[:, :, None], other.items[:, None, :]) & found.real[:, :, None] & other.real[:, None]

    # Whether the n-gram at each place of the hypothesis is the one at each place of itself, and of the reference.
    equal = [equal_items(found), equal_items(wanted)]
    length, reference_length = (tf.cast(one.counts, tf.float32) for one in (found, wanted))
    log_precisions = misses = tf.zeros_like(length)
    for order in range(_BLEU_ORDER):
        own, in_reference = (tf.reduce_sum(tf.cast(one, tf.float32), 2) for one in equal)
        matches = tf.reduce_sum(tf.minimum(own, in_reference) / tf.maximum(own, 1), 1)
        misses += tf.where(matches > 0, 0.0, 1.0)
        precision = tf.where(matches > 0, matches, 0.5**misses) / tf.maximum(length - order, 1)
        log_precisions += tf.where(length > order, tf.math.log(precision), 0.0)
        equal = [one & tf.pad(one[:, 1:, 1:], [[0, 0], [0, 1], [0, 1]]) for one in equal]
    log_brevity = tf.minimum(1 - reference_length / tf.maximum(length, 1), 0)
    return tf.where(length > 0, tf.exp(log_precisions / _BLEU_ORDER + log_brevity), 0.0)
