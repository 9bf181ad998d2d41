"""A transducer's predictor and joiner, as one entry of a dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from tflayers.errors import Error, show
from tflayers.layers.containers import Composite, Spec, chain, dropout_spec
from tflayers.layers.core.activations import Activation
from tflayers.layers.losses.transducer import TransducerLoss
from tflayers.options import PositiveInt, Rate, option

_SIMPLE = ("simple_encoder", "simple_predictor")


class TransducerLayer(Composite, name="transducer"):
    """The predictor and the joiner of a [transducer](transducers.md), whose source is the encoder.

    It needs a `target`, and has the loss `transducer` on it, whose options go into `loss_opts`. It is a subnetwork of
    the layers `embedding`, `predictor`, `encoder_projection`, `predictor_projection` and `logits`. With the loss's
    option `prune_range`, it also has `simple_encoder` and `simple_predictor`.
    """

    predictor: Literal["lstm"] | PositiveInt | Mapping[str, Any] = option(
        '"lstm", or how many of the last labels a convolution reads, or a causal network of your own. Its `data` is a '
        "frame of zeros, followed by the labels' embeddings.",
        default=2,
    )
    predictor_dim: PositiveInt = option("The width of the embedding and of the predictor.", default=256)
    joiner_dim: PositiveInt = option("The width at which the encoder and the predictor are added.", default=256)
    activation: Activation = option("The activation of that sum.", default="tanh")
    dropout: Rate = option("Dropout on the embedding and on the predictor's output.", default=0.1)

    @classmethod
    def implied_options(cls, name: str, spec: Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(spec.get("target"), str):
            raise Error("the option 'target' must name the labels, as in 'target': 'classes'.", option="target")
        if misplaced := [name for name in spec if name in TransducerLoss.fields]:
            fix = f"Write 'loss_opts': {{{misplaced[0]!r}: {show(spec[misplaced[0]])}}}."
            raise Error(f"the option {misplaced[0]!r} belongs to its loss. {fix}", option=misplaced[0])
        loss, given = spec.get("loss", "transducer"), _loss_options(spec)
        if loss != "transducer" or not given.get("prune_range"):
            return {"loss": loss}
        return {"loss": loss, "loss_opts": {**{part: f"{name}/{part}" for part in _SIMPLE}, **given}}

    @classmethod
    def inner_network(cls, spec: Mapping[str, Any]) -> object:
        if not isinstance(network := super().inner_network(spec), dict):
            return None
        key, layer = spec["target"], spec["target"].removeprefix("layer:")
        network["target"] = {"class": "copy", "from": f"base:data:{key}" if key == layer else f"base:{layer}"}
        classes = {"target": key if key == layer else "layer:target"}
        classes["with_blank"] = _loss_options(spec).get("blank_index", -1) == -1
        return network | {name: network[name] | classes for name in ("logits", *_SIMPLE)}

    def network(self) -> dict[str, Spec]:
        def linear(source: str, **options: Any) -> Spec:
            return {"class": "linear", "from": source, **options}

        sides = ["encoder_projection", "predictor_projection"]
        return {
            "embedding": linear("target", n_out=self.predictor_dim, with_bias=False),
            "embedding_dropout": dropout_spec(self.dropout) | {"from": "embedding"},
            "history": {"class": "prefix_in_time", "from": "embedding_dropout"},
            "predictor": {"class": "subnetwork", "from": "history", "subnetwork": self._predictor()},
            "predictor_dropout": dropout_spec(self.dropout) | {"from": "predictor"},
            "encoder_projection": linear("data", n_out=self.joiner_dim),
            "predictor_projection": linear("predictor_dropout", n_out=self.joiner_dim, with_bias=False),
            "sum": {"class": "combine", "kind": "add", "from": sides, "allow_broadcast_all_sources": True},
            "hidden": {"class": "activation", "from": "sum", "activation": self.activation},
            "logits": linear("hidden"),
            "simple_encoder": linear("data"),
            "simple_predictor": linear("predictor_dropout"),
            "output": {"class": "copy", "from": "logits"},
        }

    def _predictor(self) -> Mapping[str, Any]:
        if isinstance(self.predictor, Mapping):
            return self.predictor
        if self.predictor == "lstm":
            return chain({"lstm": {"class": "rec", "unit": "nativelstm2", "n_out": self.predictor_dim}})
        conv: Spec = {"class": "conv", "n_out": self.predictor_dim, "filter_size": (self.predictor,)}
        pad: Spec = {"class": "pad", "axes": "T", "padding": (self.predictor - 1, 0)}
        return chain({"pad": pad, "conv": conv | {"padding": "valid", "activation": "relu"}})


def _loss_options(spec: Mapping[str, Any]) -> Mapping[str, Any]:
    """Parsing reports it if they are no dict."""
    return given if isinstance(given := spec.get("loss_opts"), Mapping) else {}
