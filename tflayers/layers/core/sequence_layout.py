"""Lengths, masks, and the moves between padded and packed values, for one traced graph."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from tflayers.layers.core.target import IN_PROCESS, Target
from tflayers.layers.core.value import Value, packable_dim, scalar, sizes, swapped, without
from tflayers.lazy import tf
from tflayers.tensor import Dim, batch_dim
from tflayers.tensor.dim import evaluate, leaves, plain

_T = TypeVar("_T")

IndexRule = Callable[[Any, Callable[[Dim], Any]], Any]
"""Takes each output position and a function from a dim to that sequence's length; returns the position to read."""


@dataclass(frozen=True)
class Frames:
    """Where the frames of one dim lie in a grid of rows and columns. The tensors broadcast to that grid."""

    rows: tf.Tensor
    columns: int | tf.Tensor
    starts: tf.Tensor  # for each sequence, the flat index of its first frame
    sequence: tf.Tensor  # whose frame or padding a cell is
    position: tf.Tensor  # the cell's index within that sequence
    real: tf.Tensor

    def spread(self, per_sequence: Any) -> Any:
        return per_sequence if isinstance(per_sequence, int) else tf.gather(per_sequence, self.sequence)


class SequenceLayout:
    """Owns the run-time lengths. Everything is computed once and shared, so no mask is applied twice."""

    def __init__(self, batch_size: tf.Tensor, gaps: Mapping[Dim, int], target: Target = IN_PROCESS) -> None:
        self.batch_size = batch_size
        self.target = target
        self._gaps = gaps
        self._lengths: ChainMap[Dim, Any] = ChainMap()
        self._cache: ChainMap[Hashable, Any] = ChainMap()
        self._outer: tuple[SequenceLayout, tf.Tensor] | None = None

    def for_rows(self, owner: tf.Tensor) -> SequenceLayout:
        """For a batch whose row i belongs to the sequence `owner[i]`, and has its lengths."""
        rows = SequenceLayout(tf.size(owner), self._gaps, self.target)
        rows._outer = self, owner
        return rows

    @property
    def may_have_no_rows(self) -> bool:
        """A batch of sequences is never empty, but one of their steps can be."""
        return self._outer is not None

    @property
    def _scatters_masks(self) -> bool:
        """A select is the better mask on a GPU, where the host would wait to learn the number of holes."""
        return not self.target.converted and self.target.processor != "gpu"

    @contextmanager
    def branch(self) -> Iterator[None]:
        """Forgets afterwards what is computed inside: those tensors belong to a tf.cond or a tf.while_loop."""
        outside = self._lengths, self._cache
        self._lengths, self._cache = self._lengths.new_child(), self._cache.new_child()
        try:
            with self._outer[0].branch() if self._outer else contextlib.nullcontext():
                yield
        finally:
            self._lengths, self._cache = outside

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._cache:
            self._cache[key] = make()
        result: _T = self._cache[key]
        return result

    def set_lengths(self, dim: Dim, lengths: tf.Tensor) -> None:
        self._lengths[dim] = lengths

    def has_lengths(self, dim: Dim) -> bool:
        return dim in self._lengths or (self._outer is not None and self._outer[0].has_lengths(dim))

    def length(self, dim: Dim) -> Any:
        """An int for a static dim, else one length for each sequence."""
        for leaf in leaves(dim) if self._outer and plain(dim) not in self._lengths else []:
            if self._outer and leaf not in self._lengths:
                self._lengths[leaf] = tf.gather(self._outer[0].lengths(leaf), self._outer[1])
        return evaluate(plain(dim), self._lengths, _maximum)

    def lengths(self, dim: Dim) -> tf.Tensor:
        length = self.length(dim)
        return tf.fill([self.batch_size], length) if isinstance(length, int) else length

    def width(self, dim: Dim) -> int | tf.Tensor:
        """The size of a padded axis."""
        if not dim.is_dynamic():
            return self.batch_size if dim == batch_dim else dim.dimension
        if self._outer and all(map(self._outer[0].has_lengths, leaves(dim))):
            return self._outer[0].width(dim)  # rows are as wide as their sequences, even if the longest has no row
        return self.once(("width", plain(dim)), lambda: tf.maximum(tf.reduce_max(self.lengths(dim)), 0))

    def shape(self, dims: Sequence[Dim], packed: bool) -> list[int | tf.Tensor]:
        if not packed:
            return [self.width(dim) for dim in dims]
        frames = self.frames(dims[1], packed)
        return [frames.rows, frames.columns, *(dim.dimension for dim in dims[2:])]

    def reshaped(self, tensor: tf.Tensor, dims: Sequence[Dim], packed: bool) -> tf.Tensor:
        key = "shape", packed, *map(plain, dims)
        return tf.reshape(tensor, self.once(key, lambda: tf.convert_to_tensor(self.shape(dims, packed), tf.int32)))

    def frames(self, dim: Dim, packed: bool) -> Frames:
        if packed and not self.target.converted:
            return self.spaced_frames(dim, self._gaps.get(plain(dim), 0))
        make = self._unjoined_frames if packed else self._padded_frames
        return self.once(("frames", plain(dim), packed), lambda: make(dim))

    def is_filled(self, dim: Dim) -> bool:
        """Whether its padded axis is never empty."""
        return plain(dim) in self.target.filled

    def is_whole(self, dim: Dim) -> bool:
        """Whether its axis has no padding, and is the same packed or not: it holds one sequence, which has frames."""
        return self.target.batch_size == 1 and self._outer is None and self.is_filled(dim)

    def keeps_apart(self, dim: Dim, gap: int) -> bool:
        """Whether at least that many free frames lie between packed sequences."""
        return not self.target.uses("packed_frames") or self._gaps.get(plain(dim), 0) >= gap

    def spaced_frames(self, dim: Dim, gap: int) -> Frames:
        in_one_row = self.target.uses_on_gpu("rounded_shapes") and self.target.uses("packed_frames")
        make = self._rounded_frames if in_one_row else self._packed_frames
        return self.once(("spaced frames", plain(dim), gap), lambda: make(dim, gap))

    def longest_first(self, dim: Dim) -> tuple[tf.Tensor, tf.Tensor]:
        """The lengths from the largest down, and whose each is."""
        found = self.once(("longest first", plain(dim)), lambda: tf.math.top_k(self.lengths(dim), self.batch_size))
        return found.values, found.indices

    def _padded_frames(self, dim: Dim) -> Frames:
        width, sequence = self.width(dim), tf.range(self.batch_size)
        position = tf.range(width)[None, :]
        real = position < self.lengths(dim)[:, None]
        return Frames(self.batch_size, width, sequence * width, sequence[:, None], position, real)

    def _unjoined_frames(self, dim: Dim) -> Frames:
        """In a graph that is converted, packed means padded to at least one column."""
        columns, each = tf.maximum(self.width(dim), 1), tf.range(self.batch_size)
        position = tf.tile(tf.range(columns)[None, :], [self.batch_size, 1])
        real = position < self.lengths(dim)[:, None]
        return Frames(self.batch_size, columns, each * columns, each[:, None], position, real)

    def _packed_frames(self, dim: Dim, gap: int) -> Frames:
        """Two long rows or one row for each sequence. That is a choice of index values, so one graph serves both.

        Not one long row, because oneDNN's convolution has a slow path for a batch of one.
        """
        lengths, each = self.lengths(dim), tf.range(self.batch_size)
        widest = tf.maximum(self.width(dim), 1)  # some kernels refuse an axis of size 0
        slots = tf.maximum(lengths + gap, 1)
        # From the longest down, the sequences go to the rows 0, 1, 1, 0, 0, 1, ..., which evens them out.
        second = tf.scatter_nd(self.longest_first(dim)[1][:, None], (each + 1) // 2 % 2, [self.batch_size])
        in_rows = tf.stack([slots * (1 - second), slots * second])
        longer = tf.maximum(tf.reduce_max(tf.reduce_sum(in_rows, 1)), 1)
        if (allowed := "packed_frames" not in self.target.disabled) and not self.target.always_packs:
            joined = (self.batch_size > 2) & (2 * longer < self.batch_size * widest)
        else:
            joined = (self.batch_size > 0) & allowed
        rows, columns = tf.where(joined, 2, self.batch_size), tf.where(joined, longer, widest)
        before = tf.cumsum(in_rows, axis=1, exclusive=True)
        starts = tf.where(joined, tf.where(second > 0, longer + before[1], before[0]), each * widest)
        cells = tf.range(rows * columns)
        by_start = tf.math.top_k(-starts, self.batch_size)
        sequence = tf.gather(by_start.indices, tf.searchsorted(-by_start.values, cells, side="right") - 1)
        sequence = tf.reshape(sequence, [rows, columns])
        position = tf.reshape(cells, [rows, columns]) - tf.gather(starts, sequence)
        return Frames(rows, columns, starts, sequence, position, position < tf.gather(lengths, sequence))

    def _rounded_frames(self, dim: Dim, gap: int) -> Frames:
        """One long row, whose width is the only size that varies, and takes few values."""
        lengths = self.lengths(dim)
        slots = tf.maximum(lengths + gap, 1)
        starts, rows = tf.cumsum(slots, exclusive=True), tf.minimum(self.batch_size, 1)
        columns = rounded_up(tf.reduce_sum(slots))
        cells = tf.range(rows * columns)
        sequence = tf.reshape(tf.searchsorted(starts, cells, side="right") - 1, [rows, columns])
        position = tf.reshape(cells, [rows, columns]) - tf.gather(starts, sequence)
        return Frames(rows, columns, starts, sequence, position, position < tf.gather(lengths, sequence))

    def real(self, x: Value) -> tf.Tensor:
        """A mask that broadcasts to `x`: true where it is no padding."""

        def make() -> tf.Tensor:
            masks = [
                Value(self.frames(dim, x.packed).real, x.data, (batch_dim, dim)).spread_over(x.dims)
                for dim in x.dims
                if dim.is_dynamic()
            ]
            mask = masks[0] if masks else tf.constant(True)
            for other in masks[1:]:
                mask &= other
            return mask

        return self.once(("real", x.dims, x.packed), make)

    def masked(self, x: Value, fill: float = 0) -> Value:
        """`x` with `fill` in its padding. No gradient passes through the padding, not even a NaN."""
        if x.fill == fill or not any(dim.is_dynamic() for dim in x.dims):
            return x
        if all(self.is_whole(dim) for dim in x.dims if dim.is_dynamic()):
            return replace(x, fill=fill)

        def make() -> Value:
            if not x.packed or not self._scatters_masks:
                return x.like(tf.where(self.real(x), x.tensor, scalar(fill, x.tensor.dtype)), fill=fill)
            holes = self.once(("holes", plain(x.dims[1])), lambda: tf.where(~self.frames(x.dims[1], True).real))
            return x.like(_filled(x.tensor, holes, fill), fill=fill)

        return self._converted("masked", x, make, fill)

    def padded(self, x: Value) -> Value:
        if not x.packed:
            return x
        if self._packs_as_it_is(x.dims[1]):
            return replace(x, packed=False)
        if self.target.converted:
            cut = self.once(("padded", x.tensor.ref()), lambda: x.tensor[:, : self.width(x.dims[1])])
            return replace(x, tensor=cut, packed=False)
        return self._converted("padded", x, lambda: self.remap(x, x.dims[1], x.dims[1], packed=False))

    def packed(self, x: Value, fill: float = 0) -> Value:
        """`x` packed, if it has exactly one dynamic dim. Where this moves it, the gaps get `fill` for free."""
        dim = packable_dim(x.dims)
        if x.packed or dim is None:
            return x
        if self._packs_as_it_is(dim):
            return replace(self.leading(x, dim), packed=True)
        if self.target.converted:
            grid = self.once(("packed", x.tensor.ref(), x.dims), lambda: nonempty(self.leading(x, dim).tensor, 1))
            dims = (batch_dim, dim, *without(x.dims, batch_dim, dim))
            return Value(grid, x.data, dims, True, 0 if x.fill == 0 else None)
        return self._converted("packed", x, lambda: self.remap(x, dim, dim, fill=fill, packed=True), fill)

    def _packs_as_it_is(self, dim: Dim) -> bool:
        return self.is_filled(dim) if self.target.converted else self.is_whole(dim)

    def _converted(self, how: str, x: Value, make: Callable[[], Value], fill: float = 0) -> Value:
        # Keyed by the tensor, so that copies of a layer share the work.
        return replace(self.once((how, x.tensor.ref(), x.dims, fill), make), data=x.data)

    def batched(self, x: Value) -> Value:
        """`x`, repeated for each sequence if it has no batch dim."""
        if batch_dim in x.dims:
            return x
        dims = (batch_dim, *x.dims)
        return x.like(tf.broadcast_to(x.tensor, self.shape(dims, False)), dims)

    def leading(self, x: Value, dim: Dim) -> Value:
        """`x` with batch and `dim` as its first two axes."""
        if x.packed and x.dims[1] == dim:
            return x
        return self.batched(self.padded(x)).starting_with(batch_dim, dim)

    def remap(
        self,
        x: Value,
        dim: Dim,
        out_dim: Dim,
        rule: IndexRule = lambda position, length: position,
        *,
        fill: float = 0,
        packed: bool | None = None,
    ) -> Value:
        """Replaces `dim` by `out_dim`, reading where `rule` says. A read outside the sequence gives `fill`."""
        if dim.dimension is not None and out_dim.dimension is not None:
            index = rule(tf.range(out_dim.dimension), self.length)
            dims = swapped(x.dims, dim, out_dim)
            inside = Value((index >= 0) & (index < dim.dimension), x.data, (out_dim,)).spread_over(dims)
            taken = tf.gather(x.tensor, tf.clip_by_value(index, 0, dim.dimension - 1), axis=x.axis(dim))
            return x.like(tf.where(inside, taken, scalar(fill, taken.dtype)), dims)
        x = self.leading(x, dim)
        dims = swapped(x.dims, dim, out_dim)
        alone = packable_dim(dims) == out_dim
        packed = alone and (x.packed if packed is None else packed)
        to = self.frames(out_dim, packed)
        index = tf.where(to.real, rule(to.position, lambda of: to.spread(self.length(of))), -1)
        starts = self.frames(dim, x.packed).starts
        tensor = self.take(x.tensor, to.spread(starts), to.spread(self.length(dim)), index, fill)
        return Value(tensor, x.data, dims, packed, fill if alone else None)

    def take(self, tensor: tf.Tensor, start: tf.Tensor, length: Any, index: tf.Tensor, fill: float) -> tf.Tensor:
        """For each cell of the grid `index`, the frame `start + index` of the first two axes; `fill` outside."""
        rows, columns, *rest = sizes(tensor)
        count = rows * columns
        flat = tf.reshape(tensor, [count, *rest])
        flat = nonempty(flat, 0)  # so that frame 0 exists
        inside = (index >= 0) & (index < length)
        taken = tf.gather(flat, tf.where(inside, start + index, 0))
        if all(isinstance(size, int) for size in rest) and self._scatters_masks:
            return _filled(taken, tf.where(~inside), fill)
        return tf.where(inside[(..., *[None] * len(rest))], taken, scalar(fill, taken.dtype))


def nonempty(tensor: tf.Tensor, axis: int, least: int = 1) -> tf.Tensor:
    """`tensor`, padded with zeros to at least `least` on `axis`. It is not copied if it has that many."""
    size = tensor.shape[axis]
    if size is not None and size >= least:
        return tensor
    missing = tf.maximum(least - tf.shape(tensor)[axis], 0)
    padded = tf.pad(tensor, [[0, missing if other == axis else 0] for other in range(tensor.shape.rank)])
    return tf.ensure_shape(padded, [None if other == axis else n for other, n in enumerate(tensor.shape)])


def rounded_up(size: tf.Tensor) -> tf.Tensor:
    """To one of eight sizes between two powers of two, and to at least 1. cuDNN tunes each new shape of a conv."""
    allowed = tf.constant([*range(1, 8), *(eighths << shift for shift in range(28) for eighths in range(8, 16))])
    return tf.gather(allowed, tf.searchsorted(allowed, [size]))[0]


def _filled(tensor: tf.Tensor, holes: tf.Tensor, fill: float) -> tf.Tensor:
    # A plain copy and a scatter into the holes are faster than a select.
    values = tf.fill([tf.shape(holes)[0], *tensor.shape[2:]], scalar(fill, tensor.dtype))
    return tf.tensor_scatter_nd_update(tensor, holes, values)


def _maximum(a: Any, b: Any) -> Any:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else tf.maximum(a, b)
