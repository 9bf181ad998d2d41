"""GPT-2: a causal Transformer with learned positions."""

from __future__ import annotations

import functools
from collections.abc import Collection
from types import MappingProxyType
from typing import Any

import numpy as np

from tflayers.options import Count, Positive, PositiveInt, Rate, option
from tflayers.pretrained.family import ActivationName, LayerCount, transformer_activation
from tflayers.pretrained.language_model import CausalLm
from tflayers.pretrained.tensors import Stored, norm
from tflayers.runtime.batch import Array

_LINEAR = {"attention_out": "attn.c_proj", "ff_hidden": "mlp.c_fc", "ff_out": "mlp.c_proj"}


class Gpt2(CausalLm):
    tensor_prefixes = ("transformer.",)
    fixed = MappingProxyType({"scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)})
    ignored = """
        n_ctx n_special predict_special_tokens embd_pdrop reorder_and_upcast_attn summary_type summary_use_proj
        summary_activation summary_proj_to_labels summary_first_dropout
    """.split()

    vocab_size: PositiveInt = option("The rows of the embedding.", default=50257)
    bos_token_id: Count | None = option("The label before each text.", default=50256)
    eos_token_id: Count | tuple[Count, ...] | None = option("The end label.", default=50256)
    tie_word_embeddings: bool = option("Whether the output layer uses the embedding's weights.", default=True)
    n_positions: PositiveInt = option("The longest text.", default=1024)
    n_embd: PositiveInt = option("The width.", default=768)
    n_layer: LayerCount = option("The blocks.", default=12)
    n_head: PositiveInt = option("The heads.", default=12)
    n_inner: PositiveInt | None = option("The inner width.", default=None)
    activation_function: ActivationName = option("The activation.", default="gelu_new")
    layer_norm_epsilon: Positive = option("The epsilon of the norms.", default=1e-5)
    resid_pdrop: Rate = option("The dropout.", default=0.1)
    attn_pdrop: Rate = option("That on the attention weights.", default=0.1)

    def width(self) -> int:
        return self.n_embd

    def blocks(self) -> dict[str, Any]:
        decoder = {"class": "transformer", "from": "positions", "causal": True, "n_out": self.n_embd}
        decoder |= {"num_layers": self.n_layer, "num_heads": self.n_head, "ff_dim": self.n_inner or 4 * self.n_embd}
        decoder |= transformer_activation(self.activation_function) | {"epsilon": self.layer_norm_epsilon}
        decoder |= {"dropout": self.resid_pdrop, "attention_dropout": self.attn_pdrop}
        positions = {"class": "positional_embedding", "from": "embedding", "max_length": self.n_positions}
        return {"positions": positions, "decoder": decoder}

    def parameters(self, names: Collection[str]) -> dict[str, Stored]:
        """Its matrices are (in, out) already, and one holds the queries, the keys and the values."""
        found = self.embeddings("wte.weight", names) | {"positions/W": Stored("wpe.weight")}
        found |= norm("decoder/norm", "ln_f")
        for index in range(self.n_layer):
            ours, theirs = f"decoder/block{index + 1}", f"h.{index}"
            found |= norm(f"{ours}/attention_norm", f"{theirs}.ln_1") | norm(f"{ours}/ff_norm", f"{theirs}.ln_2")
            for own, kind in (("W", "weight"), ("b", "bias")):
                found |= {f"{ours}/{part}/{own}": Stored(f"{theirs}.{name}.{kind}") for part, name in _LINEAR.items()}
                for place, part in enumerate(("query", "key", "value")):
                    third = functools.partial(_third, place)
                    found[f"{ours}/{part}/{own}"] = Stored(f"{theirs}.attn.c_attn.{kind}", convert=third)
        return found


def _third(place: int, joined: Array) -> Array:
    return np.split(joined, 3, axis=-1)[place]
