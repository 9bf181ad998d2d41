import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.experiment import CONFIG, write_hdf
from tests.networks import sequences
from tflayers.checkpoints import io as checkpoints
from tflayers.cli.main import main, train_main
from tflayers.lazy import tf
from tflayers.reporting import display
from tflayers.training import train_loop

SAMPLES = Path(__file__).parents[1] / "samples"


def stored(prefix):
    reader = tf.train.load_checkpoint(prefix)
    return {name: reader.get_tensor(name).tolist() for name in reader.get_variable_to_shape_map()}


def scores(model="out/net"):
    return json.loads(Path(f"{model}.scores.json").read_text())["epochs"]


def test_the_command_learns_quietly(experiment):
    script = "import sys; from tflayers.cli.main import train_main; sys.exit(train_main())"
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    environment["PYTHONPATH"] = str(Path(__file__).parents[2])
    done = subprocess.run(
        [sys.executable, "-c", script, "config.py", "++num_epochs", "2*3"],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(
        r"epoch 6/6: train_score .* dev_error 0\.\d+ \(0:00:\d\d elapsed, 0:00:00 remaining\)", done.stdout
    )
    assert "\r" not in done.stdout
    assert "\x1b" not in done.stdout
    assert scores()["6"]["dev_score"] < 0.8 * scores()["1"]["dev_score"]
    assert np.shape(stored("out/net.006")["hidden/W"]) == (3, 3, 4)


def test_resuming_is_exact(experiment, capsys):
    rates = ["++learning_rates", "[0.03, 0.02, 0.01]"]
    assert train_main(["config.py", "++num_epochs", "4", "++model", "straight", *rates]) == 0
    assert train_main(["config.py", *rates]) == 0
    assert train_main(["config.py", "++num_epochs", "4", *rates]) == 0
    assert "Resuming after epoch 2" in capsys.readouterr().out
    assert stored("out/net.004") == stored("straight.004")
    assert scores() == scores("straight")
    assert [epoch["learning_rate"] for epoch in scores().values()] == [0.03, 0.02, 0.01, 0.01]
    assert train_main(["config.py"]) == 0
    assert "Nothing to do" in capsys.readouterr().out


@pytest.mark.parametrize("moment", ["before the index is renamed", "before the scores"])
def test_death_while_saving_loses_no_earlier_epoch(experiment, monkeypatch, moment):
    assert train_main(["config.py", "++model", "straight"]) == 0
    assert train_main(["config.py", "++num_epochs", "1"]) == 0

    def die(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if moment == "before the scores":
            patch.setattr(train_loop, "score_dataset", die)
        else:
            patch.setattr(
                checkpoints, "commit", lambda old, new: die() if new.endswith("index") else os.replace(old, new)
            )
        assert train_main(["config.py"]) == 130
    Path("out/.net.002.unfinished.index").write_text("left by a killed process")
    assert train_main(["config.py"]) == 0
    assert stored("out/net.002") == stored("straight.002")
    assert scores() == scores("straight")


def test_a_non_finite_loss_names_the_batch_and_keeps_the_checkpoint(experiment, capsys):
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    before, seqs = stored("out/net.001"), sequences([4] * 30)
    seqs[17]["data"][2, 1] = np.nan
    write_hdf("train.hdf", seqs)
    assert train_main(["config.py"]) == 2
    assert re.search(
        "epoch 2: the loss is non-finite.*train.hdf.*'utt-17'.*out/net.001, is whole", capsys.readouterr().err
    )
    assert stored("out/net.001") == before
    assert not list(Path("out").glob("*002*"))
    assert train_main(["config.py", "++stop_on_nonfinite_train_score", "False"]) == 0
    assert "a batch is skipped" in capsys.readouterr().err


def test_infeasible_ctc_targets_are_counted(experiment, capsys):
    seqs = [{"data": np.ones((3, 3), np.float32), "classes": labels} for labels in ([0, 1], [0, 1, 1], [2, 2, 2, 2])]
    write_hdf("train.hdf", seqs)
    Path("config.py").write_text(CONFIG.replace("'ce'", "'ctc'"))
    assert train_main(["config.py", "++num_epochs", "1", "++dev", "train"]) == 0
    assert "2 infeasible CTC targets" in capsys.readouterr().err
    assert scores()["1"]["train_infeasible"] == scores()["1"]["dev_infeasible"] == 2


def changed(key, value):
    seqs = sequences([4, 4, 4])
    seqs[2][key] = np.array(value, seqs[2][key].dtype)
    return seqs


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.remove, ""),
        (lambda path: os.truncate(path, os.path.getsize(path) // 2), "truncated"),
        (lambda path: write_hdf(path, [{"data": np.ones((2, 5)), "classes": [0, 0]}]), "'utt-0'.*extern_data declares"),
        (lambda path: write_hdf(path, changed("classes", [0, 0, 9, 0])), "'utt-2'.*label 9"),
        (lambda path: write_hdf(path, changed("classes", [0, 0])), "'utt-2'.*'data'.* 4 frames.*'classes'.* 2"),
    ],
)
@pytest.mark.parametrize("path", ["train.hdf", "dev.hdf"])
def test_bad_data_names_the_file_and_the_sequence(experiment, capsys, path, spoil, message):
    spoil(path)
    assert train_main(["config.py"]) == 2
    assert re.fullmatch(f"error: .*{path}.*{message}.*\n", capsys.readouterr().err)


def test_checkpoints_that_cannot_be_used(experiment, capsys):
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    Path("wider.py").write_text(CONFIG.replace("'n_out': 4", "'n_out': 5"))
    assert train_main(["wider.py"]) == 2
    assert "layer 'hidden': its shape was (None, 4) and is (None, 5)" in capsys.readouterr().err
    assert train_main(["wider.py", "++allow_mismatch", "['network']"]) == 2
    assert "'hidden/W' is (3, 3, 4) there, and (3, 3, 5) in the network" in capsys.readouterr().err
    assert train_main(["config.py", "++optimizer", "{'class': 'sgd', 'momentum': 0.5}"]) == 0
    assert "no state for this optimizer" in capsys.readouterr().err
    for suffix in ("data-00000-of-00001", "index"):
        os.truncate(f"out/net.002.{suffix}", 20)
        assert train_main(["config.py", "++num_epochs", "3"]) == 2
        assert "the checkpoint out/net.002 is damaged" in capsys.readouterr().err


def test_version_1_files_still_resume(experiment, capsys):
    shutil.copytree(SAMPLES / "v1", "out")
    assert main(["eval", "config.py", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dev_score"] == pytest.approx(scores()["1"]["dev_score"], rel=1e-5)
    assert train_main(["config.py"]) == 0
    assert capsys.readouterr().err == ""
    assert stored("out/net.002")["tflayers/optimizer/updates"] > stored("out/net.001")["tflayers/optimizer/updates"] > 0


def test_newer_formats_are_refused(experiment, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        assert train_main(["config.py", "++num_epochs", "1"]) == 0
    assert train_main(["config.py"]) == 2
    assert "net.001 has format version 2" in capsys.readouterr().err
    Path("out/net.scores.json").write_text('{"format_version": 2}')
    assert train_main(["config.py"]) == 2
    assert "scores.json has format version 2" in capsys.readouterr().err


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_elapsed_and_remaining_time(monkeypatch, terminal):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(display, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    with display.Display(stream).fractions("epoch [1]") as report:
        report(0.25, "score 2")
    assert re.search(r"epoch \[1\].*25%.*elapsed.*remaining.*score 2", stream.getvalue())
    assert ("\x1b" in stream.getvalue()) == terminal


def test_infeasible_targets_do_not_lower_the_score(experiment, capsys):
    fitting, too_long = ({"data": np.ones((3, 3), np.float32), "classes": labels} for labels in ([0, 1], [2] * 18))
    write_hdf("dev.hdf", [fitting])
    write_hdf("both.hdf", [fitting, too_long])
    Path("config.py").write_text(CONFIG.replace("'ce'", "'ctc'") + "eval = dev | {'files': ['both.hdf']}")
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    assert scores()["1"]["eval_score"] == pytest.approx(scores()["1"]["dev_score"])
    assert scores()["1"]["eval_error"] > 0.7


def test_non_finite_scores_are_never_silent(experiment, capsys):
    write_hdf("dev.hdf", changed("data", np.full((4, 3), np.nan)))
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    printed = capsys.readouterr()
    assert "dev.hdf, sequence 'utt-2' (its input holds NaN or inf)" in printed.err
    assert "The last epoch is 1" in printed.out
    assert train_main(["config.py", "++train", "dev", "++stop_on_nonfinite_train_score", "False"]) == 2
