"""What the contract suite knows of one use of a layer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tflayers.compiler.extern_data import read_extern_data
from tflayers.tensor.data import dynamic_dims
from tflayers.tensor.dim import evaluate, leaves


@dataclass(frozen=True)
class Case:
    """`layer` becomes the network's "output". It reads each data key as the layer of that name; "data" is "x"."""

    name: str
    layer: dict
    reference: Callable
    """(sequence, parameters without the "output/" prefix) -> the result in NumPy: time first, features last."""
    params: dict = field(default_factory=dict)
    extern_data: dict = field(default_factory=lambda: {"data": {"dim": 3}})
    others: dict = field(default_factory=dict)  # further layers, without parameters
    behavior_version: int = 24
    lengths: tuple = (7, 0, 1, 12, 4, 2)
    prepare: Callable = lambda seq: seq  # makes a random sequence valid for this case
    streams: bool = True  # if not, `Network.stream` must refuse it
    known_gaps: dict = field(default_factory=dict)  # law's name -> reason

    def __str__(self):
        return f"{self.layer['class']}-{self.name}"

    @property
    def network(self):
        sources = {source_name(key): {"class": "copy", "from": f"data:{key}"} for key in self.extern_data}
        return {**sources, **self.others, "output": self.layer}

    def sequences(self):
        """Each further dynamic dim takes the lengths in another order."""
        rng, templates = np.random.default_rng(0), read_extern_data(self.extern_data)
        free = dict.fromkeys(leaf for data in templates.values() for dim in dynamic_dims(data) for leaf in leaves(dim))
        seqs = []
        for row in range(len(self.lengths)):
            known = {leaf: self.lengths[(row + 2 * shift) % len(self.lengths)] for shift, leaf in enumerate(free)}
            seqs.append(self.prepare({key: _random(rng, data, known) for key, data in templates.items()}))
        return seqs


def source_name(key):
    return "x" if key == "data" else key


def _random(rng, data, known):
    shape = [evaluate(dim, known) for dim in data.dims if not dim.is_batch_dim()]
    if data.dtype.startswith("float"):
        return rng.standard_normal(shape).astype(data.dtype)
    return rng.integers(0, data.dim if data.sparse else 2 if data.dtype == "bool" else 4, shape).astype(data.dtype)
