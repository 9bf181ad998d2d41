"""The setting `decoding`, which the flags of `search` and `transcribe` override."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from tflayers.errors import Error
from tflayers.options import Limit, NonNegative, Options, PositiveInt, Share, convert_option, from_mapping, option

_Finite: TypeAlias = Annotated[float, Limit("a finite number", math.isfinite)]
_File: TypeAlias = str | os.PathLike[str] | None

FILES = ("lm", "words", "boost")
DEFAULT_WEIGHTS = {"lm_weight": 0.5, "word_bonus": 0.0, "unknown_penalty": 0.0, "boost_weight": 2.0, "ctc_weight": 0.0}
_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
# Names on the hub have dots too, as in "whisper-tiny.en" or "Qwen2.5-0.5B".
_FILE_ENDING = re.compile(
    r"\.(py|config|pb|onnx|tflite|arpa|lm|gz|bin|txt|json|index|safetensors|\d{3})$", re.IGNORECASE
)
_NEEDS = {"lm_weight": "lm", "lm_units": "lm", "unknown_penalty": "lm", "boost_weight": "boost"}


class DecodingOptions(Options):
    """How a search ranks its hypotheses."""

    beam: PositiveInt | None = option(
        "The number of hypotheses kept for each sequence. By default it is the choice's `beam_size`, or 8 for CTC.",
        default=None,
    )
    lm: _File = option(
        "A language model: an ARPA file, or a neural one as a config, a model folder or a name on the hub.",
        default=None,
    )
    lm_weight: NonNegative | None = option(
        f"Multiplies the language model's log-probability. By default it is {DEFAULT_WEIGHTS['lm_weight']}.",
        default=None,
    )
    lm_units: Literal["words", "labels"] | None = option(
        "Whether an ARPA file lists words or the model's labels. By default the two vocabularies tell.", default=None
    )
    unknown_penalty: NonNegative | None = option(
        "Is taken off the score for each letter of a word that an ARPA file lacks. By default it is 0.", default=None
    )
    word_bonus: _Finite | None = option("Is added to the score for each word. By default it is 0.", default=None)
    words: _File = option("A text file that lists the only words that the search may find.", default=None)
    boost: _File = option("A text file with one phrase on each line, which the search favours.", default=None)
    boost_weight: _Finite | None = option(
        f"Is added to the score for each word of such a phrase. By default it is {DEFAULT_WEIGHTS['boost_weight']}.",
        default=None,
    )
    ctc_weight: Share | None = option(
        "The share of the CTC layer's score in joint decoding. The attention decoder has the rest. By default it is 0.",
        default=None,
    )

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def weight(self, name: str) -> float:
        return float(self.given().get(name, DEFAULT_WEIGHTS[name]))

    def overridden(self, changes: Mapping[str, Any]) -> DecodingOptions:
        """A file that `changes` sets to None takes its weight with it. Refuses a weight without its file."""
        dropped = {name: None for name, file in _NEEDS.items() if changes.get(file, "") is None}
        if "lm" in changes:  # these describe one file
            dropped |= {"lm_units": None} | ({"unknown_penalty": None} if is_neural(changes["lm"]) else {})
        result = from_mapping(DecodingOptions, {**vars(self), **dropped, **changes})
        for name, file in _NEEDS.items():
            if name in result.given() and file not in result.given():
                raise Error(f"{named(name)} does nothing without {flag(file)}. Give that too, or leave it out.")
            if name in result.given() and name in ("lm_units", "unknown_penalty") and is_neural(result.lm):
                raise Error(f"{named(name)} is for an ARPA file, and {result.lm} is a neural model. Leave it out.")
        return result


def is_hub_name(name: object) -> bool:
    """Whether it is "owner/model", and not a mistyped path: one in a folder that exists, or with a file's ending."""
    if not isinstance(name, str) or not _HUB_NAME.fullmatch(name) or _FILE_ENDING.search(name):
        return False
    return not os.path.lexists(os.path.dirname(name))


def decoding_changes(argument: object) -> dict[str, Any]:
    """What the argument `decoding` of a method overrides."""
    return convert_option("decoding", argument, dict[str, Any] | None, "argument") or {}


def is_neural(lm: object) -> bool:
    """It goes by the name alone, so that a data file is never run as a config."""
    if not isinstance(lm, str | os.PathLike):
        return False
    return os.path.isdir(lm) or os.fspath(lm).endswith((".py", ".config")) or is_hub_name(lm)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def named(name: str) -> str:
    """An option in a message. It may have come from a flag or from a dict."""
    return f"{flag(name)} (the decoding option {name!r})"
