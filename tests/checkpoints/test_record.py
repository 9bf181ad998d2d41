"""A checkpoint says what it is, and every command compares."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tests.frontend.test_configs import CONFIG as MODULES
from tests.networks import EXTERN_DATA, classifier, sequences
from tests.training.runs import ENVIRONMENT, checkpoints, scores, stored
from tflayers.checkpoints.io import save_arrays
from tflayers.checkpoints.record import ModelRecord, read_record
from tflayers.cli.main import main, train_main
from tflayers.config.loading import load_config
from tflayers.datasets.description import DataDescription
from tflayers.training.signals import Terminated

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT_CONFIG = """
behavior_version = 24
words = {"vocab_file": "words"}
extern_data = {"data": {"dim": 4, "sparse": True}, "delayed": {"dim": 4, "sparse": True}}
network = {
    "hidden": {"class": "linear", "from": "data:delayed", "n_out": 3, "activation": "relu"},
    "output": {"class": "softmax", "from": "hidden", "loss": "ce", "target": "data"},
}
train = {"class": "LmDataset", "corpus_file": "text", "orth_vocab": words, "add_delayed_seq_data": True}
train["delayed_seq_data_start_symbol"] = "<s>"
dev = dict(train)
learning_rate, num_epochs, model = 0.1, 2, "out/net"
"""
STOPS_ONCE = """
import os, signal
def dynamic_learning_rate(**_):
    if os.path.exists("stop"):
        os.remove("stop")
        os.kill(os.getpid(), signal.SIGTERM)
    return 1e-6
"""
COMMANDS = [
    ["eval"],
    ["forward", "-o", "out.hdf"],
    ["export", "-o", "model.pb"],
    ["average", "-o", "mean"],
    ["eval", "--checkpoint", "out/net.001"],
]


@pytest.fixture(scope="module")
def text_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    for name, text in {"config.py": TEXT_CONFIG, "text": "a b c\nb b\n", "words": "<s>\na\nb\nc\n"}.items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert train_main(["config.py"]) == 0
    return folder


@pytest.fixture
def trained(text_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(text_folder, tmp_path / "run"))


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("words", "a\nb", "b\na"), "the vocabulary of 'data' has 'b' as label 1, in place of 'a'"),
        (("config.py", "relu", "tanh"), "layer 'hidden': the option 'activation' was 'relu' and is 'tanh'"),
        (("config.py", "dev = dict(train)", "dev = dict(train)\nwords['seq_postfix'] = [1]"), "after each text"),
        (("config.py", "= 24", "= 23"), "it was trained with behavior_version=24, not 23"),
    ],
)
def test_every_command_stops_at_a_difference(trained, capsys, change, message):
    edit(*change)
    for name, *arguments in COMMANDS:
        assert main([name, "config.py", *arguments]) == 2
        assert message in capsys.readouterr().err
    for arguments in ([], ["++num_epochs", "3"], ["++task", "eval"], ["++model", "new/net", "++load", "out/net.002"]):
        assert train_main(["config.py", *arguments]) == 2
        assert message in capsys.readouterr().err
    assert sorted(scores()) == ["1", "2"]


def test_the_difference_shows_before_tensorflow_loads(trained):
    edit("config.py", "relu", "tanh")
    script = "import sys; sys.modules['tensorflow'] = None; import tflayers.__main__"
    done = subprocess.run([sys.executable, "-c", script, "eval", "config.py"], capture_output=True, env=ENVIRONMENT)
    assert done.returncode == 2 and b"allow_mismatch = ['hidden']" in done.stderr


def test_dropout_and_a_moved_file_pass(trained):
    Path("words").rename("moved")
    edit("config.py", '"words"}', '"moved"}')
    edit("config.py", '"from": "hidden"', '"from": "hidden", "dropout": 0.2')
    assert train_main(["config.py", "++num_epochs", "3"]) == 0


def test_a_deliberate_change_never_keeps_the_old_scores(trained, capsys):
    edit("config.py", "relu", "tanh")
    allowed = ["++allow_mismatch", "['hidden']"]
    assert main(["eval", "config.py", *allowed]) == 0
    assert train_main(["config.py", *allowed]) == 2
    assert "the recorded scores are those from before" in capsys.readouterr().err
    run = tflayers.train("config.py", allow_mismatch=["hidden"], num_epochs=3, learning_rate=50.0)
    assert run.scores[3]["dev_score"] > run.scores[2]["dev_score"] and run.best_epoch == 3
    assert main(["eval", "config.py"]) == 0
    assert main(["eval", "config.py", "--epoch", "2"]) == 2


def test_allowing_one_change_allows_no_other(trained, capsys):
    edit("config.py", "relu", "tanh")
    edit("words", "a\nb", "b\na")
    assert main(["eval", "config.py", "++allow_mismatch", "['network']"]) == 2
    assert "vocabulary" in (said := capsys.readouterr().err) and "hidden" not in said


def test_a_preloaded_model_must_have_its_labels_in_the_same_order(trained, capsys):
    edit("words", "a\nb", "b\na")
    assert train_main(["config.py", "++model", "new/net", "++import_model_train_epoch1", "out/net.002"]) == 2
    assert "was trained with the labels of 'data' in another order" in capsys.readouterr().err


def test_averages_and_exports_carry_it(trained):
    assert main(["average", "config.py", "-o", "mean"]) == 0
    record = read_record("out/net.002")
    assert read_record("mean") == record
    assert json.loads(bytes(stored("mean")["tflayers/record"])) == record.to_json()
    Path("words").unlink()  # the checkpoint knows its labels
    assert main(["export", "config.py", "-o", "model.pb"]) == 0
    model = tflayers.load_frozen("model.pb")
    assert model.description["record"] == record.to_json()
    assert model.text([1, 3]) == "a c"


def test_a_damaged_record_is_no_missing_one(trained, capsys):
    path = Path("out/net.002.data-00000-of-00001")
    path.write_bytes(path.read_bytes()[:40])
    assert train_main(["config.py", "++num_epochs", "3"]) == 2
    assert "is damaged" in (said := capsys.readouterr().err) and "continues from out/net.001" in said


def record_of(folder, text, *changes):
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (folder / "config.py").write_text(text)
    with (config := load_config(folder / "config.py")).active():
        return ModelRecord.of(config, DataDescription())


@pytest.mark.parametrize(
    "harmless",
    [
        (", 0.1))", ", 0.0))"),
        ("rf.log_softmax(logits,", "rf.log_softmax(2 * logits,"),
        ("def train_step", "def unused"),
        ('mark_as_loss("ctc")', 'mark_as_loss("renamed")'),
    ],
)
def test_modules_are_compared_whatever_their_steps(tmp_path, harmless):
    trained = record_of(tmp_path, MODULES)
    assert trained.differences(record_of(tmp_path, MODULES, harmless)) == {}
    (difference,) = trained.differences(record_of(tmp_path, MODULES, harmless, ("rf.relu", "rf.tanh"))).values()
    assert "was 'relu' and is 'tanh'" in difference


@pytest.mark.parametrize(
    "code",
    [
        'scale = 1.5\ndef f(source, self, **_): return source(0) * self.network.get_config().float("scale", 1)',
        "import types\nsizes = types.SimpleNamespace(scale=1.5)\ndef f(source, **_): return source(0) * sizes.scale",
        "class F:\n  def __init__(s, k): s.k = k\n  def __call__(s, source, **_): return source(0) * s.k\nf = F(1.5)",
        "import tensorflow as tf\n@tf.function\ndef g(x): return x * 1.5\ndef f(source, **_): return g(source(0))",
    ],
)
def test_a_value_that_a_function_reads_is_compared(tmp_path, code):
    text = f"{code}\nextern_data = {EXTERN_DATA}\nnetwork = dict(output={{'class': 'eval', 'from': 'data', 'eval': f}})"
    trained = record_of(tmp_path, text)
    assert trained.differences(record_of(tmp_path, f"# moved down\n{text}")) == {}
    assert list(trained.differences(record_of(tmp_path, text, ("1.5", "5.0")))) == ["output"]


def test_another_loss_never_keeps_the_old_scores(experiment, capsys):
    edit("config.py", "'loss': 'ce'", "'loss': 'mse', 'target': 'classes'")
    assert train_main(["config.py"]) == 0
    edit("config.py", "'mse'", "'ce'")
    assert train_main(["config.py"]) == 2
    run = tflayers.train("config.py", num_epochs=3)
    assert run.scores[3]["dev_score"] > run.scores[2]["dev_score"] and run.best_epoch == 3


def test_a_checkpoint_without_a_record_needs_its_version_said(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"network": classifier(), "extern_data": EXTERN_DATA, "train": sequences(), "learning_rate": 0.1}
    save_arrays("net.001", tflayers.compile(classifier(), EXTERN_DATA, behavior_version=0).get_params())
    with pytest.raises(tflayers.Error, match="pass behavior_version=0"):
        tflayers.train(**settings, model="net", num_epochs=2)
    tflayers.train(**settings, model="net", num_epochs=2, behavior_version=0)
    with pytest.raises(tflayers.Error, match="trained with behavior_version=0, not 24"):
        tflayers.train(**settings, model="net", num_epochs=3)


@pytest.mark.parametrize("name", ["dict", "modules"])
def test_the_samples_of_version_1_still_fit_their_configs(name, monkeypatch):
    monkeypatch.chdir(SAMPLES / "record_v1")
    record, config = read_record(f"{name}.001"), load_config(f"{name}.config")
    assert record.data.spellings["classes"].labels == ["</s>", "a", "b", " "]
    assert record.differences(ModelRecord.of(config, record.data)) == {}
    assert main(["eval", f"{name}.config", "++train", "None"]) == 0


@pytest.mark.parametrize("folder", ["thesis [2026]", "back\\slash", "caf\udce9"])
def test_any_legal_path_works(experiment, folder, capsys):
    edit("config.py", '"out/net"', ascii(f"{folder}/net [1]"))
    assert train_main(["config.py", "++num_epochs", "1"]) == train_main(["config.py"]) == 0
    for name, *arguments in (["eval"], ["forward", "-o", f"{folder}/out.hdf"], ["export", "-o", f"{folder}/model.pb"]):
        assert main([name, "config.py", *arguments]) == 0
    assert main(["export", "config.py", "-o", f"{folder}/saved", "--format", "saved-model"]) == 0
    assert capsys.readouterr().err == ""


def test_parameters_load_under_their_former_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unit = {
        "sum": {"class": "linear", "from": ["data:source", "prev:sum"], "n_out": 2, "initial_output": "var"},
        "output": {"class": "softmax", "from": "sum", "n_out": 4},
    }
    network = {"output": {"class": "rec", "from": "data", "unit": unit, "name_scope": "loop", "loss": "ce"}}
    former = {"sum/W": (5, 2), "sum/b": (2,), "sum/initial_output": (2,), "output/W": (2, 4), "output/b": (4,)}
    save_arrays("net.001", {f"loop/rec/{name}": np.full(shape, 0.5, np.float32) for name, shape in former.items()})
    settings = {"network": network, "extern_data": EXTERN_DATA, "train": sequences(), "behavior_version": 24}
    for start in (
        {"model": "net", "num_epochs": 2},
        {"model": "b", "num_epochs": 1, "import_model_train_epoch1": "net.001"},
    ):
        params = tflayers.train(**settings, **start, learning_rate=0).load().get_params()
        assert "loop/sum/init_sum_var" in params and all((array == 0.5).all() for array in params.values())


def test_a_deliberate_change_is_remembered_through_a_stop(experiment):
    assert train_main(["config.py"]) == 0
    edit("config.py", "tanh", "sigmoid")
    edit("config.py", "num_epochs = 2", f"num_epochs = 3\nallow_mismatch = ['hidden']\n{STOPS_ONCE}")
    Path("stop").touch()
    with pytest.raises(Terminated):
        train_main(["config.py"])
    run = tflayers.train("config.py")
    assert run.scores[3]["dev_score"] > run.scores[2]["dev_score"] and run.best_epoch == 3


def test_a_later_epochs_partial_checkpoint_is_never_trained_over(experiment, capsys):
    assert train_main(["config.py", "++model", "old/net"]) == 0
    edit("config.py", "num_epochs = 2", f"num_epochs = 3\n{STOPS_ONCE}")
    Path("stop").touch()
    with pytest.raises(Terminated):
        train_main(["config.py", "++load", "old/net.002"])
    (partial,) = checkpoints()
    assert train_main(["config.py"]) == 2
    assert partial in capsys.readouterr().err and checkpoints() == [partial]
