"""`Target`: what will run the graph that is being traced. Kernels choose their ops by it; results are the same."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from tflayers.tensor import Dim

Optimization = Literal[
    "packed_frames",
    "shared_blocks",
    "update_function",
    "attention_groups",
    "kv_cache",
    "conv_gradients",
    "winograd",
    "layer_norm_kernel",
    "short_noise",
    "spaced_weights",
    "split_weights",
    "lstm_kernel",
    "block_lstm",
    "cudnn_lstm",
    "rounded_shapes",
    "host_indices",
    "ctc_op",
    "resolve_train_flag",
    "fold_batch_norm",
    "split_batches",
    "single_sequence",
    "split_frames",
    "filled_axes",
    "conv_products",
    "padded_convs",
    "fused_norms",
    "fused_attention",
    "folded_scales",
    "early_masks",
    "thin_norms",
    "hoisted_transposes",
]
"""What can be switched off. docs/performance.md says what each does."""


@dataclass(frozen=True)
class Target:
    name: str  # as messages call it
    stored: bool = False
    """Whether the graph is written to a file, and so may run on any machine."""
    converted: bool = False
    """Whether the graph becomes one of another runtime. Then it is never packed, and is built from common ops."""
    has_lists: bool = True
    """Whether a loop can collect its steps in a `tf.TensorArray`."""
    has_float64: bool = True
    has_any_fft_size: bool = True
    """Whether an FFT's size may be other than a power of two."""
    has_rnn_ops: bool = False
    """Whether a whole LSTM or GRU becomes one op."""
    has_attention_op: bool = False
    has_second_graph: bool = False
    """Whether the file may also hold a graph for a single sequence, which its loader then chooses."""
    batch_size: int | None = None
    takes_empty: bool = True
    """Whether every op can be given a sequence without frames."""
    filled: frozenset[Dim] = frozenset()
    """The dims on which some sequence of every batch has a frame."""
    processor: Literal["cpu", "onednn", "gpu"] = "cpu"
    disabled: frozenset[Optimization] = frozenset()
    always_packs: bool = False
    """For tests: `packed_frames` also joins the batches in which that saves no frames."""

    def uses(self, optimization: Optimization) -> bool:
        """For kernels. They are tuned for TensorFlow: other runtimes look for the plain ops, and fuse those."""
        return not self.converted and optimization not in self.disabled

    def uses_on_gpu(self, optimization: Optimization) -> bool:
        return self.processor == "gpu" and self.uses(optimization)

    def without(self, optimizations: Collection[Optimization]) -> Target:
        return replace(self, disabled=self.disabled | set(optimizations))


IN_PROCESS = Target("TensorFlow")
STORED = Target("a stored TensorFlow graph", stored=True)
ONNX = Target("ONNX", stored=True, converted=True, has_rnn_ops=True, has_attention_op=True)
LITERT = Target(
    "LiteRT",
    stored=True,
    converted=True,
    has_lists=False,
    has_float64=False,
    has_any_fft_size=False,
    batch_size=1,
    takes_empty=False,
)
