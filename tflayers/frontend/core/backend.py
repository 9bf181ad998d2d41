"""What a backend must do. The functions of the frontend have checked the arguments, and compose everything else.

Most methods take `out`, the result's template, and return its raw value. A backend knows the lengths of a dynamic dim
for each sequence, and never lets padding reach a real position.
"""

from __future__ import annotations

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, TypeAlias

from tflayers.layers.kernels.sliding_window import Window
from tflayers.layers.loop import Growth
from tflayers.layers.losses.transducer import LatticeAxes, TransducerLoss
from tflayers.layers.transposed_conv import Stretch
from tflayers.tensor import Dim

if TYPE_CHECKING:
    from tflayers.frontend.core.tensor import Operand, Tensor
    from tflayers.frontend.nn.parameter import Parameter

Raw: TypeAlias = Any
Outside: TypeAlias = Literal["error", "clip"] | float
"""What a position out of range does. A number is what it reads."""


Slides: TypeAlias = Sequence[Window] | Sequence[Stretch]
"""The spatial axes of a conv, or of a transposed one."""


class Backend(ABC):
    eager: ClassVar[bool]
    is_checkpointing = False  # inside rf.gradient_checkpoint_scope

    def __init__(self) -> None:
        # What the frontend knows of dynamic dims. The keys are detached, so that users' dims can be collected.
        self.per_sequence: dict[Dim, bool] = {}  # False if one length serves the whole batch
        self.ragged: dict[Dim, Tensor] = {}  # lengths that vary within a sequence, of which the backend has the largest
        self.joined: dict[Dim, Dim] = {}  # a dim that holds the batch -> each sequence's part of it
        self.widths: dict[Dim, Dim] = {}  # a dim -> the one that is as long as its longest sequence
        self.given: dict[Dim, Raw] = {}  # the value that a dim's lengths were set from
        self.counter = itertools.count()  # keeps aliases of one dim apart
        self.generation = object()  # replaced when a dim gets other lengths

    @abstractmethod
    def has_lengths(self, leaf: Dim) -> bool: ...

    @abstractmethod
    def set_lengths(self, leaf: Dim, lengths: Tensor) -> None: ...

    @abstractmethod
    def lengths(self, dim: Dim, out: Tensor) -> Raw:
        """For `batch_dim`, the number of sequences."""

    @abstractmethod
    def positions(self, dim: Dim, out: Tensor) -> Raw: ...

    @abstractmethod
    def holds(self, raw: Raw) -> bool:
        """Whether a value that was built earlier can be used here."""

    @abstractmethod
    def constant(self, value: Any, out: Tensor) -> Raw:
        """`value` is a number, an array of the shape of `out`, or a value of the backend's own kind."""

    @abstractmethod
    def random(self, distribution: Literal["uniform", "normal", "truncated_normal"], out: Tensor) -> Raw: ...

    @abstractmethod
    def parameter(self, parameter: Parameter) -> Raw: ...

    @abstractmethod
    def assign(self, parameter: Parameter, value: Tensor) -> None: ...

    @abstractmethod
    def unary(self, name: str, x: Tensor, out: Tensor) -> Raw:
        """`name` is one of the activations of the layers."""

    @abstractmethod
    def binary(self, kind: str, a: Operand, b: Operand, out: Tensor) -> Raw:
        """`kind` is one of `combine` or `compare`. Tensors have one dtype, and a number fits it."""

    @abstractmethod
    def where(self, condition: Tensor, a: Operand, b: Operand, out: Tensor) -> Raw: ...

    @abstractmethod
    def cast(self, x: Tensor, out: Tensor) -> Raw: ...

    @abstractmethod
    def broadcast(self, x: Tensor, out: Tensor) -> Raw:
        """`out` has the dims of `x` in any order, and perhaps more."""

    @abstractmethod
    def rename(self, x: Tensor, old: Dim, new: Dim, out: Tensor) -> Raw:
        """Both dims have lengths, which must agree."""

    @abstractmethod
    def merge(self, x: Tensor, dims: Sequence[Dim], out: Tensor) -> Raw:
        """Merges the dims into one. Only the first may differ in length between sequences."""

    @abstractmethod
    def unmerge(self, x: Tensor, dim: Dim, parts: Sequence[Dim], out: Tensor) -> Raw:
        """Splits `dim` into `parts`. All these dims are static."""

    @abstractmethod
    def join_batch(self, x: Tensor, dim: Dim, joined: Dim, out: Tensor) -> Raw:
        """Lays the real positions of the batch and `dim` end to end. It gives `joined` its length, if it has none."""

    @abstractmethod
    def split_batch(self, x: Tensor, joined: Dim, dim: Dim, out: Tensor) -> Raw: ...

    @abstractmethod
    def concat(self, parts: Sequence[tuple[Tensor, Dim]], out: Tensor) -> Raw | None:
        """The other dims agree. For dynamic dims it may answer None."""

    @abstractmethod
    def gather(self, x: Tensor, dim: Dim, index: Tensor | int, outside: Outside, out: Tensor) -> Raw: ...

    @abstractmethod
    def scatter(
        self, x: Tensor, index: Tensor, dims: Sequence[Dim], new: Dim, mode: str, drop_outside: bool, out: Tensor
    ) -> Raw:
        """`mode` is "sum", "max" or "min". A position that gets no value is 0."""

    @abstractmethod
    def reduce(self, x: Tensor, mode: str, dims: Sequence[Dim], out: Tensor) -> Raw:
        """As the layer `reduce`, but `dims` may hold the batch."""

    @abstractmethod
    def cumsum(self, x: Tensor, dim: Dim, out: Tensor) -> Raw: ...

    @abstractmethod
    def top_k(self, x: Tensor, dim: Dim, k: int | None, out: Tensor) -> tuple[Raw, Raw]:
        """The values and their positions, along the last dim of `out`. Without `k`, all of them."""

    @abstractmethod
    def scaled_gradient(self, x: Tensor, scale: Tensor, shift: Tensor, dim: Dim | None, out: Tensor) -> Raw:
        """As the layer `scaled_grad`, whose `scale_shift_by_sum_over_axis` is `dim`."""

    @abstractmethod
    def checkpoint_scope(self) -> contextlib.AbstractContextManager[object]:
        """What is computed inside is computed again for the gradients. These are never nested."""

    @abstractmethod
    def matmul(self, a: Tensor, b: Tensor, dims: Sequence[Dim], out: Tensor) -> Raw: ...

    @abstractmethod
    def conv(self, x: Tensor, in_dim: Dim, slides: Slides, weights: Tensor, bias: Tensor | None, out: Tensor) -> Raw:
        """With windows, `weights` is [out, in / groups, ...]. With stretches it is transposed, and [in, out, ...]."""

    @abstractmethod
    def stft(self, x: Tensor, window: Window, fft_length: int, weights: list[float] | None, out: Tensor) -> Raw:
        """`out` ends in the frames and the frequencies. `weights` take the place of the Hann window."""

    @abstractmethod
    def ctc_loss(self, logits: Tensor, classes: Dim, targets: Tensor, blank: int, out: Tensor) -> Raw: ...

    @abstractmethod
    def transducer_loss(
        self,
        logits: Tensor,
        axes: LatticeAxes,
        targets: Tensor,
        loss: TransducerLoss,
        simple: Sequence[Tensor],
        out: Tensor,
    ) -> Raw:
        """The classes are the features. `simple` has the two simple logits if the loss prunes."""

    @property
    def is_nested(self) -> bool:
        """Whether a branch or a loop's body is being recorded."""
        return False

    def fused(self, name: str, *arguments: Any) -> Any:
        """The raw result of the backend's own method `fused_<name>`. Without one, or on None, the frontend composes."""
        method = getattr(self, f"fused_{name}", None)
        return method and method(*arguments)

    def unmasked(self) -> contextlib.AbstractContextManager[None]:
        """Inside, the backend may leave out its masks."""
        return contextlib.nullcontext()

    def set_seed(self, seed: int) -> None:  # noqa: B027
        """For a backend that has its own random number generator."""


class LoopControl(NamedTuple):
    """What ends a loop besides the lengths of its axis."""

    first: Tensor | None = None  # whether a sequence takes the first step
    further: Tensor | None = None  # in the body: whether it takes another
    limit: Tensor | int | None = None


class LoopState(NamedTuple):
    """One tensor of a loop's state."""

    first: Tensor
    next: Tensor
    last: Tensor  # only a template
    growths: Sequence[Growth] = ()
    shared: bool = False  # by the whole batch
