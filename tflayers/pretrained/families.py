"""The families that can be imported, by the `model_type` of config.json."""

from __future__ import annotations

from tflayers.pretrained.family import Family
from tflayers.pretrained.gpt2 import Gpt2
from tflayers.pretrained.llama import Llama, Qwen2
from tflayers.pretrained.wav2vec2 import Wav2Vec2
from tflayers.pretrained.whisper import Whisper

FAMILIES: dict[str, type[Family]] = {
    "wav2vec2": Wav2Vec2,
    "hubert": Wav2Vec2,
    "whisper": Whisper,
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Qwen2,
}
