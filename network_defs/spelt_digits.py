"""The spoken digits with each one's name in letters as the target, and what the two CTC recipes on them share."""

from __future__ import annotations

from pathlib import Path

from network_defs.blocks import Network
from tflayers.datasets import HDFDataset, SimpleHDFWriter

NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
LETTERS = sorted(set("".join(NAMES)))
EXTERN_DATA = {"data": {"dim": 40}, "classes": {"dim": len(LETTERS), "sparse": True}}


def dataset(part: str) -> dict[str, object]:
    """A config's dataset. When it is first read, it is written from that part of the data of `digits.py`."""

    def file() -> Path:
        if not (path := Path("runs/digits", f"{part}_spelt.hdf")).exists():
            digits = HDFDataset(path.with_name(f"{part}.hdf"))
            with SimpleHDFWriter(path, 40, extra_labels={"classes": LETTERS}) as writer:
                for index, seq in enumerate(digits):
                    letters = [LETTERS.index(letter) for letter in NAMES[seq["classes"][0]]]
                    writer.insert_batch(
                        seq["data"][None], [len(seq["data"])], [digits.tag(index)], {"classes": [letters]}
                    )
        return path

    return {"class": "HDFDataset", "files": file}


def front_end(width: int) -> Network:
    """Ends in the layer "front", at half the frame rate."""
    return {
        "level": {"class": "norm", "from": "data", "axes": ["T", "F"]},
        "masked": {"class": "dropout", "from": "level", "dropout": 0.1, "dropout_noise_shape": {"B": None}},
        "front": {
            "class": "conv",
            "from": "masked",
            "filter_size": (5,),
            "strides": 2,
            "padding": "same",
            "n_out": width,
        },
    }
