#!/usr/bin/env python3
"""Turn a folder (with its subfolders) or a zip of WAV files into an HDF file of log-mel features."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tflayers.config.loading import config_from_settings
from tflayers.datasets.audio.audio_folders import walk
from tflayers.datasets.audio.dataset import AudioDataset, AudioFileOptions
from tflayers.datasets.audio.ogg_zip import Archive
from tflayers.datasets.hdf.dataset import HDFDataset
from tflayers.datasets.text.files import composed
from tflayers.datasets.text.vocabulary import Vocabulary
from tflayers.errors import Error, listing, located, show
from tflayers.files import scratch_folder
from tflayers.inference.dump import dump_to_hdf
from tflayers.options import PositiveInt, convert_option
from tflayers.reporting.display import Display

_MAX_COMPRESSION = 100  # real audio shrinks by a few times at best


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("source", help="folder or zip of WAV files")
    add("output", help="HDF file to write")
    add("--label", metavar="REGEX", help="its first group in the file name is the class, stored as the key 'classes'")
    add("--only", metavar="REGEX", help="take only files whose relative path contains a match")
    add("--skip", metavar="REGEX", help="leave out files whose relative path contains a match")
    add("--num-filters", type=int, default=40, metavar="N", help="number of mel filters (default: %(default)s)")
    add("--window-len", type=float, default=0.025, metavar="SECONDS", help="window length (default: %(default)s)")
    add("--step-len", type=float, default=0.010, metavar="SECONDS", help="step between frames (default: %(default)s)")
    add("--normalize", action="store_true", help="give each feature mean 0 and variance 1 within each utterance")
    limit = "size limit for a WAV file, and for a zip that unpacks to over 100 times its size (default: %(default)s)"
    add("--max-megabytes", type=int, default=256, metavar="N", help=limit)
    args = parser.parse_args(argv)
    try:
        with scratch_folder() as scratch:
            dataset = _dataset(args, scratch)
            config = config_from_settings({"train": dataset}, data_only=True)
            dump_to_hdf(config, "train", args.output, Display())
            rate = dataset.description().audio["data"]["sample_rate"]
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    frames = HDFDataset(args.output).lengths("data").sum()
    print(f"{args.output}: {len(dataset)} sequences, {frames} frames, from {rate} Hz audio")
    if labels := dataset.labels.get("classes"):
        print(f"{len(labels)} classes: {listing(labels)}")
    return 0


class _Classes(Vocabulary):
    """A file's transcript is the number of its class, because the name of a class may hold spaces."""

    def _encode(self, text: str) -> list[int]:
        return [int(text)]


def _dataset(args: argparse.Namespace, scratch: str) -> AudioDataset:
    """Lists the chosen files in a manifest. Those of a zip are unpacked into `scratch`."""
    label, only, skip = (_pattern(name, vars(args)[name]) for name in ("label", "only", "skip"))
    max_bytes = convert_option("--max-megabytes", args.max_megabytes, PositiveInt) * 2**20
    if os.path.realpath(args.source) == os.path.realpath(args.output):
        raise Error(f"{args.output}: this is the source. Give the output another name.")
    archive = None if os.path.isdir(args.source) else Archive(args.source)
    if not (tags := sorted(_in_zip(archive, max_bytes) if archive else _in_folder(args.source))):
        raise Error(f"{args.source}: there are no WAV files in it.")
    chosen = [
        tag for tag in tags if (not only or only.search(composed(tag))) and not (skip and skip.search(composed(tag)))
    ]
    if not chosen:
        raise Error(
            f"{args.source}: 'only' and 'skip' leave none of the {len(tags)} WAV files. "
            f"They are searched in paths such as {tags[0]!r}."
        )
    labels, class_of = _classes(label, tags, chosen) if label else ([], {})
    with open(manifest := os.path.join(scratch, "manifest.jsonl"), "w", encoding="ascii") as lines:
        for number, tag in enumerate(chosen):
            file = os.path.join(args.source, tag)
            if archive:  # only the last part of the name is used, so that no member lands outside the folder
                file = _unpacked(archive, tag, Path(scratch, str(number), os.path.basename(tag)))
            if not os.path.isfile(file):
                raise Error(f"{file}: this is a broken link, or no regular file.")
            if os.path.getsize(file) > max_bytes:
                raise Error(
                    f"{os.path.join(args.source, tag)}: the file is larger than {args.max_megabytes} MB. "
                    "Cut it into utterances, or raise --max-megabytes."
                )
            print(json.dumps({"file": os.path.abspath(file), "tag": tag, "text": class_of.get(tag)}), file=lines)
    audio = {"features": "log_mel_filterbank", "num_feature_filters": args.num_filters}
    audio |= {"window_len": args.window_len, "step_len": args.step_len}
    audio |= {"norm_mean": "per_seq", "norm_std_dev": "per_seq"} if args.normalize else {}
    targets = _Classes(labels=labels) if labels else None
    dataset = AudioDataset(AudioFileOptions.parse({"path": manifest, "audio": audio, "targets": targets}))
    dataset.keys = {key: info for key, info in dataset.keys.items() if key != "orth"}
    dataset.vocabularies = {}  # the classes are names, and no text
    return dataset


def _pattern(name: str, text: str | None) -> re.Pattern[str] | None:
    try:
        return None if text is None else re.compile(composed(text))
    except re.error as error:
        raise Error(f"the {name} pattern {show(text)} is not a regular expression: {error}.") from None


def _classes(pattern: re.Pattern[str], tags: list[str], chosen: list[str]) -> tuple[list[str], Mapping[str, str]]:
    """The class names and each tag's number. All files count, so that every split numbers the classes alike."""
    if not pattern.groups:
        raise Error(f"the label pattern {pattern.pattern!r} has no group. Put parentheses around the class.")
    matches = {tag: pattern.search(composed(tag).rpartition("/")[2]) for tag in tags}
    names = {tag: match[1] for tag, match in matches.items() if match and match[1]}
    if unnamed := [tag for tag in chosen if tag not in names]:
        raise Error(
            f"{unnamed[0]}: the label pattern {pattern.pattern!r} finds no class in the file's name. "
            "Change the pattern, or skip the file."
        )
    numbers = {name: str(number) for number, name in enumerate(sorted(set(names.values())))}
    return list(numbers), {tag: numbers[name] for tag, name in names.items()}


def _in_folder(source: str) -> list[str]:
    paths = (Path(folder, name).relative_to(source).as_posix() for folder, names in walk(source) for name in names)
    return list(filter(_is_wav, paths))


def _in_zip(archive: Archive, max_bytes: int) -> list[str]:
    sizes = {name: size for name, size in archive.sizes().items() if _is_wav(name)}
    if (total := sum(sizes.values())) > max(max_bytes, _MAX_COMPRESSION * os.path.getsize(archive.path)):
        raise Error(
            f"{archive.path}: it unpacks to {total >> 20} MB, over {_MAX_COMPRESSION} times its size. "
            "If you trust it, raise --max-megabytes."
        )
    return list(sizes)


def _is_wav(tag: str) -> bool:
    *folders, name = tag.split("/")
    return name.lower().endswith(".wav") and not name.startswith("._") and "__MACOSX" not in folders


def _unpacked(archive: Archive, tag: str, path: Path) -> str:
    with located(archive.path), archive.member(tag) as member:
        path.parent.mkdir()
        with path.open("wb") as file:
            shutil.copyfileobj(member, file)
    return str(path)


if __name__ == "__main__":
    sys.exit(main())
