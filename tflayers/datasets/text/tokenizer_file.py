"""Reads the tokenizer.json of a pretrained model, with the package tokenizers."""

from __future__ import annotations

import functools
import json
import os

from tflayers.datasets.text.files import no_such_file, read_text
from tflayers.datasets.text.spelling import WORD_START, Units
from tflayers.errors import Error, import_extra, show

_MAX_LABELS = 2**22


class TokenizerFile:
    def __init__(self, path: str) -> None:
        tokenizers, text = import_extra("tokenizers", "pretrained"), read_text(path)
        try:
            self._tokenizer = tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # it has no class of its own
            raise Error(f"{path}: this is no tokenizer.json of the package tokenizers ({error}).") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        self.ids: dict[str, int] = tokenizer.get_vocab()
        if not 0 <= max(self.ids.values(), default=-1) < _MAX_LABELS:
            raise Error(f"{path}: a tokenizer must have from 1 to {_MAX_LABELS:,} tokens.")
        self.unknown = self.ids.get(getattr(tokenizer.model, "unk_token", None) or "")
        added = tokenizer.get_added_tokens_decoder()
        self.special = sorted(index for index, token in added.items() if token.special and index != self.unknown)
        self.units = _units(json.loads(text).get("decoder") or {}, path)

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids)


def read_tokenizer(path: str) -> TokenizerFile:
    """Loading a config opens its vocabulary several times, and a large one takes a good part of a second."""
    if not os.path.exists(path):
        raise Error(no_such_file(path))
    status = os.stat(path)
    return _cached(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(4)
def _cached(path: str, version: object) -> TokenizerFile:
    return TokenizerFile(path)


def _units(decoder: dict[str, object], path: str) -> Units:
    """An export spells without the package, so only the two usual ways of joining tokens are taken."""
    steps = decoder.get("decoders")
    first = steps[0] if isinstance(steps, list) and steps else decoder
    if first.get("type") == "ByteLevel":
        return "byte_pieces"
    if first.get("replacement") == WORD_START or first.get("pattern") == {"String": WORD_START}:
        return "pieces"
    raise Error(f"{path}: its decoder {show(first.get('type'))} is not supported, only GPT-2's and SentencePiece's.")
