"""A transducer's predictors and joiner, and both together with their loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from tflayers.frontend.core.errors import checked, placed
from tflayers.frontend.core.tensor import Tensor, static_size
from tflayers.frontend.nn.blocks import as_dim
from tflayers.frontend.nn.conv import Conv1d
from tflayers.frontend.nn.dropout import dropout
from tflayers.frontend.nn.linear import Embedding, Linear
from tflayers.frontend.nn.lstm import LSTM
from tflayers.frontend.nn.module import Module
from tflayers.frontend.ops.concat import pad
from tflayers.frontend.ops.elementwise import combine_bc, relu, tanh
from tflayers.frontend.ops.transducer import transducer_loss
from tflayers.layers.losses.transducer import TransducerLoss
from tflayers.options import PositiveInt, Rate
from tflayers.tensor import Dim, batch_dim


class _Predictor(Module):
    def __init__(self, in_dim: Dim, out_dim: Dim, dropout: float) -> None:
        self.in_dim, self.out_dim, self.dropout = in_dim, out_dim, checked("dropout", dropout, Rate)
        self.embedding = Embedding(in_dim, out_dim)

    def __call__(self, source: Tensor, *, spatial_dim: Dim) -> tuple[Tensor, Dim]:
        """A frame for each number of labels that have been read, from none to all, and the dim of those positions."""
        history, (dim,) = pad(dropout(self.embedding(source), self.dropout), axes=[spatial_dim], padding=[(1, 0)])
        return dropout(self._read(history, dim), self.dropout), dim

    def _read(self, history: Tensor, dim: Dim) -> Tensor:
        raise NotImplementedError


class LstmPredictor(_Predictor):
    """A transducer's predictor that reads all earlier labels, of the classes `in_dim`."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, dropout: float = 0.1) -> None:
        super().__init__(in_dim, out_dim, dropout)
        self.lstm = LSTM(out_dim, out_dim)

    def _read(self, history: Tensor, dim: Dim) -> Tensor:
        return self.lstm(history, state=self.lstm.default_initial_state(batch_dims=[batch_dim]), spatial_dim=dim)[0]


class ConvPredictor(_Predictor):
    """A transducer's predictor that reads the last `context` labels, of the classes `in_dim`."""

    def __init__(self, in_dim: Dim, out_dim: Dim, *, context: int = 2, dropout: float = 0.1) -> None:
        super().__init__(in_dim, out_dim, dropout)
        self.context = checked("context", context, PositiveInt)
        self.conv = Conv1d(out_dim, out_dim, context, padding="valid")

    def _read(self, history: Tensor, dim: Dim) -> Tensor:
        padded, (longer,) = pad(history, axes=[dim], padding=[(self.context - 1, 0)])
        return relu(self.conv(padded, in_spatial_dim=longer)[0])


class Joiner(Module):
    """Logits over `out_dim` for every pair of an encoder's frame and a predictor's position."""

    def __init__(
        self,
        encoder_dim: Dim,
        predictor_dim: Dim,
        out_dim: Dim,
        *,
        hidden_dim: Dim | int = 256,
        activation: Callable[[Tensor], Tensor] = tanh,
    ) -> None:
        self.hidden_dim, self.out_dim, self.activation = as_dim(hidden_dim, "hidden_dim", "hidden"), out_dim, activation
        self.encoder_projection = Linear(encoder_dim, self.hidden_dim)
        self.predictor_projection = Linear(predictor_dim, self.hidden_dim, with_bias=False)
        self.logits = Linear(self.hidden_dim, out_dim)

    def __call__(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        joined = combine_bc(self.encoder_projection(encoder), "add", self.predictor_projection(predictor))
        return self.logits(self.activation(joined))


class Transducer(Module):
    """A predictor and a joiner, as in the layer `transducer`. The blank follows the classes of `labels_dim`.

    `predictor` is "lstm", the number of labels that a `ConvPredictor` reads, or your own module that is called like
    those and has an `out_dim`. `predictor_dim` and `dropout` are for the first two. `loss_opts` are passed on to
    `transducer_loss`.
    """

    def __init__(
        self,
        encoder_dim: Dim,
        labels_dim: Dim,
        *,
        predictor: Literal["lstm"] | int | Module = 2,
        predictor_dim: Dim | int = 256,
        joiner_dim: Dim | int = 256,
        activation: Callable[[Tensor], Tensor] = tanh,
        dropout: float = 0.1,
        **loss_opts: Any,
    ) -> None:
        static_size(labels_dim, "labels_dim")
        with placed():
            self.out_dim, self.loss_opts = labels_dim + TransducerLoss(**loss_opts).extra_classes, loss_opts
        given, width = (
            checked("predictor", predictor, Literal["lstm"] | PositiveInt | Module),
            as_dim(predictor_dim, "predictor_dim", "predictor"),
        )
        if given == "lstm":
            given = LstmPredictor(labels_dim, width, dropout=dropout)
        elif isinstance(given, int):
            given = ConvPredictor(labels_dim, width, context=given, dropout=dropout)
        self.predictor = given
        hidden = as_dim(joiner_dim, "joiner_dim", "joiner")
        self.joiner = Joiner(encoder_dim, given.out_dim, self.out_dim, hidden_dim=hidden, activation=activation)
        if loss_opts.get("prune_range"):
            self.simple_encoder = Linear(encoder_dim, self.out_dim)
            self.simple_predictor = Linear(given.out_dim, self.out_dim)

    def __call__(self, source: Tensor, *, spatial_dim: Dim, targets: Tensor, targets_spatial_dim: Dim) -> Tensor:
        """Each sequence's loss, for the encoder's output `source`."""
        predicted, _ = self.predictor(targets, spatial_dim=targets_spatial_dim)
        is_pruned = self.loss_opts.get("prune_range")
        return transducer_loss(
            logits=self.joiner(source, predicted),
            targets=targets,
            input_spatial_dim=spatial_dim,
            targets_spatial_dim=targets_spatial_dim,
            simple_logits=(self.simple_encoder(source), self.simple_predictor(predicted)) if is_pruned else None,
            **self.loss_opts,
        )
