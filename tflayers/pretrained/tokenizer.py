"""A model's tokenizer, as the content of a tokenizer.json."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from tflayers.compiler.build_plan import warn_all
from tflayers.datasets.text.files import read_text
from tflayers.datasets.text.label_files import label_ids
from tflayers.errors import Error, import_extra, located
from tflayers.pretrained.config_text import in_folder
from tflayers.pretrained.model_files import ModelFiles

_FILE = "tokenizer.json"
_LIKE_GPT2 = ("GPT2Tokenizer", "GPT2TokenizerFast", "WhisperTokenizer", "WhisperTokenizerFast")


def tokenizer_of(files: ModelFiles) -> dict[str, Any] | None:
    if files.find(_FILE):
        return files.json(_FILE)
    options = files.json("tokenizer_config.json", optional=True)
    usual = _LIKE_GPT2[0] if files.json("config.json").get("model_type") in ("gpt2", "whisper") else None
    if (options.get("tokenizer_class") or usual) in _LIKE_GPT2 and files.find("vocab.json"):
        return _from_merges(files, options)
    warn_without_vocabulary(_FILE)
    return None


def warn_without_vocabulary(file: str) -> None:
    warn_all([f"the model has no {file}, so it knows labels only as numbers. For text, save its tokenizer beside it."])


def written(tokenizer: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Returns the options of its vocabulary."""
    with open(os.path.join(folder, _FILE), "w", encoding="utf-8") as file:
        json.dump(tokenizer, file)
    return {"class": "Tokenizer", "tokenizer_file": in_folder(_FILE)}


def named_token(options: Mapping[str, Any], name: str, default: str) -> object:
    """`options` are those of tokenizer_config.json."""
    token = options.get(name, default)
    return token.get("content") if isinstance(token, dict) else token


def _from_merges(files: ModelFiles, options: Mapping[str, Any]) -> dict[str, Any]:
    """Other classes have the same files, but split a text by rules that are only in their code."""
    tokenizers, added = import_extra("tokenizers", "pretrained"), files.json("added_tokens.json", optional=True)
    lines = read_text(files.path("merges.txt")).splitlines()
    merges = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    with located("vocab.json"):
        ids = label_ids(files.json("vocab.json") | added)
    try:
        listed = options.get("added_tokens_decoder", {})
        added |= {token["content"]: int(index) for index, token in listed.items()}
        special = {token["content"] for token in listed.values() if token.get("special")}
        special |= ids.keys() & {named_token(options, f"{one}_token", "<|endoftext|>") for one in ("bos", "eos", "pad")}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids | added, merges))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(bool(options.get("add_prefix_space")))
    except Exception as error:  # the package has no class of its own
        raise Error(f"vocab.json, merges.txt and tokenizer_config.json do not make a tokenizer: {error}") from None
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(special))
    tokenizer.add_tokens(sorted(added.keys() - special))
    return dict(json.loads(tokenizer.to_str()))
