import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.experiment import CONFIG, DEV_LENGTHS, write_experiment
from tests.networks import sequences
from tflayers.checkpoints.io import load_network
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config
from tflayers.datasets import HDFDataset

DEV = sequences(DEV_LENGTHS, seed=1)
MORE_LAYERS = """
network["best"] = {"class": "reduce", "from": "output", "mode": "argmax", "axes": "F"}
network["mean"] = {"class": "reduce", "from": "output", "mode": "mean", "axes": "T"}
network["frames"] = {"class": "length", "from": "data"}
network["windows"] = {"class": "window", "from": "data", "window_size": 2}
"""


@pytest.fixture(scope="module")
def trained_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_experiment(folder)
    (folder / "config.py").write_text(CONFIG + MORE_LAYERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        # The last epoch is spoilt, so that the best is not the last.
        assert train_main(["config.py", "++num_epochs", "3", "++learning_rates", "{3: 50}"]) == 0
    return folder


@pytest.fixture
def best(trained_folder, monkeypatch):
    monkeypatch.chdir(trained_folder)
    return load_network(load_config("config.py"), "out/net.002")


def test_check_prints_a_table_without_tensorflow(experiment):
    script = "import sys; sys.modules['tensorflow'] = None; import tflayers.__main__"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, "-c", script, "check", "config.py"], capture_output=True, text=True, env=environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    rows = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "output softmax [batch, data:time, 4] 20 W (4, 4), b (4,)" in rows
    assert "2 layers, 76 parameters (68 trainable)" in rows


@pytest.mark.parametrize("command", ["main(['check', 'config.py'])", "train_main(['config.py'])"])
def test_a_kept_state_on_several_devices_is_refused_without_tensorflow(experiment, command):
    kept = {"class": "rec", "from": "data", "unit": "gru", "n_out": 4, "initial_state": "keep_over_epoch"}
    with open("config.py", "a") as file:
        file.write(f"\nnum_devices = 2\nnetwork['kept'] = {kept}\nnetwork['output']['from'] = 'kept'\n")
    script = (
        f"import sys; sys.modules['tensorflow'] = None; from tflayers.cli.main import main, train_main; exit({command})"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert done.returncode == 2
    assert "layer 'kept' (rec): option 'initial_state'" in done.stderr and "without 'num_devices'" in done.stderr


def test_eval_scores_the_best_epoch(best, capsys):
    assert main(["eval", "config.py", "--json"]) == 0
    probabilities = np.concatenate([result["output"] for result in best.run(DEV)])
    labels = np.concatenate([seq["classes"] for seq in DEV])
    score, error = (
        -np.log(probabilities[np.arange(len(labels)), labels]).mean(),
        (probabilities.argmax(1) != labels).mean(),
    )
    assert json.loads(capsys.readouterr().out) == pytest.approx(
        {"epoch": 2, "dev_score": score, "dev_error": error}, rel=1e-5
    )
    assert main(["eval", "config.py", "--epoch", "1", "--dataset", "train"]) == 0
    assert capsys.readouterr().out.startswith("epoch 1: train_score")


def test_several_losses_get_scores_of_their_own(best, capsys):
    network = "network | {'aux': {'class': 'copy', 'from': 'output', 'loss': 'as_is', 'loss_scale': 0.5}}"
    assert main(["eval", "config.py", "--json", "++network", network]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["dev_score_aux"] == pytest.approx(1)
    assert scores["dev_score"] == pytest.approx(scores["dev_score_output"] + 0.5)
    assert scores["dev_error"] == scores["dev_error_output"]


@pytest.mark.parametrize("layer", ["output", "best", "mean", "frames", "windows"])
def test_forward_keeps_tags_and_order(best, tmp_path, layer):
    assert (
        main(["forward", "config.py", "-o", str(tmp_path / "new" / "out.hdf"), "--layer", layer, "++max_seqs", "2"])
        == 0
    )
    written = HDFDataset(tmp_path / "new" / "out.hdf")
    assert [written.tag(index) for index in range(len(written))] == [f"utt-{index}" for index in range(len(DEV))]
    for got, want in zip(written, best.run(DEV, [layer]), strict=True):
        np.testing.assert_allclose(got["data"].reshape(want[layer].shape), want[layer], rtol=1e-5)


@pytest.mark.parametrize(("dev", "compared_on"), [("dev", "on dev"), ("dev | {'files': ['gone.hdf']}", "on random")])
def test_export_equals_the_best_epoch(best, tmp_path, capsys, dev, compared_on):
    assert main(["export", "config.py", "-o", str(tmp_path / "model.pb"), "++dev", dev]) == 0
    assert compared_on in capsys.readouterr().out
    for got, want in zip(tflayers.load_frozen(tmp_path / "model.pb").run(DEV), best.run(DEV), strict=True):
        np.testing.assert_allclose(got["output"], want["output"], rtol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval config.py --epoch 7", "no checkpoint of epoch 7 at out/net. The epochs are 1, 2, 3."),
        ("eval config.py ++model other", "Run tf-train first"),
        ("eval config.py --dataset deev", "Did you mean 'dev'?"),
        ("forward config.py -o x.hdf --layer outpt", "Did you mean 'output'?"),
        ("forward config.py -o dev.hdf", "is a file of the dataset"),
        ("forward config.py -o train.hdf", "is a file of the dataset 'train'"),
        ("export config.py -o ./out/net.002.data-00000-of-00001", "is a file of the model"),
        ("export config.py -o config.py", "is the config"),
        ("eval config.py ++model out/", "must end in a name"),
        ("export config.py -o out", "out cannot be written"),
        ("export config.py -o config.py/model.pb", "cannot be written"),
        ("check config.py ++num_epochs", "++num_epochs needs a value"),
        ("check missing.py", "missing.py: the config cannot be read"),
    ],
)
def test_mistakes_end_with_one_line_and_status_2(best, capsys, arguments, message):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_check_loads_nothing_that_runs_a_network():
    script = "import sys; from tflayers.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    recipe = Path(__file__).parents[2] / "network_defs" / "digits.py"
    loaded = subprocess.run([sys.executable, "-c", script, "check", recipe], capture_output=True, text=True).stdout
    assert "tflayers.cli.check" in loaded
    assert not re.search(r"\b(tensorflow|tflayers\.(runtime|export|frontend))\b", loaded)
