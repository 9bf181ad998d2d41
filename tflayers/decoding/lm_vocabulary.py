"""Matches the words of a language model or a word list with a model's labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import numpy as np

from tflayers.datasets.text.spelling import BYTE_LABEL, CONTINUED, WORD_START, Spelling, space_among, units_of
from tflayers.decoding.ngram import NgramModel
from tflayers.errors import Error, listing

LmUnits: TypeAlias = Literal["words", "labels"]

_SYMBOL = re.compile(r"<.+>|\[.+\]")
_RESERVED = ("<s>", "</s>", "<unk>")
_MORE_SPACES = ("<sp>", "_")


def is_symbol(name: str) -> bool:
    """Whether it is a name such as "<unk>" or "[noise]", rather than letters."""
    return bool(_SYMBOL.fullmatch(name))


def _has_whole_words(spelling: Spelling) -> bool:
    return spelling.units == "words" and not any(name.endswith(CONTINUED) for name in spelling.labels)


def _forms(word: str) -> Iterator[str]:
    yield word
    for cased in (word, word.lower(), word.upper()):
        yield from (unicodedata.normalize("NFC", cased), unicodedata.normalize("NFD", cased))


class Alphabet:
    """Tells which words a model's labels can spell."""

    def __init__(self, spelling: Spelling, texts: list[bytes]) -> None:
        """`texts` has each label's text."""
        names = list(spelling.labels)
        byte_labels = sum(map(bool, map(BYTE_LABEL.fullmatch, names)))
        self._has_all_bytes = spelling.units == "byte_pieces" or byte_labels >= 128
        written = [text.decode(errors="ignore").strip(" ") for text in texts]
        has_whole_words = _has_whole_words(spelling)
        self._whole = {text for text in written if has_whole_words or is_symbol(text)}
        self._letters = {letter for text in written if text not in self._whole for letter in text}
        self.examples = listing([text for text in written if text.isalpha() and not is_symbol(text)][:5] or names[:5])

    def spelled(self, word: str) -> str | None:
        """`word`, if need be in the other letter case or with its accents stored the other way. None if that fails."""
        for form in _forms(word):
            if form in self._whole or self._letters.issuperset(form):
                return form
        return word if self._has_all_bytes else None


def _tokens(lm: NgramModel) -> dict[str, int]:
    """From the likeliest down."""
    named = ((lm.words[index].decode(), index) for index in np.argsort(-lm.unigrams, kind="stable").tolist())
    return {name: index for name, index in named if name.lower() not in _RESERVED}


def _renamed(tokens: dict[str, int], rename: Callable[[str], str | None]) -> dict[str, int]:
    """If several tokens get one name, the token that had it keeps it. Otherwise the likeliest gets it."""
    found: dict[str, int] = {}
    for token, index in tokens.items():
        if (name := rename(token)) is not None and (name == token or name not in found):
            found[name] = index
    return found


def _space_token(tokens: dict[str, int], spelling: Spelling) -> str | None:
    if spelling.space in tokens:
        return spelling.space
    others = [token for token in tokens if token not in spelling.ids]
    return space_among(others) or next((name for name in _MORE_SPACES if name in others), None)


def lm_units_of(lm: NgramModel, spelling: Spelling) -> LmUnits:
    """Whether the tokens of `lm` are words or the model's labels."""
    tokens = _tokens(lm)
    plain = [token for token in tokens if not is_symbol(token)]
    marked = sum(token.startswith((WORD_START, "\u0120")) or token.endswith(CONTINUED) for token in plain)
    are_letters = sum(len(token) == 1 for token in plain) >= 0.9 * len(plain)
    if _has_whole_words(spelling):
        return "labels"
    if spelling.units != "characters":
        if are_letters and not marked and units_of(list(tokens)) == "characters":
            raise Error(f"{lm.name} is a model of characters, but the labels are parts of words. Use a model of words.")
        return "labels" if marked > 0.02 * len(plain) else "words"
    if not are_letters:
        if marked > 0.02 * len(plain):
            raise Error(f"{lm.name} is a model of subword units, but the labels are characters. Use a model of words.")
        if spelling.space is None:
            raise Error(
                f"{lm.name} is a model of words, but no label is a space that could separate them. Use a model of the "
                "characters. If each sequence is one word, give --lm-units words."
            )
        return "words"
    if spelling.space is not None and _space_token(tokens, spelling) is None:
        raise Error(
            f"the tokens of {lm.name} are single letters, and none is a space such as '<space>'. If they are words, "
            "give --lm-units words. If it is a model of characters, estimate it again with a token for the space."
        )
    return "labels"


def word_ids(lm: NgramModel, alphabet: Alphabet) -> dict[bytes, int]:
    """The words of `lm` that the labels can spell."""
    tokens = _tokens(lm)
    found = _renamed(tokens, alphabet.spelled)
    if np.exp(lm.unigrams[list(found.values())]).sum() <= 0.1 * np.exp(lm.unigrams[list(tokens.values())]).sum():
        raise Error(
            f"the labels, such as {alphabet.examples}, can spell only {len(found):,} of the {len(tokens):,} words of "
            f"{lm.name}, such as {listing(list(tokens)[:5])}. Use a language model of the same script and units."
        )
    return {word.encode(): index for word, index in found.items()}


def label_ids(lm: NgramModel, spelling: Spelling) -> list[int]:
    """Each label's token in `lm`."""
    tokens = _tokens(lm)
    found = _renamed(tokens, lambda token: next((form for form in _forms(token) if form in spelling.ids), None))
    if spelling.space is not None and (space := _space_token(tokens, spelling)) is not None:
        found[spelling.space] = tokens[space]
    # Another set of subword units shares many with this one, but splits the words differently.
    are_subwords = "pieces" in spelling.units or any(name.endswith(CONTINUED) for name in spelling.labels)
    names = [name for name in spelling.labels if not is_symbol(name)]
    if not found or len(found) < (0.9 * len(tokens) if are_subwords else 0.5 * min(len(tokens), len(names))):
        strange = [token for token in tokens if token not in found]
        raise Error(
            f"only {len(found):,} of the {len(tokens):,} tokens of {lm.name} are labels of the model. It has "
            f"{listing(strange[:5])}, and the model has {listing(names[:5])}. Estimate it on the model's own units."
        )
    return [found.get(name, lm.unknown) for name in spelling.labels]
