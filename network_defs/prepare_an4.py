"""Adds the Kaldi folders train, dev and test to a clone of AN4: `python -m network_defs.prepare_an4 an4`."""

from __future__ import annotations

import argparse
from pathlib import Path

_DEV_SIZE = 100  # ESPnet's split: the first utterances of the training set, sorted by speaker


def _utterances(clone: Path, part: str) -> list[tuple[str, str, str]]:
    """Each one's ID, audio file and transcript."""
    files = {Path(file).name: file for file in (clone / "etc" / f"an4_{part}.fileids").read_text().split()}
    found = []
    for line in (clone / "etc" / f"an4_{part}.transcription").read_text().splitlines():
        *words, name = line.split()
        prompt, speaker, microphone = (name := name.strip("()")).split("-")
        text = " ".join(word for word in words if word not in ("<s>", "</s>"))
        found.append((f"{speaker}-{prompt}-{microphone}", f"../wav/{files[name]}.wav", text))
    return sorted(found)


def prepare(clone: Path) -> None:
    train = _utterances(clone, "train")
    parts = {"dev": train[:_DEV_SIZE], "train": train[_DEV_SIZE:], "test": _utterances(clone, "test")}
    for name, part in parts.items():
        (clone / name).mkdir(exist_ok=True)
        (clone / name / "wav.scp").write_text("".join(f"{tag} {file}\n" for tag, file, _ in part))
        (clone / name / "text").write_text("".join(f"{tag} {text}\n" for tag, _, text in part))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=Path, help="a clone of https://github.com/cmusphinx/an4")
    if not ((clone := parser.parse_args().clone) / "etc" / "an4_train.fileids").is_file():
        parser.error(f"{clone} is no clone of AN4: it lacks etc/an4_train.fileids")
    prepare(clone)
