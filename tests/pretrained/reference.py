"""Models of transformers, saved as on the hub and imported."""

import json

import pytest

from tflayers import Error
from tflayers.pretrained.importing import import_model
from tflayers.pretrained.model_files import ModelFiles


def randomised(model, scale=0.3):
    """Fresh biases are 0 and scales 1, which would hide a mix-up."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(0, scale)
    return model.eval()


def saved(model, folder, files=None, **options):
    model.save_pretrained(folder, **options)
    for name, content in (files or {}).items():
        (folder / name).write_text(json.dumps(content), encoding="utf-8")
    return str(folder)


def imported(model, tmp_path, files=None, **options):
    """The model folder."""
    import_model(saved(model, tmp_path / "source", files, **options), str(tmp_path / "imported"))
    return str(tmp_path / "imported")


def real_model(name):
    """`name`, once its weights are in the hub's cache."""
    try:
        ModelFiles(name).weights()
    except Error as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    return name


def tokenizer_json(*, pieces=False):
    """A small one of GPT-2's kind, or of SentencePiece's with bytes for what it lacks."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer, alphabet = Tokenizer(models.BPE(byte_fallback=pieces)), pre_tokenizers.ByteLevel.alphabet()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps) if pieces else decoders.ByteLevel()
    options = {"special_tokens": ["<|end|>", "<|start|>"], "initial_alphabet": [] if pieces else alphabet}
    tokenizer.train_from_iterator(["the cat sat"], trainers.BpeTrainer(vocab_size=266, show_progress=False, **options))
    stored = json.loads(tokenizer.to_str())
    if pieces:
        vocab = stored["model"]["vocab"]
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    return stored
