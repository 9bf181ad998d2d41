"""`export --quantize int8`: smaller, close to the network, checked on the dev set, and under the alone rule."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers
from tests.experiment import write_hdf
from tests.export.exporting import CONVERTED
from tests.layers.running import stack
from tests.networks import EXTERN_DATA, conv, linear, sequences
from tflayers.cli.main import main, train_main
from tflayers.export.formats import FORMATS
from tflayers.export.to_onnx import int8_weights
from tflayers.runtime.batch import make_batch

NETWORK = stack(
    [
        linear("data", 64, activation="relu"),
        conv("l0", 128, strides=2, padding="valid", activation="gelu"),
        {"class": "transformer", "n_out": 128, "num_layers": 1, "num_heads": 2, "ff_dim": 2080},
        {"class": "rec", "unit": "lstm", "n_out": 48},
        {"class": "rec", "unit": "gru", "n_out": 48},
        conv("l4", 48, groups=2),
        linear("l5", 30),
    ]
)
CONFIG = f"""
behavior_version, model, num_epochs, batch_size, learning_rate = 24, "net", 2, 100, 0.01
optimizer = {{"class": "adam"}}
extern_data = {EXTERN_DATA}
network = {{
    "wide": {linear("data", 64)},
    "hidden": {linear("wide", 64, activation="tanh")},
    "output": {{"class": "softmax", "from": "hidden", "loss": "ce"}},
}}
train = dev = {{"class": "HDFDataset", "files": ["data.hdf"]}}
"""


def deviation(got, want):
    got, want = (np.concatenate([one["output"] for one in side]) for side in (got, want))
    return np.sqrt(np.square(got - want).mean()) / want.std()


def quantized(net, folder, form, **options):
    net.export(path := folder / f"int8{FORMATS[form].suffix}", quantize="int8", **options)
    return tflayers.load(path), path


@pytest.fixture(scope="module")
def net():
    return tflayers.compile(NETWORK, EXTERN_DATA)


@pytest.fixture(scope="module")
def in_onnx(net, tmp_path_factory):
    return quantized(net, tmp_path_factory.mktemp("onnx"), "onnx")


@pytest.fixture(scope="module")
def experiment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiment")
    write_hdf(folder / "data.hdf", sequences(np.arange(60) % 9 + 1))
    (folder / "config.py").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert not train_main(["config.py"])
    return folder


@pytest.mark.parametrize("form", CONVERTED)
def test_it_is_small_and_close(net, in_onnx, tmp_path, form):
    (model, path), seqs = in_onnx if form == "onnx" else quantized(net, tmp_path, form), sequences([30, 9, 17])
    assert path.stat().st_size < 0.36 * sum(array.nbytes for array in net.get_params().values())
    assert 1e-4 < deviation(model.run(seqs), net.run(seqs)) < 0.05
    assert model.description["quantized"] == "int8"


@given(st.lists(st.integers(0, 14), min_size=2, max_size=5))
@settings(max_examples=15)
def test_neither_padding_nor_a_loud_neighbour_changes_a_bit(in_onnx, lengths):
    model, seqs = in_onnx[0], sequences(lengths)
    seqs[0]["data"] *= 1000
    data, lengths = make_batch(model.inputs, seqs).arrays
    data = np.pad(data, [(0, 0), (0, 3), (0, 0)])
    data[np.arange(data.shape[1]) >= lengths[:, None]] = np.nan
    output, counts = model._loaded.run({"data": data, "data_lengths": lengths}, ["output", "output_lengths"])
    for seq, row, count in zip(seqs, output, counts, strict=True):
        np.testing.assert_array_equal(row[:count], model.run([seq])[0]["output"], strict=True)
        assert not row[count:].any()


@given(st.integers(1, 9), st.sampled_from([-3.0, 0.0, 3.0]))
def test_no_two_neighbouring_weights_can_saturate_16_bits(inputs, mean):
    rows = np.random.default_rng(inputs).normal(mean, 1, (50, inputs)).astype(np.float32)
    whole, scales = int8_weights._quantized(rows)
    pairs = np.pad(whole.astype(int), [(0, 0), (0, inputs % 2)]).reshape(50, -1, 2)
    assert 255 * max(np.maximum(pairs, 0).sum(2).max(), -np.minimum(pairs, 0).sum(2).min()) < 2**15
    assert (np.abs(whole * scales[:, None] - rows) <= 0.501 * scales[:, None]).all()


@pytest.mark.parametrize("form", CONVERTED)
def test_filterbanks_and_kept_layers_stay_exact_and_quiet_frames_survive(tmp_path, form):
    network = {
        "mel": {"class": "log_mel", "from": "data", "n_out": 40, "frame_size": 128, "frame_shift": 64},
        "kept": {
            "class": "subnetwork",
            "from": "mel",
            "subnetwork": {"output": linear("data", 64)},
            "is_output_layer": True,
        },
        "wide": linear("data", 64, with_bias=False),
        "output": conv("wide", 32, with_bias=False, padding="valid"),
    }
    net, layers = tflayers.compile(network, {"data": {"dim": 1}}), ["kept", "output"]
    model, _ = quantized(net, tmp_path, form, layers=layers, keep_float="kept")
    seqs = [{"data": np.random.default_rng(0).normal(size=(600, 1)) * np.repeat([1, 1e-4], 300)[:, None]}]
    (got,), (want,) = model.run(seqs), net.run(seqs, layers)
    np.testing.assert_allclose(got["kept"], want["kept"], atol=1e-3)
    assert 1e-4 < deviation([{"output": got["output"][300:]}], [{"output": want["output"][300:]}]) < 0.05


def test_in_onnx_sensitive_layers_lose_little(tmp_path):
    network = stack([linear("data", 64), *(conv(f"l{n}", 64, strides=2, padding="valid") for n in range(3))])
    network |= {
        "wide": linear("data", 512),
        "norm": {"class": "layer_norm", "from": "wide"},
        "normed": linear("norm", 520, is_output_layer=True),
        "kept": linear("l0", 64),
        "halved": {"class": "eval", "from": "kept", "eval": "0.5 * source(0)", "is_output_layer": True},
    }
    net, layers = tflayers.compile(network, EXTERN_DATA), ["output", "normed", "halved"]
    params = {name: array.copy() for name, array in net.get_params().items()}
    params["norm/scale"][0], params["normed/W"][0] = 100, 0  # one channel is loud, and of no use
    params["l0/W"][:, 0], params["l1/W"][0, 0] = 0, 20  # one weight is large, and meets only zeros
    net.set_params(params)
    model, _ = quantized(net, tmp_path, "onnx", layers=layers, keep_float=["l0", "kept"])
    (got,), (want,) = model.run(seqs := sequences([60])), net.run(seqs, layers)
    errors = {name: deviation([{"output": got[name]}], [{"output": want[name]}]) for name in layers}
    assert 1e-4 < errors["output"] < 0.03 and 1e-4 < errors["normed"] < 0.03 and errors["halved"] < 1e-5


def test_a_search_with_a_tied_embedding_stores_it_once(tmp_path):
    unit = {
        "embedding": linear("prev:output", 64, with_bias=False),
        "mixed": {"class": "combine", "kind": "add", "from": ["embedding", "base:mean"]},
        "logits": linear("mixed", 4000, with_bias=False, use_transposed_weights=True, reuse_params="embedding"),
        "output": {"class": "choice", "from": "logits", "input_type": "logits", "beam_size": 2, "target": "classes"},
    }
    network = {
        "wide": linear("data", 64),
        "mean": {"class": "reduce", "from": "wide", "mode": "mean", "axes": "T"},
        "decoder": {"class": "rec", "from": [], "unit": unit, "target": "classes", "max_seq_len": 3},
        "output": {"class": "decide", "from": "decoder"},
    }
    net, seqs = tflayers.compile(network, EXTERN_DATA | {"classes": {"dim": 4000, "sparse": True}}), sequences()
    model, path = quantized(net, tmp_path, "onnx", search=True)
    assert path.stat().st_size < 1.7 * 64 * 4000
    onnx.checker.check_model(onnx.load(path))
    assert [one["output"].tolist() for one in model.run(seqs)] == [
        one["output"].tolist() for one in net.run(seqs, search=True)
    ]


@pytest.mark.parametrize("ending", [".onnx", ".tflite"])
def test_the_command_prints_both_error_rates(experiment, monkeypatch, capsys, ending):
    monkeypatch.chdir(experiment)
    assert not main(["export", "config.py", "-o", f"small{ending}", "--quantize", "int8"])
    found = re.search(r"dev error rate is ([\d.]+)%, against ([\d.]+)% in float32", capsys.readouterr().out)
    seqs = sequences(np.arange(60) % 9 + 1)
    for rate, model in zip(found.groups(), map(tflayers.load, (f"small{ending}", "config.py")), strict=True):
        wrong = [one["output"].argmax(1) != seq["classes"] for one, seq in zip(model.run(seqs), seqs, strict=True)]
        assert float(rate) == pytest.approx(100 * np.concatenate(wrong).mean(), abs=0.006)


def test_an_export_that_has_lost_accuracy_is_not_written(experiment, net, monkeypatch, tmp_path):
    monkeypatch.chdir(experiment)
    exact = int8_weights._quantized
    monkeypatch.setattr(int8_weights, "_quantized", lambda rows: exact(rows[::-1]))
    trained, path = tflayers.load("config.py"), tmp_path / "model.onnx"
    with pytest.raises(tflayers.Error, match=r"in int8 the dev error rate is .* against .* --keep-float"):
        trained.export(path, quantize="int8")
    with pytest.raises(tflayers.Error, match="in int8 the layer 'l1' is off by"):
        net.export(path, quantize="int8", layers="l1")
    with pytest.raises(tflayers.Error, match="in int8 the layer 'hidden' is off by"):
        trained.export(path, quantize="int8", layers=["output", "hidden"], tolerance=100)
    with pytest.raises(tflayers.Error, match="--tolerance needs an error rate"):
        net.export(path, quantize="int8", layers="l0", tolerance=1)
    assert not list(tmp_path.iterdir())
    trained.export(path, quantize="int8", tolerance=100)
    assert onnxruntime.InferenceSession(path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.pb", {"quantize": "int8"}, "--quantize is for ONNX and LiteRT"),
        ("model.onnx", {"quantize": "int4"}, "quantize"),
        ("model.onnx", {"quantize": "int8", "streaming": True}, "Give --streaming or --quantize"),
        ("model.onnx", {"quantize": "int8", "keep_float": ["l11"]}, "no layer 'l11'. Did you mean 'l1'"),
        ("model.onnx", {"keep_float": "l1"}, "--keep-float is for --quantize"),
        ("model.onnx", {"tolerance": 0}, "--tolerance is for --quantize"),
    ],
)
def test_refusals(net, tmp_path, name, options, message):
    with pytest.raises(tflayers.Error, match=message):
        net.export(tmp_path / name, **options)
