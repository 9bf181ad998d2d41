"""What a layer may ask and do while its part of the graph is built."""

from __future__ import annotations

import hashlib
import string
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from tflayers.errors import Error, suggest
from tflayers.layers.core.layer import LayerRef, ParamRef
from tflayers.layers.core.sequence_layout import SequenceLayout
from tflayers.layers.core.value import Value
from tflayers.layers.kernels.dropout import dropout_factors
from tflayers.lazy import tf
from tflayers.tensor import Data, Dim, batch_dim
from tflayers.tensor.data import row_order
from tflayers.tensor.dim import leaves, plain
from tflayers.tensor.matching import match_dims

Precision = Literal["bfloat16"]


@dataclass(frozen=True)
class Check:
    """A condition on each sequence. A failed one reads as `parts` with that sequence's `values` in between."""

    holds: tf.Tensor
    parts: tuple[str, ...]
    values: tuple[tf.Tensor, ...]


class Grid(NamedTuple):
    """Converts between a flat list of steps or hypotheses, and the shape [sequences, rows of each sequence]."""

    by_sequence: Callable[[tf.Tensor], tf.Tensor]
    as_rows: Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Sharing:
    """Lets rows that are steps or hypotheses read a value of their sequence without copying it."""

    owner: tf.Tensor  # each row's sequence
    grid: Grid
    originals: dict[object, tf.Tensor] = field(default_factory=dict)  # a copy for each row -> the sequences' own


class Beam(NamedTuple):
    """What a search knows of each row, which is a hypothesis."""

    scores: tf.Tensor  # -inf for one that does not exist
    parents: tf.Tensor | None = None  # right after a choice: its place in the beam before


@dataclass(frozen=True)
class Replica:
    """One of several copies of a training step, each with its own part of the joined batch."""

    has_data: tf.Tensor  # if not, it runs on a filler that must count for nothing

    def summed(self, tensor: tf.Tensor) -> tf.Tensor:
        own = tf.where(self.has_data, tensor, tf.zeros_like(tensor))
        if own.graph is not self.has_data.graph:  # replicas that take different ways would wait forever
            raise Error(
                "on several devices or workers, statistics of the batch cannot be taken in a branch or a loop's cycle. "
                "Move the layer out of it, or use layer_norm."
            )
        total = tf.distribute.get_replica_context().all_reduce("sum", own)
        return tf.where(self.has_data, total, tf.stop_gradient(total))


def salt_of(path: str, role: str) -> int:
    """What sets a layer's random numbers apart from those of the others."""
    return int.from_bytes(hashlib.blake2b(f"{path}\0{role}".encode(), digest_size=7).digest(), "big")


@dataclass
class Trace:
    """The state that all layers of one traced graph share."""

    layout: SequenceLayout
    behavior_version: int
    params: Mapping[str, tf.Tensor]
    dim_origins: Mapping[Dim, str]
    inputs: Collection[str]  # the names of the templates that are inputs
    seed: tf.Tensor  # two int64: the run's seed and the step
    training: bool = False
    differentiating: bool = False
    watched: Collection[int] = ()  # the nodes with respect to which `gradient` layers differentiate
    checks: list[Check] = field(default_factory=list)
    updates: dict[str, tf.Tensor] = field(default_factory=dict)
    step: tf.Tensor | None = None  # inside a loop's cycle
    sharing: Sharing | None = None
    beam: Beam | None = None
    epoch: tf.Tensor = field(default_factory=lambda: tf.constant(1))  # int32, from 1; outside training it is 1
    replica: Replica | None = None
    mixed_precision: Precision | None = None
    frozen: Collection[str] = ()  # the parameters that no layer may update
    carried: Mapping[str, tf.Variable] = field(default_factory=dict)  # states from the training step before
    to_carry: dict[str, tf.Tensor] = field(default_factory=dict)  # and for the next one
    recompute_activations: bool = False
    salt: Callable[[str, str], tf.Tensor] = lambda path, role: tf.constant([salt_of(path, role), 0], tf.int64)

    def summed_over_replicas(self, tensor: tf.Tensor) -> tf.Tensor:
        """Turns a sum over this graph's sequences into the sum over the joined batch. It is differentiable.

        `tensor` is a float, and has the same static shape on every replica.
        """
        return tensor if self.replica is None else self.replica.summed(tensor)


@dataclass(frozen=True)
class BuildContext:
    """Given to `Layer.build`. `out` is the template that `infer` returned."""

    trace: Trace
    path: str
    place: str  # how messages name the layer
    out: Data
    run_branch: Callable[[str], Mapping[LayerRef, Value]]  # builds it, and gives what the layer reads of it
    template: Callable[[LayerRef], Data]
    packed: bool = False
    inputs: Mapping[LayerRef, Value] = field(default_factory=dict)
    param_names: Mapping[str, str] = field(default_factory=dict)
    new_dims: Collection[Dim] = ()
    param_dropout: Mapping[str, float] = field(default_factory=dict)
    param_noise: Mapping[str, float] = field(default_factory=dict)
    sub_values: dict[str, Value] = field(default_factory=dict)

    @property
    def training(self) -> bool:
        """Whether this graph is a training step. It is a plain bool: each mode is traced by itself."""
        return self.trace.training

    @property
    def layout(self) -> SequenceLayout:
        return self.trace.layout

    @property
    def behavior_version(self) -> int:
        return self.trace.behavior_version

    def input(self, ref: LayerRef) -> Value:
        """The value of the layer that an option names."""
        return self.inputs[ref]

    def param(self, name: str) -> tf.Tensor:
        """A parameter that `infer` declared."""
        if (derived := self.inputs.get(ParamRef(name))) is not None:
            return derived.arranged(derived.data.dims).tensor
        if name not in self.param_names:
            raise Error(f"infer() declared no parameter {name!r}. {suggest(name, self.param_names)}")
        tensor = self.trace.params[self.param_names[name]]
        if self.training and (scale := self.param_noise.get(name)):
            seed = self.seed(f"noise on {name}", every_step=False)
            tensor += tf.random.stateless_normal(tf.shape(tensor), seed, stddev=scale)
        if self.training and (rate := self.param_dropout.get(name)):
            seed = self.seed(f"dropout of {name}", every_step=False)
            return tensor * dropout_factors(self.layout.target, tf.shape(tensor), rate, seed, tensor.dtype)
        return tensor

    def is_frozen(self, tensor: tf.Tensor) -> bool:
        """Whether this is a parameter that training must leave as it is."""
        return any(self.trace.params.get(name) is tensor for name in self.trace.frozen)

    def update_param(self, name: str, value: tf.Tensor) -> None:
        """Sets a parameter at the end of this training step, unless it is frozen."""
        if self.param_names[name] not in self.trace.frozen:
            self.trace.updates[self.param_names[name]] = value

    def lengths(self, dim: Dim) -> tf.Tensor:
        """Each sequence's length on `dim`."""
        return self.layout.lengths(dim)

    def set_lengths(self, dim: Dim, lengths: tf.Tensor) -> None:
        """Gives the lengths of a dynamic dim from `ctx.new_dim`."""
        self.layout.set_lengths(dim, tf.ensure_shape(tf.cast(lengths, tf.int32), [None]))

    def seed(self, role: str = "", *, every_step: bool = True) -> tf.Tensor:
        """A seed for the `tf.random.stateless_*` functions: this layer's own, and new in each step."""
        seed = self.trace.seed + self.trace.salt(self.path, role)
        if every_step and self.trace.step is not None:
            seed += tf.cast(self.trace.step, tf.int64) * [1, 0]
        return seed

    def value(self, tensor: tf.Tensor, dims: Sequence[Dim], *, fill: float | None = None) -> Value:
        return Value(tensor, self.out, tuple(dims), self.packed, fill)

    def guarded(self, x: Value, fill: float = 0) -> Value:
        """`x`, masked if gradients are taken.

        Use it before and after an op that can turn finite padding into inf or NaN. Outside the padding that does no
        harm, except to the gradients of parameters, which sum 0 * NaN over it.
        """
        return self.layout.masked(x, fill) if self.trace.differentiating else x

    def order_for(self, values: Sequence[Value], out: Data) -> tuple[Dim, ...]:
        """An axis order for `out` that spares the first full-sized one of `values` a transpose."""
        for x in values:
            if len(pairs := match_dims(x.data, out)) == len(out.dims):
                return tuple(pairs[dim] for dim in x.dims if dim in pairs)
        return row_order(out)

    def aligned(self, x: Value, out: Data, order: Sequence[Dim]) -> tf.Tensor:
        """The tensor of `x`, ready to broadcast against `out` in the axis order `order`."""
        return self.matched(x, out).spread_over(order)

    def matched(self, x: Value, out: Data) -> Value:
        """`x` under the dims of `out` that its own stand for, and without those that are stretched."""
        pairs = match_dims(x.data, out)
        stretched = [axis for axis, dim in enumerate(x.dims) if dim not in pairs]
        tensor = tf.squeeze(x.tensor, stretched) if stretched else x.tensor
        return x.like(tensor, [pairs[dim] for dim in x.dims if dim in pairs])

    def filled_out(self, tensor: tf.Tensor, order: Sequence[Dim]) -> tf.Tensor:
        """`tensor` broadcast to the full size of the axes `order`."""
        if tensor.shape.is_fully_defined() and tensor.shape.as_list() == [dim.dimension for dim in order]:
            return tensor
        return tf.broadcast_to(tensor, tf.convert_to_tensor(self.layout.shape(order, self.packed), tf.int32))

    def require(self, holds: tf.Tensor, *message: Any) -> None:
        """Stops the run at a sequence for which `holds` is false. `message` is text and per-sequence ints in turn.

        The graph must still run to its end on such a sequence: the check is read afterwards.
        """
        parts = (f"{self.place}: {message[0]}", *message[2::2])
        self.trace.checks.append(Check(holds, parts, tuple(message[1::2])))

    def heavy(self, op: Callable[..., tf.Tensor], *operands: tf.Tensor | None) -> tf.Tensor:
        """`op` of float32 operands, for a large matrix multiplication. With `mixed_precision` it runs in that type."""
        if (precision := self.trace.mixed_precision) is None:
            return op(*operands)
        return tf.cast(op(*(None if x is None else tf.cast(x, precision) for x in operands)), tf.float32)

    def shared_einsum(self, a: Value, b: Value, out: Sequence[Dim]) -> Value:
        """Multiplies two padded values, and sums over the dims that `out` lacks.

        Steps and hypotheses of one sequence share the values of the network around their loop. This spares such a
        value a copy for each of them.
        """
        sharing, dims = self.trace.sharing, dict.fromkeys([batch_dim, *a.dims, *b.dims])
        letters = dict(zip(dims, string.ascii_letters[1:], strict=False))  # "b" goes to the batch
        first, second, result = ("".join(letters[dim] for dim in axes) for axes in (a.dims, b.dims, out))
        pairs = [(first, a.tensor), (second, b.tensor)]
        for (own_axes, own), (shared_axes, shared) in (pairs, pairs[::-1]):
            if sharing and shared.ref() in sharing.originals and "b" in own_axes and result.startswith("b"):
                own = tf.einsum(f"{own_axes}->b{own_axes.replace('b', '')}", own) if own_axes[0] != "b" else own
                split = f"bZ{own_axes.replace('b', '')},{shared_axes}->bZ{result[1:]}"
                y = tf.einsum(split, sharing.grid.by_sequence(own), sharing.originals[shared.ref()])
                return self.value(sharing.grid.as_rows(y), out)
        return self.value(tf.einsum(f"{first},{second}->{result}", a.tensor, b.tensor), out)

    def class_indices(self, x: Value) -> tf.Tensor:
        """The indices of the sparse `x`, safe to look up: 0 in the padding, and checked against the class count."""
        x = self.layout.masked(x)
        index = tf.cast(x.tensor, tf.int32)
        if x.data.name in self.trace.inputs or x.data.dim is None:  # inputs are checked as they are read
            return index
        wrong = (index < 0) | (index >= x.data.dim)
        self.require_none(x.like(wrong), f"{x.data.name!r} holds a class outside 0 to {x.data.dim - 1}")
        return tf.where(wrong, 0, index)

    def require_none(self, wrong: Value, message: str) -> None:
        """Stops the run at a sequence where the bool value `wrong` is true on a real frame."""
        wrong = self.layout.masked(self.layout.batched(self.layout.padded(wrong))).starting_with(batch_dim)
        self.require(~tf.reduce_any(wrong.tensor, list(range(1, len(wrong.dims)))), message)

    def require_same_lengths(self, a: Dim, b: Dim, a_name: str, b_name: str, fix: str) -> None:
        if plain(a) != plain(b):
            first, second = self.lengths(a), self.lengths(b)
            one, other = self._with_origin(a_name, a), self._with_origin(b_name, b)
            self.require(
                tf.equal(first, second), f"{one} has ", first, f" frames, but {other} has ", second, f". {fix}"
            )

    def origins(self, dim: Dim) -> str:
        """The data keys or layers that the lengths of `dim` come from."""
        return " and ".join(self.trace.dim_origins[leaf] for leaf in leaves(dim))

    def _with_origin(self, name: str, dim: Dim) -> str:
        return f"{name} (from {self.origins(dim)})" if dim.is_dynamic() else name
