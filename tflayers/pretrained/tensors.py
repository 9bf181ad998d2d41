"""How a parameter is made from a pretrained model's tensors, which are in PyTorch's layouts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tflayers.runtime.batch import Array


class Stored:
    """`convert` takes the tensors with these names, and gives the parameter."""

    def __init__(self, *names: str, convert: Callable[..., Array] = np.asarray) -> None:
        self.names, self.convert = names, convert


def linear(ours: str, theirs: str, *, bias: bool = True) -> dict[str, Stored]:
    weights = {f"{ours}/W": Stored(f"{theirs}.weight", convert=np.transpose)}
    return weights | ({f"{ours}/b": Stored(f"{theirs}.bias")} if bias else {})


def conv(ours: str, theirs: str) -> dict[str, Stored]:
    """Over one axis, where [out, in, size] becomes [size, in, out]."""
    return {f"{ours}/W": Stored(f"{theirs}.weight", convert=np.transpose), f"{ours}/bias": Stored(f"{theirs}.bias")}


def norm(ours: str, theirs: str) -> dict[str, Stored]:
    return {f"{ours}/scale": Stored(f"{theirs}.weight"), f"{ours}/bias": Stored(f"{theirs}.bias")}
