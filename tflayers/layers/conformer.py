"""The Conformer encoder, as one entry of a dict."""

from __future__ import annotations

from typing import Literal

from tflayers.errors import Error
from tflayers.layers.containers import Composite, Spec, chain, dropout_spec
from tflayers.layers.core.layer import idle_if
from tflayers.options import PositiveInt, Rate, option


class ConformerLayer(Composite, name="conformer"):
    """A Conformer encoder: convolutions that lower the frame rate, then blocks of attention and convolution.

    It is a subnetwork whose layers `front`, `block1`, `block2` and so on can be read as `<layer>/block2`, for an
    intermediate loss. Attention knows relative positions, so any length works.
    """

    n_out: PositiveInt = option("The width of each block, and of the output.", default=256)
    num_layers: PositiveInt = option("The number of blocks.", default=12)
    num_heads: PositiveInt = option("The heads of attention. It must divide `n_out`.", default=4)
    ff_dim: PositiveInt | None = option("The inner width of the feed-forward parts: 4 times `n_out`.", default=None)
    conv_kernel_size: PositiveInt = option("The frames that a block's convolution reads.", default=15)
    conv_norm: Literal["layer_norm", "batch_norm"] = option("The norm after it.", default="layer_norm")
    subsampling: Literal[1, 2, 4, 8] = option(
        "Input frames for each output frame. Each halving is a 3x3 convolution over time and features.", default=4
    )
    subsampling_channels: PositiveInt = option("The channels of those convolutions.", default=32)
    dropout: Rate = option("Dropout inside the blocks.", default=0.1)
    causal: bool = option("The blocks read no later frames, so that the encoder can stream.", default=False)
    chunk_size: PositiveInt | None = option(
        "Like `causal`, but attention also reads the later frames of its own chunk of so many output frames. The "
        "look-ahead of all blocks together is one chunk.",
        default=None,
    )
    history: PositiveInt | None = option(
        "Attention reads at most so many frames before its own with `causal`, or before its chunk with `chunk_size`.",
        default=None,
    )

    def idle_options(self) -> dict[str, str]:
        idle = idle_if(self.subsampling == 1, "with 'subsampling': 1", "subsampling_channels")
        return idle | idle_if(self.chunk_size, "with 'chunk_size'", "causal")

    def network(self) -> dict[str, Spec]:
        if self.n_out % self.num_heads:
            raise Error(
                f"option 'n_out' is {self.n_out}. Make it a multiple of 'num_heads', which is {self.num_heads}."
            )
        if self.history and not (self.causal or self.chunk_size):
            raise Error("option 'history' needs 'causal' or 'chunk_size'. Set one of them.")
        blocks = {f"block{number}": self._block() for number in range(1, self.num_layers + 1)}
        layers = {"front": self._front(), **blocks}
        return chain({name: {"class": "subnetwork", "subnetwork": inner} for name, inner in layers.items()})

    def _front(self) -> dict[str, Spec]:
        conv = {"class": "conv", "n_out": self.subsampling_channels, "filter_size": (3, 3), "strides": (2, 2)}
        conv |= {"padding": "centered", "activation": "relu"}
        layers = {f"conv{number}": conv for number in range(1, self.subsampling.bit_length())}
        if layers:
            split: Spec = {"class": "split_dims", "axis": "F", "dims": (-1, 1)}
            layers = {"channels": split, **layers, "features": {"class": "merge_dims", "axes": "static"}}
        layers |= {"linear": {"class": "linear", "n_out": self.n_out}, "dropout": dropout_spec(self.dropout)}
        return chain(layers)

    def _block(self) -> dict[str, Spec]:
        width, size, causal = self.n_out, self.conv_kernel_size, self.causal or self.chunk_size
        project: dict[str, Spec] = {"out": {"class": "linear", "n_out": width}, "dropout": dropout_spec(self.dropout)}
        hidden = {"class": "linear", "n_out": self.ff_dim or 4 * width, "activation": "swish"}
        feed_forward = {"hidden": hidden, "hidden_dropout": dropout_spec(self.dropout)}
        heads = {"class": "self_attention", "n_out": width, "total_key_dim": width, "num_heads": self.num_heads}
        heads |= {"key_shift": "positions", "history": self.history}
        heads |= {"chunk_size": self.chunk_size} if self.chunk_size else {"attention_left_only": self.causal}
        depthwise = {"class": "conv", "n_out": width, "groups": width, "filter_size": (size,)}
        convolution: dict[str, Spec] = {
            "in": {"class": "linear", "n_out": 2 * width},
            "glu": {"class": "gating", "activation": "identity"},
            **({"pad": {"class": "pad", "axes": "T", "padding": (size - 1, 0)}} if causal else {}),
            "depthwise": depthwise | {"padding": "valid" if causal else "same"},
            "depthwise_norm": _BATCH_NORM if self.conv_norm == "batch_norm" else {"class": "layer_norm"},
            "swish": {"class": "activation", "activation": "swish"},
        }
        parts = {"ff1": feed_forward, "attention": {"heads": heads}, "conv": convolution, "ff2": feed_forward}
        network = {"positions": {"class": "relative_positional_encoding", "n_out": width // self.num_heads}}
        network["positions"]["from"] = residual = "data"
        for part, steps in parts.items():
            last = residual
            for name, step in {"norm": {"class": "layer_norm"}, **steps, **project}.items():
                network[f"{part}_{name}"], last = {**step, "from": last}, f"{part}_{name}"
            half = {"class": "eval", "eval": "source(0) + 0.5 * source(1)"}
            add = half if steps is feed_forward else {"class": "combine", "kind": "add"}
            network[part], residual = {**add, "from": [residual, last]}, part
        return network | {"output": {"class": "layer_norm", "from": residual}}


# All that depends on behavior_version.
_BATCH_NORM = {
    "class": "batch_norm",
    "momentum": 0.1,
    "delay_sample_update": True,
    "param_version": 2,
    "masked_time": True,
}
