"""The Conformer of `spelling_conformer.py`, written with modules. With the same weights, both give the same."""

from typing import Any

import tflayers.frontend as rf
from network_defs import spelt_digits
from network_defs.blocks import rise_and_fall
from tflayers import Dim, batch_dim
from tflayers.frontend.encoder.conformer import ConformerPositionwiseFeedForward

behavior_version = 24
model = "runs/spelling_modules/net"
rf_dropout_broadcast = False
rf_use_consistent_same_padding = False  # the dict's strided "same"

time, spelling = Dim(None, name="time"), Dim(None, name="spelling")
features, letters = Dim(40, name="features"), Dim(len(spelt_digits.LETTERS), name="letters")
extern_data = {
    "data": {"dims": [batch_dim, time, features]},
    "classes": {"dims": [batch_dim, spelling], "sparse_dim": letters},
}
train, dev, eval = map(spelt_digits.dataset, ("train", "dev", "test"))


class Block(rf.Module):
    def __init__(self, width: Dim, *, heads: int, size: int, dropout: float) -> None:
        self.dropout = dropout
        self.norms = rf.ModuleList(rf.LayerNorm(width) for _ in range(6))
        self.first, self.last = (ConformerPositionwiseFeedForward(width, dropout=dropout) for _ in range(2))
        self.attention = rf.RelPosSelfAttention(
            width,
            None,
            key_dim_total=width,
            value_dim_total=width,
            num_heads=heads,
            att_dropout=0.0,
            learnable_pos_emb=True,
            with_bias=False,
            with_linear_pos=False,
            with_pos_bias=False,
            separate_pos_emb_per_head=False,
        )
        self.attended, self.gated, self.mixed = (rf.Linear(width, out) for out in (width, 2 * width, width))
        self.conv = rf.Conv1d(width, width, size, padding="same", groups=width.dimension)

    def __call__(self, x: rf.Tensor, *, axis: Dim) -> rf.Tensor:
        x += 0.5 * self.first(self.norms[0](x))
        x += self.attended(self.attention(self.norms[1](x), axis=axis))
        gated, _ = rf.gating(self.gated(self.norms[2](x)))
        convolved, _ = self.conv(gated, in_spatial_dim=axis)
        x += self.mixed(rf.dropout(rf.swish(self.norms[3](convolved)), self.dropout))
        x += 0.5 * self.last(self.norms[4](x))
        y: rf.Tensor = self.norms[5](x)
        return y


class Speller(rf.Module):
    def __init__(self, width: Dim) -> None:
        self.level = rf.Normalize(param_dims=features)
        self.front = rf.Conv1d(features, width, 5, strides=2, padding="same")
        self.blocks = rf.Sequential(Block(width, heads=4, size=15, dropout=0.1) for _ in range(2))
        self.out = rf.Linear(width, letters + 1)  # the blank comes last

    def __call__(self, x: rf.Tensor) -> tuple[rf.Tensor, Dim]:
        x = rf.dropout(self.level(x, axis=[time, features]), 0.1, axis=[batch_dim, features])
        x, frames = self.front(x, in_spatial_dim=time)
        return self.out(self.blocks(x, axis=frames)), frames


def get_model(**_: Any) -> Speller:
    return Speller(Dim(64, name="width"))


def train_step(*, model: Speller, extern_data: rf.TensorDict, **_: Any) -> None:
    logits, frames = model(extern_data["data"])
    loss = rf.ctc_loss(
        logits=logits,
        targets=extern_data["classes"],
        input_spatial_dim=frames,
        targets_spatial_dim=spelling,
        blank_index=-1,
    )
    loss.mark_as_loss("ctc", custom_inv_norm_factor=spelling.get_size_tensor())


def forward_step(*, model: Speller, extern_data: rf.TensorDict, **_: Any) -> None:
    logits, _frames = model(extern_data["data"])
    rf.softmax(logits, axis=model.out.out_dim).mark_as_default_output()


batch_size = 1500
optimizer = {"class": "adamw", "weight_decay": 0.05}
gradient_clip_global_norm = 100
num_epochs = 20
learning_rates = rise_and_fall(0.004, num_epochs)
