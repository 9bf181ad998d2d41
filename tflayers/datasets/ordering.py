"""The values of `seq_ordering`, and the order of sequences that each stands for."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tflayers.errors import Error, closest, listing, show

Ints: TypeAlias = NDArray[np.int64]

_PLAIN = ("default", "reverse", "random", "sorted", "sorted_reverse")
_BINNED = ("laplace", "sort_bin_shuffle")
_EVERY_N = "default_every_n"
_KINDS = (*_PLAIN, *_BINNED, _EVERY_N)
_UNSUPPORTED = ("sort_bin_shuffle_x2",)
_FORMS = (*_PLAIN, *(f"{kind}:{bins}" for kind in _BINNED for bins in ("N", ".N")), f"{_EVERY_N}:N")


@dataclass(frozen=True)
class Ordering:
    """A parsed `seq_ordering`. The binned kinds have a number of bins, or else a number of sequences per bin."""

    kind: str
    num_bins: int = 2
    seqs_per_bin: int | None = None

    @staticmethod
    def parse(text: object) -> Ordering:
        choices = f"Choose from {listing(_FORMS)}."
        if not isinstance(text, str):
            raise Error(f"seq_ordering must be a string, not {show(text)}. {choices}")
        kind, colon, argument = text.partition(":")
        if kind in _UNSUPPORTED or (kind in _PLAIN and colon):
            raise Error(f"seq_ordering {show(text)} is not supported. {choices}")
        if kind not in _KINDS:
            match = closest(kind, _KINDS)
            hint = f"Did you mean {match + colon + argument!r}? " if match else ""
            raise Error(f"unknown seq_ordering {show(text)}. {hint}{choices}")
        if kind == _EVERY_N and not re.fullmatch(r"[1-9][0-9]{0,17}", argument):
            raise Error(f"seq_ordering {show(text)} is not supported. Write '{kind}:N', with N at least 1.")
        if not colon:
            return Ordering(kind)
        if not re.fullmatch(r"\.?[1-9][0-9]{0,17}", argument):
            raise Error(
                f"seq_ordering {show(text)} is not supported. "
                f"Write '{kind}:N' for N bins or '{kind}:.N' for bins of N sequences, with N at least 1."
            )
        if argument.startswith("."):
            return Ordering(kind, seqs_per_bin=int(argument[1:]))
        return Ordering(kind, num_bins=int(argument))

    @property
    def goes_by_length(self) -> bool:
        return self.kind in ("sorted", "sorted_reverse", *_BINNED)

    def arrange(self, lengths: Ints, rng: np.random.Generator) -> Ints:
        """Each index of `lengths` once, in this order."""
        count = len(lengths)
        match self.kind:
            case "default":
                return np.arange(count)
            case "reverse":
                return np.arange(count)[::-1]
            case "default_every_n":  # the first of each stretch, then the second of each, and so on
                return np.argsort(np.arange(count) % max(count // self.num_bins, 1), kind="stable")
            case "sorted":
                return np.argsort(lengths, kind="stable")
            case "sorted_reverse":
                return np.argsort(-lengths, kind="stable")
        shuffled = rng.permutation(count)
        if self.kind == "random":
            return shuffled
        num_bins = max(count // self.seqs_per_bin, 2) if self.seqs_per_bin else self.num_bins
        if self.kind == "laplace":
            return shuffled[zigzag(lengths[shuffled], num_bins)]
        bins = np.array_split(shuffled[np.argsort(lengths[shuffled], kind="stable")], min(num_bins, count) or 1)
        return np.concatenate([bins[i] for i in rng.permutation(len(bins))])


def zigzag(lengths: Ints, num_bins: int) -> Ints:
    """The indices that sort each of `num_bins` equal stretches of `lengths`, rising and falling in turn."""
    count = len(lengths)
    bins = np.arange(count) * min(num_bins, count) // max(count, 1)
    return np.lexsort((np.where(bins % 2, -lengths, lengths), bins))


def seeded(*numbers: int) -> np.random.Generator:
    """A generator that depends on nothing but `numbers`, which may be negative."""
    return np.random.default_rng([int(number) % 2**64 for number in numbers])
