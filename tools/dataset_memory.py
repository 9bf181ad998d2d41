"""Shows that memory does not grow with a corpus: the peak of an epoch's reading, and of a dump, at two sizes.

python -m tools.dataset_memory [--sequences 200] [--seconds 10]
"""

from __future__ import annotations

import argparse
import io
import multiprocessing
import resource
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

KINDS = ("HDFDataset", "OggZipDataset", "AudioDataset", "IterableDataset")
_RATE, _FRAMES_PER_SECOND, _DIM, _SEQUENCES_PER_FILE = 16_000, 100, 80, 100
_NETWORK = {"output": {"class": "copy", "from": "data"}}


def _sequences(count: int, seconds: int) -> Iterator[dict[str, Any]]:
    return ({"data": np.full((seconds * _FRAMES_PER_SECOND, _DIM), index, np.float32)} for index in range(count))


def write_corpus(folder: Path, count: int, seconds: int) -> None:
    import soundfile

    from tflayers.datasets import SimpleHDFWriter

    for first in range(0, count, _SEQUENCES_PER_FILE):
        with SimpleHDFWriter(folder / f"{first}.hdf", _DIM) as writer:
            for index, seq in enumerate(_sequences(min(_SEQUENCES_PER_FILE, count - first), seconds), first):
                writer.insert_batch(seq["data"][None], [len(seq["data"])], [str(index)])
    soundfile.write(ogg := io.BytesIO(), np.random.default_rng(0).normal(0, 0.1, seconds * _RATE), _RATE, format="OGG")
    with zipfile.ZipFile(folder / "corpus.zip", "w") as archive:
        archive.writestr("corpus.txt", repr([{"file": f"{index}.ogg", "duration": seconds} for index in range(count)]))
        for index in range(count):
            archive.writestr(f"corpus/{index}.ogg", ogg.getvalue())
            (folder / f"{index}.ogg").write_bytes(ogg.getvalue())


def peak_megabytes(kind: str, folder: Path, count: int, seconds: int) -> list[float]:
    """The peak of this process after an epoch of batches, and then after a dump."""
    from tflayers.config.loading import config_from_settings
    from tflayers.inference.dump import dump_to_hdf
    from tflayers.reporting.display import Display
    from tflayers.training.data_loader import DataLoader

    audio = {"features": "log_mel_filterbank", "num_feature_filters": _DIM}
    options: dict[str, dict[str, Any]] = {
        "HDFDataset": {"files": sorted(folder.glob("*.hdf"))},
        "OggZipDataset": {"path": folder / "corpus.zip", "audio": audio},
        "AudioDataset": {"path": folder, "audio": audio},
        "IterableDataset": {"source": lambda: _sequences(count, seconds)},
    }
    train = {"class": kind, **options[kind]}
    config = config_from_settings({"network": _NETWORK, "extern_data": {"data": {"dim": _DIM}}, "train": train})
    with DataLoader(config, "train", [config.plan.port("output")]).training_batches(1) as batches:
        assert sum(batch.size for batch, _ in batches) == count
    after_epoch = _peak()
    with tempfile.TemporaryDirectory() as scratch:
        assert dump_to_hdf(config, "train", f"{scratch}/dump.hdf", Display(io.StringIO())) == count
    return [after_epoch, _peak()]


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _in_new_process(function: Any, *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=200, help="the size of the smaller corpus")
    parser.add_argument("--seconds", type=int, default=10, help="the length of each sequence")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    args = parser.parse_args()
    print(f"{'dataset':<16} {'sequences':>9} {'features':>9} {'epoch':>7} {'dump':>7}")
    for count in (args.sequences, 10 * args.sequences):
        size = count * args.seconds * _FRAMES_PER_SECOND * _DIM * 4 / 2**20
        with tempfile.TemporaryDirectory() as folder:
            _in_new_process(write_corpus, Path(folder), count, args.seconds)  # a child inherits its parent's peak
            for kind in args.kinds:
                epoch, dump = _in_new_process(peak_megabytes, kind, Path(folder), count, args.seconds)
                print(f"{kind:<16} {count:>9,} {size:>6.0f} MB {epoch:>4.0f} MB {dump:>4.0f} MB", flush=True)


if __name__ == "__main__":
    main()
