"""Language models as users write them. Each is the settings of a config, on the text in lm.txt."""

import numpy as np

import tflayers.frontend as rf
from tflayers import Dim, batch_dim, single_step_dim
from tflayers.api.network import load_selected
from tflayers.checkpoints.data_matching import data_of_config
from tflayers.checkpoints.select_checkpoint import SelectedCheckpoint
from tflayers.config.loading import config_from_settings

LABELS = ["b", "<s>", " ", "c", "</s>", "a"]
START, END = 1, 4
TIME, CLASSES, WIDTH = Dim(None, name="time"), Dim(len(LABELS), name="classes"), Dim(4, name="width")
WIDE = {"forward_weights_init": "random_normal(stddev=1)"}
PROB = {"class": "softmax", "loss": "ce", "target": "data", **WIDE}
ATTENTION = {"class": "self_attention", "n_out": 4, "total_key_dim": 4, "num_heads": 2, "attention_left_only": True}


def settings(model, *, delayed=False, **vocab):
    vocab = {"class": "CharacterTargets", "labels": LABELS, "unknown_label": None, "seq_postfix": [END]} | vocab
    text = {"class": "LmDataset", "corpus_file": "lm.txt", "orth_vocab": vocab}
    text |= {"add_delayed_seq_data": True, "delayed_seq_data_start_symbol": "<s>"} if delayed else {}
    keys = {key: {"dims": [batch_dim, TIME], "sparse_dim": CLASSES} for key in ["data", "delayed"][: 1 + delayed]}
    return {"behavior_version": 24, "train": text, "dev": text, "extern_data": keys, "target": "data", **model}


def embed(source):
    return {"class": "linear", "from": source, "n_out": 4, **WIDE}


def plain(source="data:delayed", **layers):
    return {"network": {"embed": embed(source), **layers, "output": PROB | {"from": [*layers][-1]}}}


LSTM = plain(lstm={"class": "rec", "unit": "lstm", "from": "embed", "n_out": 4})
POSITIONS = {"class": "positional_encoding", "from": "embed", "add_to_input": True}
CHOICE = {
    "embed": embed("prev:output"),
    "lstm": {"class": "rec", "unit": "lstm", "from": "embed", "n_out": 4},
    "prob": PROB | {"from": "lstm"},
    "output": {"class": "choice", "from": "prob", "beam_size": 2, "target": "data", "initial_output": START},
    "end": {"class": "compare", "from": "output", "value": END},
}
FRAMES = {
    "output": {"class": "copy", "from": "data:source", "initial_output": START},
    "embed": embed("prev:output"),
    "positions": POSITIONS,
    "attention": ATTENTION | {"from": "positions"},
    "prob": PROB | {"from": "attention"},
}


class Transformer(rf.Module):
    def __init__(self):
        self.decoder = rf.decoder.transformer.TransformerDecoder(
            None, CLASSES, WIDTH, num_layers=1, ff_dim=Dim(4), num_heads=1, dropout=0, att_dropout=0
        )

    def __call__(self, labels, time):
        state = self.decoder.default_initial_state(batch_dims=[batch_dim])
        return self.decoder(labels, spatial_dim=time, state=state)[0]


class Recurrent(rf.Module):
    def __init__(self):
        self.embed, self.lstm, self.out = rf.Embedding(CLASSES, WIDTH), rf.LSTM(WIDTH, WIDTH), rf.Linear(WIDTH, CLASSES)

    def __call__(self, labels, time, state=None):
        state = state or self.lstm.default_initial_state(batch_dims=[batch_dim])
        hidden, state = self.lstm(self.embed(labels), state=state, spatial_dim=time)
        return (self.out(hidden), state) if time == single_step_dim else self.out(hidden)


def mark(logits, target):
    rf.cross_entropy(estimated=logits, estimated_type="logits", target=target, axis=CLASSES).mark_as_loss("ce")


def shifting(*, model, extern_data, **_):
    mark(model(rf.shift_right(extern_data["data"], axis=TIME, pad_value=START), TIME), extern_data["data"])


def padding(*, model, extern_data, **_):
    """The text has no end label."""
    inputs, (longer,) = rf.pad(extern_data["data"], axes=[TIME], padding=[(1, 0)], value=START)
    targets, _ = rf.pad(extern_data["data"], axes=[TIME], padding=[(0, 1)], value=END, out_dims=[longer])
    logits, packed = rf.pack_padded(model(inputs, longer), dims=[batch_dim, longer])
    targets, _ = rf.pack_padded(targets, dims=[batch_dim, longer], out_dim=packed)
    log_probs = rf.log_softmax(logits, axis=CLASSES)
    rf.cross_entropy(estimated=log_probs, estimated_type="log-probs", target=targets, axis=CLASSES).mark_as_loss("ce")


def slicing(*, model, extern_data, **_):
    """The text has a start label, which is not predicted."""
    inputs, shorter = rf.slice(extern_data["data"], axis=TIME, end=-1)
    mark(model(inputs, shorter), rf.slice(extern_data["data"], axis=TIME, start=1, out_dim=shorter)[0])


def scanning(*, model, extern_data, **_):
    def body(target, state):
        logits, lstm = model(state.label, single_step_dim, state.lstm)
        return logits, rf.State(label=target, lstm=lstm)

    lstm = model.lstm.default_initial_state(batch_dims=[batch_dim])
    start = rf.State(label=rf.constant(START, dims=[batch_dim], sparse_dim=CLASSES), lstm=lstm)
    mark(rf.scan(spatial_dim=TIME, xs=extern_data["data"], initial=start, body=body)[0], extern_data["data"])


def modules(kind, step):
    return {"get_model": lambda **_: kind(), "train_step": step}


MODELS = {
    "lstm": settings(LSTM, delayed=True),
    "sampled": settings(
        {
            "network": LSTM["network"]
            | {"output": PROB | {"from": "lstm", "loss": "sampling_loss", "loss_opts": {"num_sampled": 2}}}
        },
        delayed=True,
    ),
    "transformer": settings(plain(positions=POSITIONS, attention=ATTENTION | {"from": "positions"}), delayed=True),
    "conv": settings(
        plain(
            pad={"class": "pad", "from": "embed", "axes": "T", "padding": (2, 0)},
            conv={"class": "conv", "from": "pad", "filter_size": [3], "padding": "valid", "n_out": 4},
        ),
        delayed=True,
    ),
    "no_stream": settings(
        plain(
            reversed={"class": "slice", "from": "embed", "axis": "T", "slice_step": -1},
            lstm={"class": "rec", "unit": "lstm", "from": "reversed", "n_out": 4, "direction": -1},
            again={"class": "slice", "from": "lstm", "axis": "T", "slice_step": -1},
        ),
        delayed=True,
    ),
    "choice": settings(
        {"network": {"output": {"class": "rec", "from": [], "unit": CHOICE, "target": "data", "max_seq_len": 2}}}
    ),
    "frames": settings({"network": {"output": {"class": "rec", "from": "data", "unit": FRAMES}}}),
    "shifting": settings(modules(Transformer, shifting)),
    "padding": settings(modules(Recurrent, padding), seq_postfix=[]),
    "scanning": settings(modules(Recurrent, scanning)),
}


def saved(settings, folder):
    config = config_from_settings(settings)
    net = load_selected(SelectedCheckpoint(config, None, None, data_of_config(config)))
    rng = np.random.default_rng(0)
    net.set_params({name: rng.normal(size=value.shape) for name, value in net.get_params().items()})
    net.save(folder)
    return net
