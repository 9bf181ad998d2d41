import ast
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.experiment import CONFIG, DEV_LENGTHS, write_experiment, write_hdf
from tests.networks import EXTERN_DATA, classifier, sequences
from tflayers.cli.main import main, train_main
from tflayers.datasets import HDFDataset
from tflayers.runtime.checkpoint_reader import CheckpointReader

DECODER = """
network["beam"] = {"class": "rec", "from": "output", "target": "classes", "only_on_search": True, "unit": {
    "output": {"class": "choice", "from": "data:source", "target": "classes", "beam_size": 2}}}
network["decision"] = {"class": "decide", "from": "beam", "only_on_search": True}
other = {"class": "HDFDataset", "files": ["dev.hdf"]}
"""


@pytest.fixture(scope="module")
def trained_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_experiment(folder)
    (folder / "config.py").write_text(CONFIG + DECODER)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        # The last epoch is spoilt, so that the best is not the last.
        return folder, tflayers.train("config.py", num_epochs=3, learning_rates={3: 50}, log=["stdout", "logs/$date"])


@pytest.fixture
def run(trained_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained_folder[0], tmp_path / "copy"))
    return trained_folder[1]


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", "config.py", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_from_python(run):
    assert (run.best_epoch, run.checkpoint, list(run.scores)) == (2, "out/net.002", [1, 2, 3])
    np.testing.assert_array_equal(run.load().get_params()["hidden/W"], CheckpointReader("out/net.002").read("hidden/W"))
    (log,) = Path("logs").iterdir()
    assert re.fullmatch(r"\d{4}(-\d\d){5}", log.name)
    assert "epoch 3/3: train_score" in log.read_text()


def test_a_run_from_settings_starts_from_an_imported_model(run):
    settings = {"network": classifier(), "extern_data": EXTERN_DATA, "model": "tuned", "num_epochs": 1}
    data = {"class": "HDFDataset", "files": ["dev.hdf"]}
    tuned = tflayers.train(settings, train=data, learning_rate=0, import_model_train_epoch1="out/net.001")
    np.testing.assert_array_equal(tuned.load().get_params()["output/W"], run.load(1).get_params()["output/W"])
    with pytest.raises(tflayers.Error, match="a config's path or a dict"):
        tflayers.train(3)


def test_average(run, capsys):
    for arguments, epochs in ((["--best", "2"], "12"), (["--epochs", "1,3"], "13"), (["--epochs", "1-2", "3"], "123")):
        assert main(["average", "config.py", "-o", "out/mean", *arguments]) == 0
        mean, parts = CheckpointReader("out/mean"), [CheckpointReader(f"out/net.00{epoch}") for epoch in epochs]
        for name in run.load().plan.params:
            np.testing.assert_allclose(mean.read(name), np.mean([one.read(name) for one in parts], 0), rtol=1e-5)
        assert mean.read("global_step") == parts[-1].read("global_step")
    assert main(["average", "config.py", "-o", "same", "--epochs", "1"]) == 0
    scores = evaluated(capsys, "--checkpoint", "same.index")
    assert (scores["checkpoint"], scores["dev_score"]) == ("same", pytest.approx(run.scores[1]["dev_score"]))


@pytest.mark.parametrize(
    ("arguments", "epoch"),
    [
        ("++load_epoch 1", 1),
        ("++epoch 3", 3),
        ("++load out/net.003", 3),
        ("++load out/net ++load_epoch 1", 1),
        ("++preload_from_files {'a':{'filename':'out/net.001'}} ++model nothing", 1),
        ("++preload_from_files {'a':{'filename':'out/net.001'}}", 1),
    ],
)
def test_settings_that_choose_the_parameters(run, capsys, arguments, epoch):
    assert evaluated(capsys, *arguments.split())["dev_score"] == pytest.approx(run.scores[epoch]["dev_score"])


def test_a_training_configs_load_and_loop_variable_do_not_choose(run, capsys):
    Path("more.py").write_text("load = 'out/net.001'\nfor epoch in (1, 3): pass")
    assert main(["eval", "config.py", "more.py"]) == 0
    assert capsys.readouterr().out.startswith("epoch 2:")


def test_the_task_eval(run):
    assert train_main("config.py ++task eval ++load_epoch 1 ++eval_output_file s ++calculate_exp_loss 1".split()) == 0
    written, score = ast.literal_eval(Path("s").read_text())["dev"], run.scores[1]["dev_score"]
    assert written["score"] == pytest.approx({"cost:output": score, "cost:output:exp": np.exp(score)})
    assert written["error"] == pytest.approx({"error:output": run.scores[1]["dev_error"]})


def test_the_task_forward(run, capsys):
    arguments = "config.py --task forward ++forward_data config:other ++forward_output_layer hidden".split()
    assert train_main(arguments) == 0
    (want,) = run.load().run(sequences(DEV_LENGTHS, seed=1)[:1], ["hidden"])
    np.testing.assert_allclose(HDFDataset("dump-fwd-epoch-2.hdf")[0]["data"], want["hidden"], rtol=1e-5)
    assert train_main(arguments) == 2
    assert "forward_override_hdf_output" in capsys.readouterr().err


def test_the_task_search(run):
    def searched(layer, form):
        settings = f"++search_output_layer {layer} ++search_output_file found ++search_output_file_format {form}"
        assert train_main(f"config.py ++task search ++search_data config:dev {settings}".split()) == 0
        return Path("found").read_text()

    outputs = run.load().run(sequences(DEV_LENGTHS, seed=1))
    best = [" ".join(map(str, one["output"].argmax(1))) for one in outputs]
    assert searched("beam", "txt").splitlines() == best
    assert list(ast.literal_eval(searched("decision", "py")).values()) == best
    first, second = ast.literal_eval(searched("beam", "py"))["utt-0"]
    assert (first[1], first[0] > second[0]) == (best[0], True)


def test_dump_needs_no_network_and_forward_no_file(run, capsys):
    Path("data.py").write_text("train = {'class': 'HDFDataset', 'files': ['dev.hdf']}")
    assert main(["dump", "data.py", "-o", "copy.hdf"]) == 0
    assert len(HDFDataset("copy.hdf")) == len(DEV_LENGTHS)
    Path("more.py").write_text("def forward_callback(seq_tag, outputs): print(seq_tag, *sorted(outputs))")
    assert main("forward config.py more.py --layer hidden --layer output".split()) == 0
    assert "utt-4 hidden output" in capsys.readouterr().out


def test_align(run):
    network = "network | {'output': {'class': 'softmax', 'from': 'hidden', 'loss': 'ctc'}}"
    data = "{'class': 'HDFDataset', 'files': ['short.hdf']}"
    write_hdf("short.hdf", [{"data": np.ones((4, 3), np.float32), "classes": [2, 1]}])
    settings = ["++network", network, "++train", data, "++dev", data, "++model", "ctc", "++num_epochs", "1"]
    Path("config.py").write_text(CONFIG)
    assert train_main(["config.py", *settings]) == main(["align", "config.py", "-o", "paths.hdf", *settings]) == 0
    path = HDFDataset("paths.hdf")[0]["data"].tolist()
    assert (len(path), [label for label in dict.fromkeys(path) if label != 4]) == (4, [2, 1])


def test_workers_get_the_same_arguments(run, monkeypatch):
    calls = []
    monkeypatch.setattr("tflayers.cli.train.launch", lambda *arguments: calls.append(arguments) or 7)
    assert train_main("--workers 2 config.py ++num_epochs 3".split()) == 7
    ((count, arguments),) = calls
    assert (count, train_main(arguments)) == (2, 0)


def test_report_needs_no_tensorflow(run):
    script = "import sys; sys.modules['tensorflow'] = None; import tflayers.__main__"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", script, "report", "config.py", "-o", "r.html"], env=environment, check=True)
    page = Path("r.html").read_text(encoding="utf-8")
    assert f"dev, epoch 2: {run.scores[2]['dev_score']:.4g}" in page
    assert "Gradient norm, step 1" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("average config.py -o out/net.004", "is a file of the model"),
        ("average config.py -o out", "must end in a name"),
        ("average config.py -o mean --best 4", "only scored checkpoints are of the epochs 1, 2, 3"),
        ("average config.py -o mean --best 0", "'--best' must be a whole number from 1"),
        ("average config.py -o mean --epochs 2-4", "no checkpoint of epoch 4"),
        ("average config.py -o mean ++model none", "Run tf-train first"),
        ("eval config.py --checkpoint mean", "there is no checkpoint mean"),
        (
            "eval config.py ++model no "
            "++preload_from_files {'a':{'filename':'out/net.001','ignore_params':['output/b']}}",
            "does not give 'output/b'",
        ),
        ("export config.py --checkpoint out/net.001 ++model no -o out/net.001.index", "a file of the checkpoint"),
        ("report config.py -o out/net.log.jsonl", "is a file of the model"),
        ("forward config.py", "-o, or the config a forward_callback"),
        ("forward config.py -o x --layer hidden --layer output", "takes one --layer"),
        ("check config.py ++learning_rate_control newbob ++learning_rate_control_error_measure x", "the score 'x'"),
        ("config.py ++task compute_priors", "'task' is 'compute_priors', which is not supported"),
        ("config.py ++task eval --workers 2", "--workers is for training"),
        ("config.py ++task forward ++output_file dev.hdf", "is a file of the dataset"),
        ("config.py ++task search ++search_data deev", "Did you mean 'dev'?"),
        ("config.py ++task search ++search_data config:nothing", "setting 'search_data'.*NameError"),
        ("config.py ++model new ++chunking {'dta':2}", "'chunking' is for the key 'dta'"),
        ("config.py ++load_epoch 1", "training continues after the last checkpoint"),
        ("config.py ++log config.py", "setting 'log': config.py is the config"),
    ],
)
def test_mistakes(run, capsys, arguments, message):
    assert (train_main if arguments.startswith("config.py") else main)(arguments.split()) == 2
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


def test_check_lists_what_only_a_run_would_refuse_with_the_rest(experiment, capsys):
    def checked(more):
        Path("config.py").write_text(CONFIG + "task = 'compute_priors'\n" + more)
        return main(["check", "config.py"]), capsys.readouterr().err

    status, message = checked("")
    assert (status, message.startswith("warning: config.py: the setting 'task'")) == (0, True)
    more = """
window, log, dynamic_learning_rate = 3, "|mail", lambda step: 1
learning_rate_control, learning_rate_control_error_measure = "newbob", "dev_bleu"
preload_from_files = {"lm": "lm.001"}
"""
    status, message = checked(more)
    assert (status, message.splitlines()[0]) == (2, "error: config.py: 6 problems:")
    assert all(word in message for word in ("compute_priors", "'window'", "|mail", "'step'", "dev_bleu", "entry 'lm'"))
    assert "6 problems" in checked(more + "network['output']['class'] = 'kenlm'")[1]  # without a plan, no measures


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_the_output_does_not_stop_training(experiment, monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert train_main(["config.py"]) == 2
    assert capsys.readouterr().err == "error: the output cannot be written: No space left on device\n"
    assert os.path.exists("out/net.002.index")
