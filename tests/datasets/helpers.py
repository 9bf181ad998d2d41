import gzip
import struct

import numpy as np

from tflayers.datasets import Dataset, SimpleHDFWriter
from tflayers.datasets.base import KeyInfo


class Lengths(Dataset):
    """Zeros of the given lengths, for each key."""

    def __init__(self, lengths, **options):
        super().__init__(**options)
        self._lengths = lengths if isinstance(lengths, dict) else {"data": lengths}
        self.keys = dict.fromkeys(self._lengths, KeyInfo((None,), "int32", 2, sparse=True))

    def __len__(self):
        return len(self._lengths["data"])

    def read(self, index, keys):
        return {key: np.zeros(self._lengths[key][index], np.int32) for key in keys}

    def tag(self, index):
        return str(index)

    def lengths(self, key):
        return np.array(self._lengths[key], np.int64)


def write_small(path, dim=2, dtype="float32", labels="abc"):
    """Sequences 's0', 's1' and 's2' of 3, 1 and 2 frames that count upwards, with 2, 0 and 1 classes."""
    inputs = np.arange(3 * 3 * dim, dtype=dtype).reshape(3, 3, dim)
    with SimpleHDFWriter(path, dim, extra_labels={"classes": list(labels)}) as writer:
        writer.insert_batch(inputs, [3, 1, 2], ["s0", "s1", "s2"], {"classes": [[2, 0], [], [1]]})
    return path


def wav_bytes(data, *, bits=16, encoding=1, channels=1, rate=8000, extensible=False, before_data=b""):
    frame = channels * bits // 8
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else encoding, channels, rate, rate * frame, frame, bits)
    if extensible:
        header += struct.pack("<HHIH", 22, bits, 0, encoding) + bytes.fromhex("000000001000800000aa00389b71")
    body = b"WAVEfmt " + struct.pack("<I", len(header)) + header + before_data
    body += b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def tone(count, *, rate=8000, pitch=0.3):
    return wav_bytes((np.sin(np.arange(count) * pitch) * 9000).astype("<i2").tobytes(), rate=rate)


def contents(dataset):
    """Each sequence's tag and its arrays as lists."""
    return [(dataset.tag(i), {key: array.tolist() for key, array in dataset[i].items()}) for i in range(len(dataset))]


SAVED_FORMS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16be-unmarked": lambda text: text.encode("utf-16-be"),
    "utf32": lambda text: text.encode("utf-32"),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n\n") + "\t\n").encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
    "gzip-bom": lambda text: gzip.compress(text.encode("utf-8-sig")),
}


def write_librispeech(root, parts):
    """For each part, a recording of each length in hundredths of a second, with that many letters. The last repeats
    the first one's number in another chapter."""
    for part, lengths in parts.items():
        for number, length in enumerate(lengths):
            chapter, place = divmod(number, 11)
            (folder := root / part / "1" / str(chapter + 1)).mkdir(parents=True, exist_ok=True)
            name = f"1-{chapter + 1}-{place:04}"
            (folder / f"{name}.flac").write_bytes(tone(80 * length))
            with open(folder / f"1-{chapter + 1}.trans.txt", "a") as file:
                print(name, ("ab" * length)[:length], file=file)
