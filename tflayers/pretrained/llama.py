"""Llama and its like: causal Transformers with rotary positions, grouped queries and a gated feed-forward part."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np

from tflayers.errors import Error, located
from tflayers.layers.positional_encoding import rotation_rates
from tflayers.options import Count, Options, Positive, PositiveInt, Rate, from_mapping, option
from tflayers.pretrained.family import ActivationName, LayerCount, transformer_activation
from tflayers.pretrained.language_model import CausalLm
from tflayers.pretrained.tensors import Stored, linear, norm

_LINEAR = {"query": "self_attn.q_proj", "key": "self_attn.k_proj", "value": "self_attn.v_proj"}
_LINEAR |= {"attention_out": "self_attn.o_proj"}
_LINEAR |= {"ff_hidden": "mlp.up_proj", "ff_gate": "mlp.gate_proj", "ff_out": "mlp.down_proj"}


class RopeOptions(Options):
    """The kinds that are left out change with the text's length, or scale the attention's scores."""

    rope_type: Literal["default", "linear", "llama3"] = option("The kind of scaling.", default="default")
    rope_theta: Positive = option("The base.")
    partial_rotary_factor: float = option("The share of a head that rotates.", default=1.0)
    factor: Positive = option("How much slower the rotation is.", default=1.0)
    low_freq_factor: Positive = option("Pairs with fewer turns in the original context are slowed.", default=1.0)
    high_freq_factor: Positive = option("Those with more are not.", default=4.0)
    original_max_position_embeddings: PositiveInt = option("That context.")

    def layer_options(self, head_dim: int) -> dict[str, Any]:
        if self.partial_rotary_factor != 1:
            raise Error(f"'partial_rotary_factor' is {self.partial_rotary_factor}, and only 1 is supported")
        if self.rope_type != "llama3":
            factors = {"rotary_factors": self.factor} if self.rope_type == "linear" else {}
            return {"rotary_base": self.rope_theta, **factors}
        rates = rotation_rates(head_dim, self.rope_theta)
        turns = self.original_max_position_embeddings * rates / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return {"rotary_base": self.rope_theta, "rotary_factors": (1 / (kept + (1 - kept) / self.factor)).tolist()}


class Llama(CausalLm):
    tensor_prefixes = ("model.",)
    fixed: ClassVar[Mapping[str, Sequence[object]]] = MappingProxyType(
        {"rope_interleaved": (False,), "partial_rotary_factor": (1,), "sliding_window": ()}
    )
    ignored: ClassVar[Collection[str]] = ("is_llama_config", "pretraining_tp", "unsloth_version", "unsloth_fixed")

    vocab_size: PositiveInt = option("The rows of the embedding.", default=32000)
    bos_token_id: Count | None = option("The label before each text.", default=1)
    eos_token_id: Count | tuple[Count, ...] | None = option("The end label.", default=2)
    tie_word_embeddings: bool = option("Whether the output layer uses the embedding's weights.", default=False)
    hidden_size: PositiveInt = option("The width.", default=4096)
    intermediate_size: PositiveInt = option("The inner width.", default=11008)
    num_hidden_layers: LayerCount = option("The blocks.", default=32)
    num_attention_heads: PositiveInt = option("The heads.", default=32)
    num_key_value_heads: PositiveInt | None = option("Those of the keys and values.", default=None)
    head_dim: PositiveInt | None = option("The size of a head.", default=None)
    hidden_act: ActivationName = option("The activation of the gate.", default="silu")
    rms_norm_eps: Positive = option("The epsilon of the norms.", default=1e-6)
    attention_bias: bool = option("Whether the attention's linear layers have a bias.", default=False)
    mlp_bias: bool = option("Whether the feed-forward part's have one.", default=False)
    attention_dropout: Rate | None = option("Dropout on the attention weights.", default=0.0)
    max_position_embeddings: PositiveInt = option("The context that it was trained with.", default=2048)
    rope_theta: Positive = option("The base of the rotation.", default=10000.0)
    rope_parameters: Mapping[str, Any] | None = option("The options of the rotation.", default=None)
    rope_scaling: Mapping[str, Any] | None = option("Their name before transformers 5.", default=None)

    def width(self) -> int:
        return self.hidden_size

    def parts_with_bias(self) -> list[str]:
        return [part for part in _LINEAR if (self.mlp_bias if part.startswith("ff_") else self.attention_bias)]

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def blocks(self) -> dict[str, Any]:
        decoder = {"class": "transformer", "from": "embedding", "causal": True, "n_out": self.hidden_size}
        decoder |= {"num_layers": self.num_hidden_layers, "num_heads": self.num_attention_heads}
        decoder |= {"num_kv_heads": self.num_key_value_heads, "head_dim": self._head_dim}
        decoder |= {"ff_dim": self.intermediate_size, "gated": True, **transformer_activation(self.hidden_act)}
        decoder |= {"norm": "rms_norm", "epsilon": self.rms_norm_eps, "with_bias": bool(self.parts_with_bias())}
        decoder |= self._rotation() | {"dropout": 0.0, "attention_dropout": self.attention_dropout or 0.0}
        return {"decoder": decoder}

    def _rotation(self) -> dict[str, Any]:
        given = dict(self.rope_scaling or self.rope_parameters or {})
        usual = {"rope_type": given.pop("type", "default"), "rope_theta": self.rope_theta}
        usual["original_max_position_embeddings"] = self.max_position_embeddings
        with located(f"config.json: option {'rope_scaling' if self.rope_scaling else 'rope_parameters'!r}"):
            return from_mapping(RopeOptions, usual | given).layer_options(self._head_dim)

    def parameters(self, names: Collection[str]) -> dict[str, Stored]:
        found = self.embeddings("embed_tokens.weight", names) | norm("decoder/norm", "norm")
        for index in range(self.num_hidden_layers):
            ours, theirs = f"decoder/block{index + 1}", f"layers.{index}"
            found |= norm(f"{ours}/attention_norm", f"{theirs}.input_layernorm")
            found |= norm(f"{ours}/ff_norm", f"{theirs}.post_attention_layernorm")
            for part, name in _LINEAR.items():
                found |= linear(f"{ours}/{part}", f"{theirs}.{name}")
                if part not in self.parts_with_bias():  # a `transformer` has a bias in all its parts or in none
                    found[f"{ours}/{part}/b"] = Stored(f"{theirs}.{name}.weight", convert=lambda w: np.zeros(len(w)))
        return found


class Qwen2(Llama):
    fixed = MappingProxyType({"use_sliding_window": (False,), "use_mrope": (False,), "partial_rotary_factor": (1,)})
    ignored = (*Llama.ignored, "sliding_window", "max_window_layers")

    bos_token_id: Count | None = option("The label before each text.", default=None)
    layer_types: tuple[Literal["full_attention"], ...] | None = option("The attention of each block.", default=None)

    def parts_with_bias(self) -> list[str]:
        return ["query", "key", "value"]
