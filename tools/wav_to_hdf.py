#!/usr/bin/env python3
"""Turn a folder (with its subfolders) or a zip of WAV files into an HDF file of log-mel features."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from tflayers.datasets.audio.wav_folder import DEFAULT_MAX_MEGABYTES, wav_to_hdf
from tflayers.errors import Error, listing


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
    add(
        "--max-megabytes",
        type=int,
        default=DEFAULT_MAX_MEGABYTES,
        metavar="N",
        help="size limit for a WAV file, and for a zip that unpacks to over 100 times its size (default: %(default)s)",
    )
    arguments = parser.parse_args(argv)
    try:
        written = wav_to_hdf(**vars(arguments))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    print(
        f"{arguments.output}: {written.num_seqs} sequences, {written.num_frames} frames, from {written.rate} Hz audio"
    )
    if written.labels:
        print(f"{len(written.labels)} classes: {listing(written.labels)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
