"""Several replicas. TensorFlow fixes its devices as it starts, so each case needs processes of its own."""

import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.experiment import CONFIG, write_experiment, write_hdf
from tests.networks import classifier, conv, sequences
from tests.training.hosts import two_hosts
from tests.training.runs import ENVIRONMENT, TF_TRAIN, checkpoints, logged, scores, stored
from tflayers import Error
from tflayers.cli.main import train_main
from tflayers.training.distributed.cluster import Cluster, expand_hosts, find_cluster, needs_server
from tflayers.training.distributed.replicas import own_gpus

NETWORK = classifier(batch_norm=True, L2=0.1) | {
    # Nothing but the order of the sums decides which of the two batch norms a worker comes to first.
    "beside": conv("data", batch_norm=True),
    "second": {
        "class": "softmax",
        "from": ["hidden", "beside"],
        "loss": "ce",
        "loss_opts": {"use_normalized_loss": True},
    },
    "watched": {"class": "softmax", "from": "hidden", "loss": "ce", "loss_scale": 0},
    "offset": {"class": "variable", "shape": (2,), "init": 1.0},
    "penalty": {"class": "activation", "from": "offset", "activation": "square", "loss": "as_is"},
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
# Holds the run in one of its first steps, so that a test can look at it or stop it.
PAUSING = """
import os, time

def dynamic_learning_rate(*, learning_rate, global_train_step, **others):
    if global_train_step in (1, 4):
        open("paused", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)
    return learning_rate
"""
# A child that outlives its worker, as one of a dataset's code may.
FORKING = """
import os, signal, threading, time

def fork_and_die():
    while not os.path.exists("paused"):
        time.sleep(0.05)
    if not os.fork():
        os.closerange(1, 3)
        os.read(0, 1)
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)

if '"index": 1' in os.environ["TF_CONFIG"]:
    threading.Thread(target=fork_and_die, daemon=True).start()
"""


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


@pytest.fixture
def hosts():
    with two_hosts() as both:
        yield both


@pytest.fixture
def start():
    """Starts a process, which ends with the test at the latest."""
    with contextlib.ExitStack() as stack:

        def started(command, environment):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            process = stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT | environment, text=True, **pipes))
            stack.callback(process.kill)
            return process

        yield started


def wait_for_pause(*workers):
    while not Path("paused").exists():
        for worker in workers:
            assert worker.poll() is None or Path("paused").exists(), worker.stderr.read()
        time.sleep(0.05)


def go_on(*workers):
    """Each one's exit status and errors."""
    Path("go").touch()
    return [(worker.wait(timeout=300), worker.stderr.read()) for worker in workers]


def slurm_task(nodes, task):
    """Of two tasks, on one node or on two."""
    return {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": ",".join(node.address for node in nodes),
        "SLURM_STEP_TASKS_PER_NODE": "2" if len(nodes) == 1 else "1(x2)",
        "SLURM_JOB_ID": "7",
        "SLURM_NODEID": str(task % len(nodes)),
        "SLURM_LOCALID": str(task // len(nodes)),
    }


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


@pytest.mark.slow
def test_two_devices_take_the_step_of_the_joined_batch(single, joined):
    done = run(*TF_TRAIN, "config.py", "++num_devices", "2", "++device", "cpu")
    assert done.returncode == 0, done.stderr
    assert "with 2 replicas" in done.stdout
    assert_equals(single)


@pytest.mark.slow
def test_two_workers_do_too_and_resume_after_one_has_died(single, joined):
    Path("config.py").write_text(CONFIG + JOINED + KILLING)
    command = [*TF_TRAIN, "config.py", "--workers", "2", "++device", "cpu"]
    broken = run(*command)
    assert broken.returncode == 2
    assert re.search("error: worker 1 was killed by signal 9.*the same command continues", broken.stderr)
    assert "Traceback" not in broken.stderr
    assert checkpoints() == ["net.001", "net.partial.002.000002"]
    resumed = run(*command)
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert resumed.stdout.count("Resuming epoch 2 after 2 batches") == 1
    assert_equals(single)


@pytest.mark.slow
def test_tasks_on_one_node_open_no_port_and_may_have_several_devices(single, joined, hosts, start):
    node, outside = hosts
    Path("config.py").write_text(CONFIG + JOINED + PAUSING)
    command = node.command(*TF_TRAIN, "config.py", "++device", "cpu", "++num_devices", "2", "++max_seqs", "1")
    workers = [start(command, slurm_task([node], task)) for task in (0, 1)]
    wait_for_pause(*workers)
    assert (node.listening(), outside.reaches(node)) == ([], [])
    assert [status for status, _ in go_on(*workers)] == [0, 0]
    assert "with 4 replicas" in workers[0].stdout.read()
    assert_equals(single)


@pytest.mark.slow
def test_two_hosts_take_the_same_step_on_a_trusted_network(single, joined, hosts, start):
    # The second host gets the parameters and the optimizer's state in several blocks, after a first epoch on one.
    small_blocks = "from tflayers.training.distributed import multi_host; multi_host._BLOCK_WORDS = 7\n"
    assert train_main(["config.py", "++max_seqs", "4", "++num_epochs", "1"]) == 0
    Path("config.py").write_text(CONFIG + JOINED + PAUSING + small_blocks + "trusted_network = True")
    command = [*TF_TRAIN, "config.py", "++device", "cpu"]
    workers = [start(host.command(*command), slurm_task(hosts, task)) for task, host in enumerate(hosts)]
    wait_for_pause(*workers)
    assert [len(one.reaches(other)) for one, other in (hosts, hosts[::-1])] == [1, 1]
    assert go_on(*workers) == [(0, ""), (0, "")]
    assert_equals(single)


@pytest.mark.parametrize("by_slurm", [False, True])
def test_two_hosts_are_refused_by_default_before_tensorflow_loads(joined, hosts, start, by_slurm):
    addresses = [f"{host.address}:2222" for host in hosts]
    environment = slurm_task(hosts, 1) if by_slurm else tf_config("worker", 1, worker=addresses)
    Path("config.py").write_text(CONFIG + "import sys; sys.modules['tensorflow'] = None; worker_timeout_seconds = 1")
    ((status, errors),) = go_on(start(hosts[1].command(*TF_TRAIN, "config.py"), environment))
    assert status == 2
    assert re.fullmatch(
        r"error: .*several hosts \('10.0.0.1', '10.0.0.2'\).*run code.*trusted_network = True.*\n", errors
    )


@pytest.mark.slow
def test_local_addresses_open_no_port_even_if_trusted_and_a_death_ends_the_rest(joined, hosts, start):
    node, _ = hosts
    Path("config.py").write_text(CONFIG + JOINED + PAUSING + FORKING + "trusted_network = True")
    command = node.command(sys.executable, "-c", "import tflayers; tflayers.train('config.py', device='cpu')")
    addresses = ["127.0.0.1:2222", f"{node.address}:2223"]
    chief, other = (start(command, tf_config("worker", index, worker=addresses)) for index in (0, 1))
    assert other.wait(timeout=300) == -signal.SIGKILL, other.stderr.read()
    assert node.listening() == []
    ((status, errors),) = go_on(chief)
    assert status == 1
    assert "Error: worker 0 has lost another worker" in errors.splitlines()[-1]


@pytest.mark.slow
def test_a_signal_to_the_launcher_stops_all_workers_with_a_checkpoint(joined, start):
    Path("config.py").write_text(CONFIG + JOINED + PAUSING + "save_interval_seconds = 0; num_epochs = 500")
    launcher = start([*TF_TRAIN, "config.py", "--workers", "2", "++device", "cpu"], {})
    wait_for_pause(launcher)
    launcher.send_signal(signal.SIGUSR1)
    assert go_on(launcher) == [(128 + signal.SIGUSR1, "")]
    assert re.search("Stopped (by SIGUSR1|while scoring)", launcher.stdout.read())
    assert checkpoints()


def test_without_unix_sockets_one_host_is_refused_too(experiment, monkeypatch, capsys):
    cluster = Cluster(("localhost:1", "localhost:2"))
    assert not needs_server(cluster, trusted_network=False)
    monkeypatch.delattr(socket, "AF_UNIX")
    with pytest.raises(Error, match=r"no Unix sockets.*trusted_network = True"):
        needs_server(cluster, trusted_network=False)
    assert needs_server(cluster, trusted_network=True)
    assert train_main(["config.py", "--workers", "2"]) == 2
    assert "--workers needs Unix sockets" in capsys.readouterr().err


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
        (SLURM, Cluster(("node9:0", "node9:0", "node10:0", "node10:0", "big:0"), 3, "751.0")),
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
    assert own_gpus(list(range(seen)), count, Cluster(("a:1", "b:1", "b:2"), 2).on_this_host, 2) == own


@pytest.mark.parametrize(("arguments", "given", "threads"), [("2", "", 4), ("1, 4", "", 2), ("2", "3", 0)])
def test_replicas_on_a_cpu_divide_its_cores(arguments, given, threads):
    """0 leaves the number to TensorFlow, or to its variable."""
    script = (
        "from tflayers.training.distributed import replicas as r; r.core_count = lambda: 8; "
        f"r.split_cpu({arguments}); print(r.tf.config.threading.get_intra_op_parallelism_threads())"
    )
    environment = ENVIRONMENT | {"TF_NUM_INTRAOP_THREADS": given}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert int(done.stdout) == threads
