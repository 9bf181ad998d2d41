"""Builds a vocabulary from the text of a dataset."""

from __future__ import annotations

import io
import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from tflayers.datasets.audio.manifests import AUDIO_ENDINGS
from tflayers.datasets.base import Dataset
from tflayers.datasets.factory import open_dataset, resolved
from tflayers.datasets.options import PathName
from tflayers.datasets.text.files import filled_lines
from tflayers.datasets.text.vocabulary import import_sentencepiece
from tflayers.errors import Error, show
from tflayers.files import commit, scratch_prefix
from tflayers.options import PositiveInt, convert_option

VocabUnits: TypeAlias = Literal["characters", "words", "sentencepiece", "bpe"]
END, UNKNOWN = "</s>", "<unk>"
_PIECES = ("sentencepiece", "bpe")
_BYTES = {"class": "Utf8ByteTargets"}
_MAX_SENTENCES = 2_000_000  # SentencePiece samples this many, which bounds its memory


def build_vocab(dataset: Any, folder: PathName, units: VocabUnits = "characters", size: int | None = None) -> Any:
    """Builds a vocabulary in `folder`, unless it is there already, and returns its options for a dataset's `targets`.

    `dataset` is a dataset's dict, a corpus as `AudioDataset` reads it, or a text file. The other arguments are those
    of `tflayers vocab`. Label 0 is `</s>`, and label 1 is `<unk>`.
    """
    from filelock import FileLock  # here, because it is slow to import

    units, size = convert_option("units", units, VocabUnits), convert_option("size", size, PositiveInt | None)
    path = os.path.join(folder, f"{units}{size or ''}.{'model' if units in _PIECES else 'vocab'}")
    if not os.path.exists(path):
        os.makedirs(folder, exist_ok=True)
        with FileLock(os.path.join(folder, ".vocab.lock")):  # each worker of a run executes the config
            if not os.path.exists(path):
                write_vocab(dataset, path, units, size)
    return vocab_options(path, units)


def vocab_options(path: str, units: VocabUnits) -> dict[str, str]:
    if units in _PIECES:
        return {"class": "SentencePieces", "model_file": path}
    kind = "Vocabulary" if units == "words" else "CharacterTargets"
    return {"class": kind, "vocab_file": path, "unknown_label": UNKNOWN}


def write_vocab(dataset: Any, path: str, units: VocabUnits, size: int | None) -> None:
    if units in _PIECES and size is None:
        raise Error(f"{units!r} needs a size, such as 500 for a hundred hours of speech.")
    if size is not None and size < 3:
        raise Error(f"the size {size} leaves no room beside {END} and {UNKNOWN}.")
    if not (texts := [" ".join(words) for text in dataset_texts(dataset) if (words := text.split())]):
        raise Error("the dataset has no text to build a vocabulary from.")
    content = _pieces(texts, units, size) if units in _PIECES else _listed(texts, units, size)
    with scratch_prefix(path) as scratch:
        Path(scratch).write_bytes(content)
        commit(scratch, path)


def dataset_texts(dataset: Any) -> Iterator[str]:
    """As training sees them, after the dataset's filters and post-processing."""
    if isinstance(dataset, str | os.PathLike):
        is_text = _is_plain_text(os.fspath(dataset))
        dataset = (
            {"class": "LmDataset", "corpus_file": dataset} if is_text else {"class": "AudioDataset", "path": dataset}
        )
    given = dict(dataset) if isinstance(dataset := resolved(dataset), Mapping) else {}
    if given.get("class") == "LmDataset":
        key, kept = "data", ("class", "corpus_file", "orth_post_process", "seq_list_filter_file", "tag_prefix")
        given = {name: given[name] for name in kept if name in given} | {"orth_vocab": _BYTES}
    else:
        key, given = "classes", given | {"audio": None, "targets": _BYTES}
        given = {name: value for name, value in given.items() if name not in ("bpe", "chars")}
    if given.get("class") not in ("AudioDataset", "OggZipDataset", "LibriSpeechCorpus", "LmDataset"):
        raise Error(f"this needs the text of a corpus of audio or of an LmDataset, not {show(dataset)}.")
    opened = open_dataset(given)
    assert isinstance(opened, Dataset)
    return (bytes(opened.read(index, [key])[key].tolist()).decode() for index in range(len(opened)))


def _is_plain_text(path: str) -> bool:
    """A manifest may end in .txt too, and then names audio files."""
    if not re.search(r"\.txt(\.gz)?$", path, re.IGNORECASE):
        return False
    first_lines = " ".join(line.lower() for _, (_, line) in zip(range(5), filled_lines(path), strict=False))
    return not any(re.search(rf"\w{re.escape(ending)}\b", first_lines) for ending in AUDIO_ENDINGS)


def _listed(texts: Iterable[str], units: VocabUnits, size: int | None) -> bytes:
    counts = Counter[str]()
    for text in texts:
        text = unicodedata.normalize("NFC", text)
        counts.update(text.split() if units == "words" else text)
    by_count = sorted(counts.keys() - {END, UNKNOWN}, key=lambda label: (-counts[label], label))
    labels = [END, UNKNOWN, *sorted(by_count[: size and size - 2])]
    return json.dumps({label: index for index, label in enumerate(labels)}, ensure_ascii=False, indent=0).encode()


def _pieces(texts: Iterable[str], units: VocabUnits, size: int | None) -> bytes:
    sentencepiece, model = import_sentencepiece(), io.BytesIO()
    sentencepiece.set_random_generator_seed(1)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            model_type="bpe" if units == "bpe" else "unigram",
            vocab_size=size,
            character_coverage=1.0,
            normalization_rule_name="identity",  # so that the pieces spell the transcript as it is
            input_sentence_size=_MAX_SENTENCES,
            max_sentence_length=2**20,
            eos_id=0,
            unk_id=1,
            bos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"set it to a value <= (\d+)", str(error)):
            raise Error(f"the text has at most {most[1]} pieces, not {size}. Lower the size.") from None
        if least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            raise Error(f"the text's characters alone need {least[1]} pieces, not {size}. Raise the size.") from None
        raise Error(f"SentencePiece failed: {error}") from None
    return model.getvalue()
