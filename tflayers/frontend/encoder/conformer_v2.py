"""The two halves of `ConformerEncoder` as modules of their own."""

from __future__ import annotations

from typing import Any

from tflayers.frontend.core.tensor import Tensor
from tflayers.frontend.encoder.conformer import DEFAULT_DIM, ConformerEncoder
from tflayers.frontend.nn.blocks import Recipe, as_dim
from tflayers.tensor import Dim

__all__ = ["ConformerEncoderV2", "ConformerFrontend"]


class ConformerFrontend(ConformerEncoder):
    """What comes before the layers: `input_layer`, the projection to `out_dim`, the scale and the dropout."""

    def __init__(
        self,
        in_dim: Dim,
        out_dim: Dim | int = DEFAULT_DIM,
        *,
        input_layer: Recipe,
        input_embedding_scale: float = 1.0,
        input_dropout: float = 0.1,
    ) -> None:
        options: dict[str, Any] = {"input_embedding_scale": input_embedding_scale, "input_dropout": input_dropout}
        super().__init__(in_dim, out_dim, num_layers=0, input_layer=input_layer, **options)


class ConformerEncoderV2(ConformerEncoder):
    """The layers alone, with the options of `ConformerEncoder`. The source has the `out_dim` already."""

    def __init__(self, out_dim: Dim | int = DEFAULT_DIM, *, num_layers: int, **options: Any) -> None:
        dim = as_dim(out_dim, "out_dim")
        super().__init__(dim, dim, num_layers=num_layers, input_layer=None, input_dropout=0.0, **options)

    def __call__(  # type: ignore[override]
        self, x: Tensor, *, spatial_dim: Dim, collected_outputs: dict[str, Tensor] | None = None
    ) -> Tensor:
        return super().__call__(x, in_spatial_dim=spatial_dim, collected_outputs=collected_outputs)[0]
