"""A stack of Transformer blocks, as one entry of a dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tflayers.errors import Error
from tflayers.layers.containers import Composite, Spec, chain, dropout_spec
from tflayers.layers.core.activations import Activation
from tflayers.layers.core.layer import LayerRef, idle_if
from tflayers.options import Count, NonNegative, Positive, PositiveInt, Rate, option


class TransformerLayer(Composite, name="transformer"):
    """Transformer blocks: an encoder, with `causal` a language model, and with `memory` too a decoder.

    The source must hold the embedding and any absolute positions, and have `n_out` features. In a loop, a causal
    Transformer reads one step at a time and caches its keys and values. It is a subnetwork of the layers `block1`,
    `block2` and so on, then `norm`. A block's parameters are those of its layers `attention_norm`, `query`, `key`,
    `value` and `attention_out`; with `memory` also `cross_norm`, `cross_query`, `cross_key`, `cross_value` and
    `cross_out`; and `ff_norm`, `ff_hidden`, `ff_gate` and `ff_out`.
    """

    n_out: PositiveInt = option("The width of the source, of each block, and of the output.", default=512)
    num_layers: PositiveInt = option("The number of blocks.", default=6)
    num_heads: PositiveInt = option("The heads of attention.", default=8)
    num_kv_heads: PositiveInt | None = option("Fewer heads for the keys and values (grouped queries).", default=None)
    head_dim: PositiveInt | None = option("The size of a head, by default `n_out` / `num_heads`.", default=None)
    ff_dim: PositiveInt | None = option("The inner width of the feed-forward part: 4 times `n_out`.", default=None)
    activation: Activation = option("The activation of the feed-forward part.", default="gelu")
    activation_opts: Mapping[str, Any] | None = option('Its arguments, as in `{"approximate": True}`.', default=None)
    gated: bool = option("Multiplies `ff_hidden` by the activation of `ff_gate`, as in SwiGLU.", default=False)
    norm: Literal["layer_norm", "rms_norm"] = option("The class of all norms.", default="layer_norm")
    epsilon: NonNegative = option("The `epsilon` of all norms.", default=1e-5)
    norm_first: bool = option("Normalises each part's input. If False, the sum after it is normalised.", default=True)
    final_norm: bool | None = option("Normalises the last block's output. By default as `norm_first`.", default=None)
    with_bias: bool = option("Whether the linear layers have a bias.", default=True)
    key_bias: bool | None = option("Whether those for the keys have one. By default as `with_bias`.", default=None)
    causal: bool = option("A frame attends only to itself and to earlier frames.", default=False)
    rotary_base: Positive | None = option("Adds `rotary_encoding` with this `base` to self-attention.", default=None)
    rotary_factors: Positive | tuple[Positive, ...] = option("The `factors` of that encoding.", default=1.0)
    memory: LayerRef | None = option("An encoder's output, which each block also attends to.", default=None)
    alignment_heads: tuple[tuple[Count, Count], ...] = option(
        "Pairs of a block and a head, both counted from 0. The sub-layer `alignment` is then the mean of their weights "
        "on the frames of `memory`, from which `transcribe` takes the times of words.",
        default=(),
        recorded=False,
    )
    dropout: Rate = option("Dropout on the result of each part, and inside the feed-forward part.", default=0.1)
    attention_dropout: Rate = option("Dropout on the attention weights.", default=0.0)

    def idle_options(self) -> dict[str, str]:
        return idle_if(self.rotary_base is None, "without 'rotary_base'", "rotary_factors")

    def network(self) -> dict[str, Spec]:
        if self.head_dim is None and self.n_out % self.num_heads:
            raise Error(
                f"option 'n_out' is {self.n_out}. Make it a multiple of 'num_heads', which is {self.num_heads}."
            )
        layers: dict[str, Spec] = {"input": {"class": "copy", "n_out": self.n_out}}
        for number in range(1, self.num_layers + 1):
            layers[f"block{number}"] = {"class": "subnetwork", "subnetwork": self._block()}
        if self.norm_first if self.final_norm is None else self.final_norm:
            layers["norm"] = self._norm()
        return chain(layers) | (self._alignment() if self.alignment_heads else {})

    def _alignment(self) -> dict[str, Spec]:
        if self.memory is None or any(b >= self.num_layers or h >= self.num_heads for b, h in self.alignment_heads):
            raise Error("option 'alignment_heads' needs 'memory', and numbers below 'num_layers' and 'num_heads'")
        layers: dict[str, Spec] = {}
        for block in sorted({block for block, _ in self.alignment_heads}):
            name, heads = f"alignment{block + 1}", [head for own, head in self.alignment_heads if own == block]
            layers[f"{name}_heads"] = {"class": "constant", "value": heads}
            weights = {"from": f"block{block + 1}/cross_heads/weights", "position": f"{name}_heads"}
            layers[f"{name}_weights"] = {"class": "gather", "axis": "F", "clip_to_valid": True, **weights}
            layers[name] = {"class": "reduce", "from": f"{name}_weights", "mode": "sum", "axes": "F"}
        sums = list(layers)[2::3]
        mean = f"({' + '.join(f'source({n})' for n in range(len(sums)))}) / {len(self.alignment_heads)}"
        return layers | {"alignment": {"class": "eval", "from": sums, "eval": mean}}

    def _block(self) -> dict[str, Spec]:
        parts = {"attention": self._self_attention, "cross": self._cross_attention, "ff": self._feed_forward}
        network: dict[str, Spec] = {}
        last = "data"
        for part, make in parts.items():
            if part == "cross" and self.memory is None:
                continue
            norm = f"{part}_norm"
            network |= {norm: self._norm() | {"from": last}} if self.norm_first else {}
            network |= make(norm if self.norm_first else last)
            network[f"{part}_out"] = self._linear(next(reversed(network)), self.n_out)
            network[f"{part}_dropout"] = dropout_spec(self.dropout) | {"from": f"{part}_out"}
            network[part], last = {"class": "combine", "kind": "add", "from": [last, f"{part}_dropout"]}, part
            if not self.norm_first:
                network[norm], last = self._norm() | {"from": last}, norm
        return network | {"output": {"class": "copy", "from": last}}

    def _self_attention(self, source: str) -> dict[str, Spec]:
        layers = self._projections("", source, source)
        names = list(layers)
        if self.rotary_base is not None:
            rotary = {"class": "rotary_encoding", "head_dim": self._head_dim, "base": self.rotary_base}
            layers |= {f"{name}_rotated": rotary | {"factors": self.rotary_factors, "from": name} for name in names[:2]}
            names[:2] = list(layers)[3:]
        return layers | {"attention_heads": self._attention(names) | {"causal": self.causal}}

    def _cross_attention(self, source: str) -> dict[str, Spec]:
        assert self.memory is not None
        layers = self._projections("cross_", source, f"base:base:{self.memory.name}")
        split = {"class": "split_heads", "num_heads": self.num_kv_heads or self.num_heads}
        layers |= {f"{name}_heads": split | {"from": name} for name in ("cross_key", "cross_value")}
        return layers | {"cross_heads": self._attention(["cross_query", "cross_key_heads", "cross_value_heads"])}

    def _feed_forward(self, source: str) -> dict[str, Spec]:
        hidden = self._linear(source, self.ff_dim or 4 * self.n_out)
        layers: dict[str, Spec] = {"ff_hidden": hidden} | ({"ff_gate": hidden} if self.gated else {})
        activation = {"class": "activation", "activation": self.activation.text, "opts": self.activation_opts}
        layers["ff_activation"] = activation | {"from": next(reversed(layers))}
        if self.gated:
            layers["ff_gated"] = {"class": "combine", "kind": "mul", "from": ["ff_hidden", "ff_activation"]}
        return layers | {"ff_hidden_dropout": dropout_spec(self.dropout) | {"from": next(reversed(layers))}}

    @property
    def _head_dim(self) -> int:
        return self.head_dim or self.n_out // self.num_heads

    def _projections(self, prefix: str, source: str, memory: str) -> dict[str, Spec]:
        size = (self.num_kv_heads or self.num_heads) * self._head_dim
        return {
            f"{prefix}query": self._linear(source, self.num_heads * self._head_dim),
            f"{prefix}key": self._linear(memory, size, self.key_bias),
            f"{prefix}value": self._linear(memory, size),
        }

    def _attention(self, sources: list[str]) -> Spec:
        heads = {"num_heads": self.num_heads, "num_kv_heads": self.num_kv_heads}
        return {"class": "attention", "from": sources, "attention_dropout": self.attention_dropout, **heads}

    def _linear(self, source: str, size: int, bias: bool | None = None) -> Spec:
        return {"class": "linear", "from": source, "n_out": size, "with_bias": self.with_bias if bias is None else bias}

    def _norm(self) -> Spec:
        return {"class": self.norm, "epsilon": self.epsilon}
