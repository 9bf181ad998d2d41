"""Several replicas. TensorFlow fixes its devices as it starts, so each case needs processes of its own."""

import functools
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.experiment import CONFIG, write_experiment, write_hdf
from tests.networks import classifier, sequences
from tests.training.runs import ENVIRONMENT, TF_TRAIN, checkpoints, logged, scores, stored
from tflayers import Error
from tflayers.cli.main import train_main
from tflayers.training.cluster import Cluster, expand_hosts, find_cluster
from tflayers.training.replicas import own_gpus

NETWORK = classifier(batch_norm=True, L2=0.1) | {
    "second": {"class": "softmax", "from": "hidden", "loss": "ce", "loss_opts": {"use_normalized_loss": True}},
    "watched": {"class": "softmax", "from": "hidden", "loss": "ce", "loss_scale": 0},
}
# Five batches of 2, 2, 2, 2 and 1 sequences, which two replicas join into 4, 4 and 1.
JOINED = f"""
network = {NETWORK}
train["seq_ordering"] = "default"
max_seqs = 2
num_epochs = 3
optimizer = {{"class": "sgd", "momentum": 0.5}}
accum_grad_multiple_step = 2
gradient_noise = 0.1
gradient_clip_global_norm = 10
save_interval_seconds = 1e-9
"""
KILLING = """
import json, os, pathlib, signal

if json.loads(os.environ.get("TF_CONFIG", "{}")).get("task", {}).get("index") == 1:
    pathlib.Path("victim").write_text(str(os.getpid()))

def dynamic_learning_rate(*, learning_rate, global_train_step, **others):
    if global_train_step == 5 and not os.path.exists("killed"):
        os.kill(int(pathlib.Path("victim").rename("killed").read_text()), signal.SIGKILL)
    return learning_rate
"""
# Workers bind to all interfaces, so they get a network that has none but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def write_joined(folder):
    write_experiment(folder)
    write_hdf(folder / "train.hdf", sequences([5, 2, 7, 1, 3, 8, 4, 4, 6]))
    (folder / "config.py").write_text(CONFIG + JOINED)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """The model of one process that takes the joined batches."""
    write_joined(home := tmp_path_factory.mktemp("single"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        assert train_main(["config.py", "++max_seqs", "4"]) == 0
    return f"{home}/out/net"


@pytest.fixture
def joined(tmp_path, monkeypatch):
    write_joined(tmp_path)
    monkeypatch.chdir(tmp_path)


@functools.cache
def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run(*command):
    return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)


def assert_equals(single):
    got, want = stored("out/net.003"), stored(f"{single}.003")
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=2e-5, rtol=1e-4, err_msg=name)
    assert scores() == {epoch: pytest.approx(values, rel=1e-5) for epoch, values in scores(single).items()}
    got, want = ([line["values"].get("gradient_norm", 0) for line in logged(model)] for model in ("out/net", single))
    assert max(want) > 10
    assert [norm for norm, line in zip(got, logged(), strict=True) if line["kind"] == "step"] == pytest.approx(
        [norm for norm, line in zip(want, logged(single), strict=True) if line["kind"] == "step"], rel=1e-4
    )


def test_two_devices_take_the_step_of_the_joined_batch(single, joined):
    done = run(*TF_TRAIN, "config.py", "++num_devices", "2", "++device", "cpu")
    assert done.returncode == 0, done.stderr
    assert "with 2 replicas" in done.stdout
    assert_equals(single)


def test_two_workers_do_too_and_resume_after_one_has_died(single, joined):
    if not can_isolate():
        pytest.skip("needs a network namespace with only loopback, which `unshare` and `ip` cannot make here")
    Path("config.py").write_text(CONFIG + JOINED + KILLING)
    command = [*ISOLATED, *TF_TRAIN, "config.py", "--workers", "2", "++device", "cpu"]
    broken = run(*command)
    assert broken.returncode == 2
    assert re.search("error: worker 1 was killed by signal 9.*the same command continues", broken.stderr)
    assert "Traceback" not in broken.stderr
    assert checkpoints() == ["net.001", "net.partial.002.000002"]
    resumed = run(*command)
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert resumed.stdout.count("Resuming epoch 2 after 2 batches") == 1
    assert_equals(single)


def tf_config(job, index, **jobs):
    return {"TF_CONFIG": json.dumps({"cluster": jobs, "task": {"type": job, "index": index}})}


SLURM = {
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "node[9-10],big",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
    "SLURM_JOB_ID": "751",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
}


@pytest.mark.parametrize(
    ("environment", "cluster"),
    [
        ({}, Cluster()),
        ({"TF_CONFIG": "{}", "SLURM_NTASKS": "4"}, Cluster()),
        (tf_config("worker", 1, worker=["a:1", "b:1"]) | SLURM, Cluster(("a:1", "b:1"), 1)),
        (tf_config("worker", 0, worker=["a:1"], chief=["c:1"]), Cluster(("c:1", "a:1"), 1)),
        (tf_config("chief", 0, worker=["a:1"], chief=["c:1"]), Cluster(("c:1", "a:1"), 0)),
        (SLURM, Cluster(("node9:20016", "node9:20017", "node10:20016", "node10:20017", "big:20016"), 3)),
    ],
)
def test_the_environment_gives_the_cluster(environment, cluster):
    assert find_cluster(environment) == cluster


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"TF_CONFIG": "{'cluster': 1}"}, "TF_CONFIG: .* is not JSON of the form"),
        ({"TF_CONFIG": "[" * 10**5}, "is not JSON of the form"),
        (tf_config("worker", 2, worker=["a:1", "b:1"]), "index is 2, but the cluster lists 2"),
        (tf_config("worker", 0, worker=["a:1"], ps=["b:1"]), "not 'ps'"),
        (tf_config("worker", 0, worker=["a", "b:1"]), "'a' is no address"),
        (tf_config("worker", 0, worker=["a:1", "a:1"]), "the same address"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_NODELIST is missing"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "5"}, "disagree"),
        (SLURM | {"SLURM_STEP_NODELIST": "a[1-999]b[1-999999999999]"}, "at most 4,096 workers"),
    ],
)
def test_a_wrong_environment_is_explained(environment, message):
    with pytest.raises(Error, match=message):
        find_cluster(environment)


@given(st.lists(st.tuples(st.sampled_from(["n", "gpu-a"]), st.integers(0, 120), st.integers(0, 3)), min_size=1))
def test_host_lists_expand_in_their_order(groups):
    text = ",".join(f"{name}[{first:02}-{first + more:02},7].lan" for name, first, more in groups)
    want = [
        f"{name}{number}.lan"
        for name, first, more in groups
        for number in (*(f"{one:02}" for one in range(first, first + more + 1)), 7)
    ]
    assert expand_hosts(text) == want


@pytest.mark.parametrize(
    ("seen", "count", "own"), [(4, 1, [1]), (4, 2, [2, 3]), (5, "all", [2, 3]), (1, 1, [0]), (1, "all", [0])]
)
def test_the_second_worker_of_a_host_gets_its_own_gpus(seen, count, own):
    assert own_gpus(list(range(seen)), count, Cluster(("a:1", "b:1", "b:2"), 2)) == own
