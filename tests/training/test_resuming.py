import errno
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from tests.experiment import CONFIG, write_experiment
from tests.training.runs import ENVIRONMENT, TF_TRAIN, checkpoints, logged, scores, stored
from tflayers.cli.main import train_main
from tflayers.training import train_loop
from tflayers.training.resuming import EpochPosition
from tflayers.training.trainer import Trainer

SAMPLES = Path(__file__).parents[1] / "samples"
# Every kind of state at once. An epoch has 10 batches, so gradients are accumulated across its end.
STATEFUL = """
max_seqs = 4
num_epochs = 3
accum_grad_multiple_step = 3
gradient_noise = 0.1
learning_rate_control = "newbob"
newbob_relative_error_threshold = -0.9
learning_rate_file = "out/rates"

def dynamic_learning_rate(*, learning_rate, epoch_continuous, global_train_step, **others):
    return learning_rate / (1 + epoch_continuous + global_train_step / 100)
"""


def ending(folder="out"):
    """All that must not depend on whether a run was broken."""
    steps = [(line["kind"], line["step"], line["values"].get("score")) for line in logged(f"{folder}/net")]
    rates = Path(folder, "rates").read_text()
    return stored(f"{folder}/net.003"), scores(f"{folder}/net"), rates, steps, sorted(os.listdir(folder))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A whole run's ending, and its folder as a kill would leave it just before each file gets its name."""
    home, moments, replace = tmp_path_factory.mktemp("unbroken"), {}, os.replace
    write_experiment(home)
    (home / "config.py").write_text(CONFIG + STATEFUL)

    def copy_and_replace(old, new):
        name = os.path.basename(new)
        name += f" {sum(one.startswith(name) for one in moments) + 1}"
        moments[name] = shutil.copytree("out", home / name)
        replace(old, new)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(os, "replace", copy_and_replace)
        assert train_main(["config.py", "++save_interval_seconds", "1e-9"]) == 0
    return ending(home / "out"), moments


@pytest.fixture
def stateful(experiment):
    Path("config.py").write_text(CONFIG + STATEFUL)


def signalled(monkeypatch, number=None, at=None):
    """Sends the signal during the step `at`. Returns a list that gets each step's epoch and sequences."""
    seen, step = [], Trainer.step_on_devices

    def watched(trainer, batches, filler):
        seen.append((trainer.epoch, [batches[0].name_of(row) for row in range(batches[0].size)]))
        if trainer.steps_done + 1 == at:
            signal.raise_signal(number)
        return step(trainer, batches, filler)

    monkeypatch.setattr(Trainer, "step_on_devices", watched)
    return seen


@pytest.mark.parametrize(
    ("moment", "message"),
    [
        ("net.partial.002.000005.index 1", "Resuming epoch 2 after 4 batches"),
        ("net.002.index 1", "Resuming epoch 2 after 9 batches"),
        ("net.scores.json 4", "Resuming after epoch 2"),
        ("rates 3", "Nothing to do"),
    ],
)
def test_a_run_killed_while_it_writes_ends_the_same(unbroken, stateful, capsys, moment, message):
    want, moments = unbroken
    shutil.copytree(moments[moment], "out")
    assert train_main(["config.py"]) == 0
    assert message in capsys.readouterr().out
    assert ending() == want
    assert [epoch["learning_rate"] for epoch in scores().values()] == [0.03, 0.03, 0.015]


def test_a_second_run_is_refused_and_a_killed_one_leaves_no_lock(unbroken, stateful, capsys):
    pause = "    if global_train_step == 14: print('waiting', flush=True); input()\n    return "
    Path("pausing.py").write_text(CONFIG + STATEFUL.replace("    return ", pause))
    command = [*TF_TRAIN, "pausing.py", "++save_interval_seconds", "1e-9"]
    with subprocess.Popen(command, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as first:
        try:
            assert "waiting\n" in iter(first.stdout.readline, "")
            assert train_main(["config.py"]) == 2
            assert re.search(f"another run .process {first.pid} .*'model'", capsys.readouterr().err)
            assert train_main(["config.py", "++model", "other"]) == 2
            assert "another 'learning_rate_file'" in capsys.readouterr().err
        finally:
            first.kill()
    assert train_main(["config.py"]) == 0
    assert ending() == unbroken[0]


def test_signals_stop_after_the_step_and_only_that_epoch_skips_batches(unbroken, stateful, monkeypatch, capsys):
    handlers = list(map(signal.getsignal, (signal.SIGTERM, signal.SIGINT)))
    with monkeypatch.context() as patch:
        first = signalled(patch, signal.SIGTERM, 3)
        with pytest.raises(SystemExit, match="143"):
            train_main(["config.py"])
    assert "Stopped by SIGTERM after 3 batches of epoch 1" in capsys.readouterr().out
    assert checkpoints() == ["net.partial.001.000003"]
    second = signalled(monkeypatch, signal.SIGINT, 30)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    try:
        assert train_main(["config.py"]) == 130
    finally:
        signal.signal(signal.SIGINT, previous)
    assert [epoch for epoch, _ in second] == [1] * 7 + [2] * 10 + [3] * 10
    for epoch in (1, 2, 3):
        names = [name for number, batch in first + second if number == epoch for name in batch]
        assert len(names) == len(set(names)) == 40
    assert train_main(["config.py"]) == 0
    assert ending() == unbroken[0]
    assert list(map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))) == handlers


def test_a_state_that_is_kept_over_the_epoch_resumes_too(stateful, monkeypatch):
    kept = {"class": "rec", "from": "data", "unit": "gru", "n_out": 4, "initial_state": "keep_over_epoch_no_init"}
    Path("config.py").write_text(f"{CONFIG}network['hidden'] = {kept}\ndev = None\nnum_epochs = 1")
    assert train_main(["config.py", "++model", "whole/net"]) == 0
    with monkeypatch.context() as patch:
        signalled(patch, signal.SIGTERM, 3)
        with pytest.raises(SystemExit, match="143"):
            train_main(["config.py"])
    assert train_main(["config.py"]) == 0
    whole, resumed = stored("whole/net.001"), stored("out/net.001")
    assert whole["tflayers/optimizer/carried/hidden/h"] == resumed["tflayers/optimizer/carried/hidden/h"] != []
    assert whole["output/W"] == resumed["output/W"]


def test_other_batches_make_the_epoch_read_its_data_again(unbroken, stateful, monkeypatch, capsys):
    shutil.copytree(unbroken[1]["net.003.index 1"], "out")
    seen = signalled(monkeypatch)
    assert train_main(["config.py", "++max_seqs", "2"]) == 0
    assert "max_seqs has changed, so epoch 3 reads its data from the start" in capsys.readouterr().err
    assert len({name for _, batch in seen for name in batch}) == 40


def test_a_full_disk_loses_nothing(unbroken, stateful, capsys):
    resource = pytest.importorskip("resource")
    shutil.copytree(unbroken[1]["net.003.index 1"], "out")
    before, limits = checkpoints(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("out/net.003.data-00000-of-00001") - 1, limits[1]))
    try:
        status = train_main(["config.py"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, checkpoints()) == (2, before)
    assert re.search(
        r"net.003 cannot be written: File too large. The last checkpoint, out/net.partial.003.000009, is whole",
        capsys.readouterr().err,
    )
    assert train_main(["config.py"]) == 0
    assert ending()[:3] == unbroken[0][:3]


def test_scores_that_cannot_be_written_name_the_checkpoint(unbroken, stateful, monkeypatch, capsys):
    def refuse(old, new):
        raise OSError(errno.ENOSPC, "No space left on device")

    shutil.copytree(unbroken[1]["rates 3"], "out")
    monkeypatch.setattr(os, "replace", refuse)
    assert train_main(["config.py"]) == 2
    assert re.search("rates cannot be written: .* The last checkpoint, out/net.003, is whole", capsys.readouterr().err)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
@pytest.mark.parametrize("spoil", [flip_a_bit, lambda path: os.truncate(path, 0)])
def test_a_damaged_checkpoint_names_the_one_before(unbroken, stateful, capsys, spoil, suffix):
    shutil.copytree(unbroken[1]["net.003.index 1"], "out")
    before = checkpoints()
    spoil(Path(f"out/net.partial.003.000009.{suffix}"))
    assert (train_main(["config.py"]), checkpoints()) == (2, before)
    assert re.fullmatch(
        r"error: .*partial.003.000009 is damaged.* continues from out/net.partial.003.000008.\n",
        capsys.readouterr().err,
    )


def test_a_checkpoint_that_does_not_fit_lists_both_sides(unbroken, stateful, capsys):
    shutil.copytree(unbroken[1]["net.003.index 1"], "out")
    Path("config.py").write_text((CONFIG + STATEFUL).replace("'hidden'", "'inner'"))
    assert train_main(["config.py", "++allow_mismatch", "['network']"]) == 2
    message = capsys.readouterr().err
    assert "'inner/W' is missing there, and (3, 3, 4) in the network" in message
    assert "'hidden/W' is (3, 3, 4) there, and not in the network" in message


def test_a_partial_checkpoint_of_version_1_still_resumes(stateful, monkeypatch):
    shutil.copytree(SAMPLES / "partial_v1", "out")
    seen = signalled(monkeypatch)
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    end = stored("out/net.001")
    assert (len(seen), end["global_step"], end["tflayers/optimizer/updates"]) == (6, 10, 3)


def test_save_interval_keeps_the_multiples_and_what_a_run_ended_with(experiment):
    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    assert train_main(["config.py", "++num_epochs", "7", "++save_interval", "3"]) == 0
    assert checkpoints() == ["net.001", "net.003", "net.006", "net.007"]
    assert list(scores()) == list("1234567")


def test_start_epoch_and_load(experiment, capsys):
    assert train_main(["config.py", "++start_epoch", "1", "++start_batch", "0"]) == 0
    branch = ["config.py", "++model", "branch/net", "++load", "out/net.001"]
    assert train_main([*branch, "++start_epoch", "1"]) == 2
    assert "use 'import_model_train_epoch1'" in capsys.readouterr().err
    assert train_main([*branch, "++start_epoch", "2"]) == 0
    assert stored("branch/net.002") == stored("out/net.002")
    assert train_main(["config.py", "++start_epoch", "5", "++num_epochs", "6"]) == 2
    assert "needs the checkpoint out/net.004" in capsys.readouterr().err
    assert train_main(["config.py", "++start_batch", "5"]) == 2
    assert "'start_batch' must be" in capsys.readouterr().err


STAGES = """
import copy

max_seqs = 4
num_epochs = 3
accum_grad_multiple_step = 3

def construct(idx, net_dict):
    if idx < 2:
        net_dict = copy.deepcopy(net_dict)
        net_dict["hidden"] |= {"n_out": 2, "dropout": 0.1 * idx}
        net_dict["#config"] = {"chunking": "4:4"} if idx else {}
        return net_dict

pretrain = {"construction_algo": construct, "copy_param_mode": "subset"}
"""


def test_stages_resume_exactly_and_keep_the_optimizer_while_the_parameters_stay(experiment, monkeypatch):
    Path("config.py").write_text(CONFIG + STAGES)
    assert train_main(["config.py", "++model", "straight/net"]) == 0
    first, second, last = (stored(f"straight/net.pretrain.00{epoch}") for epoch in (1, 2, 3))
    assert [len(one["hidden/bias"]) for one in (first, second, last)] == [2, 2, 4]
    updates = [one["tflayers/optimizer/updates"] for one in (first, second, last)]
    assert (updates, last["global_step"]) == ([3, second["global_step"] // 3, 3], second["global_step"] + 10)

    assert train_main(["config.py", "++num_epochs", "1"]) == 0
    signalled(monkeypatch, signal.SIGTERM, 13)
    with pytest.raises(SystemExit):
        train_main(["config.py"])
    assert train_main(["config.py", "++num_epochs", "2"]) == 0
    assert train_main(["config.py"]) == 0
    assert (stored("out/net.pretrain.003"), scores()) == (last, scores("straight/net"))


OWN_NOISE = """
import tensorflow as tf
from tflayers.layers import Layer

class Shaking(Layer, name="shaking"):
    def infer(self, ctx, x):
        return x

    def build(self, ctx, x):
        return x.tensor + tf.random.normal(tf.shape(x.tensor)) if ctx.training else x.tensor

network["shaken"] = {"class": "shaking", "from": "data"}
network["hidden"]["from"] = "shaken"
"""


def test_the_noise_of_a_users_layer_resumes_and_a_stop_while_scoring_is_told(experiment, monkeypatch, capsys):
    Path("config.py").write_text(CONFIG + OWN_NOISE)
    assert train_main(["config.py", "++model", "straight/net"]) == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(train_loop, "score_dataset", lambda *_: signal.raise_signal(signal.SIGTERM))
        train_main(["config.py"])
    assert "Stopped while scoring epoch 1" in capsys.readouterr().out
    assert train_main(["config.py"]) == 0
    assert (stored("out/net.002"), scores()) == (stored("straight/net.002"), scores("straight/net"))


def test_options_that_a_position_does_not_know_do_not_count_as_changed():
    position = EpochPosition(1, batching={"old": "1", "same": "2", "changed": "3"})
    assert position.changed({"new": "0", "same": "2", "changed": "4"}) == ["changed"]
