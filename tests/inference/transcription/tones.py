"""A language whose letters are tones, and a network with hand-set weights that hears them."""

import wave

import numpy as np

from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.io import save_arrays
from tflayers.checkpoints.record import ModelRecord
from tflayers.config.loading import load_config
from tflayers.datasets.audio.log_mel import log_mel

RATE = 8000
LETTERS = "abc "
HERTZ = dict(zip(LETTERS, (500, 1100, 1900, 3000), strict=True))
TONE, LETTER = 0.08, 0.14  # seconds, without and with the gap after it

CONFIG = f"""
behavior_version = 24
audio = {{"features": "log_mel_filterbank", "num_feature_filters": 16, "norm_mean": "mean.txt", "norm_std_dev": 2.0}}
vocab = {{"class": "CharacterTargets", "labels": {list(LETTERS)}}}
train = dev = {{"class": "AudioDataset", "path": "corpus", "audio": audio, "targets": vocab}}
network = {{
    "pool": {{"class": "pool", "from": "data", "mode": "avg", "pool_size": (2,), "padding": "same"}},
    "logits": {{"class": "linear", "from": "pool", "activation": None, "n_out": 5}},
    "output": {{"class": "activation", "from": "logits", "activation": "softmax", "loss": "ctc", "target": "classes"}},
    "log": {{"class": "activation", "from": "logits", "activation": "log_softmax"}},
}}
model = "out/net"
"""


def spoken(text, rate=RATE):
    """A full stop is a pause of a second."""
    time = np.arange(round(LETTER * rate)) / rate
    envelope = 0.5 * np.clip(np.minimum(time, TONE - time) / 0.01, 0, 1)
    sounds = {letter: envelope * np.sin(2 * np.pi * hertz * time) for letter, hertz in HERTZ.items()}
    return np.concatenate([np.zeros(0), *(sounds.get(one, np.zeros(rate)) for one in text)]).astype(np.float32)


def random_words(count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list("abc"), rng.integers(1, 5))) for _ in range(count)]


def write_wav(path, samples, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def tone_params():
    bands = [log_mel(spoken(letter), RATE, num_filters=16)[4].argmax() for letter in LETTERS]
    weights = np.zeros((16, 5), np.float32)
    weights[bands, range(4)] = 8
    return {"logits/W": weights, "logits/b": np.zeros(5, np.float32)}


def write_model(folder, config=CONFIG, params=None, name="config.py"):
    """In the working directory, which `folder` is. Parameters that are not given are 0."""
    (folder / "corpus").mkdir(exist_ok=True)
    for tag, text, reference in [("one", "ab cca", "ab cca"), ("two", "b aa c", "b ab"), ("three", "c", "a c")]:
        write_wav(folder / "corpus" / f"{tag}.wav", spoken(text))
        (folder / "corpus" / f"{tag}.txt").write_text(reference)
    (folder / "mean.txt").write_text("-1.5 " * 16)
    (folder / name).write_text(config)
    loaded = load_config(name)
    arrays = {key: np.zeros(shape, np.float32) for key, shape in loaded.plan.params.items()}
    record = ModelRecord.of(loaded, data_of_config(loaded))
    save_arrays(f"{loaded.model}.001", arrays | (tone_params() if params is None else params), record)
