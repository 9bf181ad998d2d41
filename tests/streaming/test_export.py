import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.experiment import write_hdf
from tests.streaming import networks
from tests.streaming.chunks import noise, randomised
from tests.streaming.networks import AUDIO, FEATURES, SEVERAL_KEYS, conv
from tests.test_docs import blocks
from tflayers.cli.main import main, train_main
from tflayers.compiler.streaming.receptive_field import Flows
from tflayers.export.formats import FORMATS
from tflayers.export.freezing import ExportRequest
from tflayers.export.streaming import export_step, freeze_step
from tflayers.layers import Layer, Reach
from tflayers.layers.core.target import STORED

SAMPLES = Path(__file__).parents[1] / "samples"
PAGE = "docs/streaming.md"


def exported(net, folder, form="frozen", layers=("output",)):
    path = str(folder / "step")
    assert export_step(net, ExportRequest(layers), FORMATS[form], path) < 1e-4
    return tflayers.load_streaming(path)


@pytest.mark.parametrize(
    ("name", "extern_data", "form"),
    [("RECOGNIZER", AUDIO, "onnx"), ("LOOP", SEVERAL_KEYS, "onnx"), ("U_NET", FEATURES, "saved-model")],
)
def test_an_export_streams(name, extern_data, form, tmp_path):
    net = randomised(getattr(networks, name), extern_data)
    model = exported(net, tmp_path, form)
    for frames in (0, 70):
        seq = {"data": noise(frames) if extern_data is AUDIO else noise(frames, 4), "labels": np.arange(frames) % 5}
        stream, speaker = model.stream(), {"speaker": noise(4)}
        got = [stream.push({key: x[at : at + 1] for key, x in seq.items()} | speaker) for at in range(frames + 1)]
        want = net.run([seq | speaker])[0]["output"]
        np.testing.assert_allclose(np.concatenate([*got, stream.finish()]), want, atol=1e-4)


def test_batch_norm_is_folded_and_complex_state_is_refused(tmp_path):
    net = randomised(networks.RECOGNIZER, AUDIO)
    assert "Rsqrt" not in {node.op for node in freeze_step(net, ExportRequest(["front"]), STORED).graph_def.node}
    network = {"late": {"class": "window", "from": "spectrum", "window_size": 2}}
    network |= {"spectrum": networks.RECOGNIZER["spectrum"], "output": networks.RECOGNIZER["power"] | {"from": "late"}}
    with pytest.raises(tflayers.Error, match="the frames that late reads again are complex"):
        exported(randomised(network, AUDIO), tmp_path, "onnx")


def test_the_description_and_names_that_clash(tmp_path):
    network = {"last": conv("data", 3), "output": conv("last", 3, strides=2, padding="same_static")}
    model = exported(randomised(network, FEATURES), tmp_path, layers=["last", "output"])
    description = model.description
    assert (description["kind"], description["last"]) == ("step", "last_")
    assert [(one["shape"], one["varying_axes"]) for one in description["state"]] == [([1], [])] + [([1, 0, 4], [1])] * 2
    timing = {"layer": "output", "receptive_field": 5, "look_ahead": 3, "input_frames": 2, "output_frames": 1}
    assert description["timing"][1] == timing
    got = model.stream(["output", "last"]).push(noise(6, 4))
    assert (len(got["last"]), len(got["output"])) == (5, 2)
    with pytest.raises(tflayers.Error, match=r"'outptu' was not exported. Did you mean 'output'"):
        model.stream("outptu")
    with pytest.raises(tflayers.Error, match="Use load_streaming"):
        tflayers.load_frozen(tmp_path / "step")
    with pytest.raises(tflayers.Error, match="takes whole sequences"):
        tflayers.load_streaming(SAMPLES / "v1" / "model.pb")


class _Understated(Layer, name="test_understated"):
    def reach(self, ctx, x):
        return Reach()

    def build(self, ctx, x):
        return x.tensor[:, ::-1]


def test_an_export_that_differs_is_not_written(tmp_path):
    with pytest.raises(tflayers.Error, match="the layer 'output' differs, so nothing was written"):
        exported(randomised({"output": {"class": "test_understated", "from": "data"}}, FEATURES), tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["step.pb", "step.onnx"])
def test_a_stored_sample_still_streams(name):
    """It is a conv with the filter [1, 1, 1] and the padding "same", and then a cumsum."""
    stream = tflayers.load_streaming(SAMPLES / "streaming_v2" / name).stream()
    got = [stream.push([[1], [2]]), stream.push([[3]]), stream.finish()]
    assert [piece.tolist() for piece in got] == [[[3]], [[9]], [[14]]]


def test_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first, encoder, frozen_client, onnx_client, own_layer = blocks(PAGE, "python")
    table, refusal = blocks(PAGE, "text")
    names = {"__name__": __name__}
    exec(first + encoder + own_layer, names)
    plan = tflayers.infer({"output": names["encoder"]}, names["extern_data"])
    assert Flows(plan).of[plan.ports["output"]].field.look_ahead == 28 + 3
    assert [len(piece) for piece in names["pieces"]] == [4, 5, 5, 5, 5, 1]
    np.testing.assert_allclose(np.cumsum(np.concatenate(names["differences"]), 0), names["features"], atol=1e-4)

    write_hdf("train.hdf", [{"data": noise(2 * n, 40), "classes": [n] * 2 * n} for n in (3, 5)])
    network = names["network"]
    network["output"] |= {"loss": "as_is"}
    data = {"class": "HDFDataset", "files": ["train.hdf"]}
    config = f"behavior_version = 24\nextern_data = {names['extern_data']}\ntrain = dev = {data}\n"
    Path("config.py").write_text(f"{config}model = 'net'\nnum_epochs = 1\nlearning_rate = 0.01\nnetwork = {network}")
    assert train_main(["config.py"]) == main(["check", "config.py"]) == 0
    assert table in capsys.readouterr().out
    for line in blocks(PAGE, "sh")[0].splitlines():
        assert main(shlex.split(line)[1:]) == 0

    stream = tflayers.load_streaming("step.pb").stream()
    want = np.concatenate([stream.push(np.ones((50, 40))), stream.finish()])
    capsys.readouterr()
    exec(frozen_client, {})
    script = f"import sys; sys.modules['tflayers'] = sys.modules['tensorflow'] = None\n{onnx_client}"
    alone = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    for printed in (capsys.readouterr().out, alone.stdout):
        np.testing.assert_allclose(np.concatenate(list(map(json.loads, printed.splitlines()))), want, atol=1e-5)

    assert main(["export", "config.py", "--streaming", "--search", "-o", "no.pb"]) == 2
    assert "no search that streams" in capsys.readouterr().err
    assert main(["export", "config.py", "--streaming", "--format", "litert", "-o", "no.pb"]) == 2
    assert "no lowering for LiteRT" in capsys.readouterr().err
    assert main(["inspect", "step.onnx"]) == 0
    assert "frames that conv reads again" in capsys.readouterr().out
    Path("config.py").write_text(Path("config.py").read_text().replace("same_static", "same"))
    assert main(["export", "config.py", "--streaming", "-o", "no.pb", "++allow_mismatch", "['network']"]) == 2
    assert (capsys.readouterr().err, Path("no.pb").exists()) == (f"error: {refusal}", False)
