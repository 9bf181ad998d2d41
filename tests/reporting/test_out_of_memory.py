"""No test here fills the memory: a layer fails in each of the ways in which a lack of it shows."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tflayers
from tests.experiment import CONFIG
from tests.training.runs import ENVIRONMENT
from tflayers.cli.main import main, train_main
from tflayers.training import data_loader

# It fails once the file "full" exists.
HUNGRY = """
import ctypes, os, pathlib, signal
import tensorflow as tf
from tflayers import files
from tflayers.layers import Layer
from tflayers.reporting import watchdog

watchdog._COUNTERS = os.path.abspath("counters")

def exhausted():
    raise MemoryError  # which TensorFlow turns into ResourceExhaustedError

def aborted():
    ctypes.CDLL("libstdc++.so.6")._Znwm(ctypes.c_size_t(2**62))  # operator new

def crashed():
    ctypes.CDLL("libstdc++.so.6")._ZSt19__throw_logic_errorPKc(b"no matter of memory")

def stopped():
    os.kill(os.getpid(), signal.SIGKILL)

def killed():
    pathlib.Path("counters").write_text("pgfault 7\\noom_kill 1\\n")
    stopped()

def feed(x):
    if os.path.exists("full"):
        with files.scratch_prefix("result") as scratch:
            pathlib.Path(scratch).touch()
            globals()[pathlib.Path("full").read_text()]()
    return x

class Hungry(Layer, name="hungry"):
    def infer(self, ctx, x):
        return x

    def build(self, ctx, x):
        return tf.ensure_shape(tf.numpy_function(feed, [x.tensor], tf.float32), x.tensor.shape)

network["fed"] = {"class": "hungry", "from": "data"}
network["hidden"]["from"] = "fed"
num_epochs = 1
"""
ALONE = r"there is not enough memory for \w+.hdf, sequence 'utt-\d+'.*, even in a batch of its own\. Cut it"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems swap instead")


@pytest.fixture
def hungry(experiment):
    Path("config.py").write_text(CONFIG + HUNGRY)


def hidden_files():
    return [path.name for path in Path().rglob(".*") if path.suffix != ".lock"]


def failing(how, entry, *arguments):
    Path("full").write_text(how)
    script = f"import sys; from tflayers.cli.main import {entry}; sys.exit({entry}())"
    command = ["sh", "-c", 'ulimit -c 0; exec "$@"', "sh", sys.executable, "-c", script, *arguments]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    return done.returncode, done.stderr


def test_batch_size_is_blamed_only_for_several_sequences(hungry, capsys):
    Path("full").write_text("exhausted")
    assert train_main(["config.py"]) == 2
    message = r"error: there is not enough memory for a batch of \d+ sequences.*Lower batch_size.\n"
    assert re.fullmatch(message, capsys.readouterr().err)
    with pytest.raises(tflayers.Error, match=f"{ALONE} with 'chunking'") as caught:
        tflayers.train("config.py", max_seqs=1)
    assert "batch_size" not in str(caught.value)


def test_pythons_memory_error_is_one_message(experiment, monkeypatch, capsys):
    def refuse(*arguments):
        raise MemoryError

    monkeypatch.setattr(data_loader, "make_batch", refuse)
    assert train_main(["config.py"]) == 2
    assert re.fullmatch(r"error: there is not enough memory\. Give .*\n", capsys.readouterr().err)


@on_linux
def test_forward_names_the_sequence_and_leaves_no_file_even_if_the_allocator_aborts(hungry, capsys):
    assert train_main(["config.py"]) == 0
    arguments = ["forward", "config.py", "-o", "out.hdf", "++max_seqs", "1"]
    status, errors = failing("aborted", "main", *arguments)
    assert (status, hidden_files()) == (2, [])
    assert re.search(f"^error: {ALONE} into shorter ones.*\n\\Z", errors, re.MULTILINE)
    Path("full").write_text("exhausted")
    assert (main(arguments), hidden_files(), Path("out.hdf").exists()) == (2, [], False)
    assert re.fullmatch(f"error: {ALONE} into shorter ones.*\nout.hdf was not written.\n", capsys.readouterr().err)


@on_linux
def test_a_kill_by_the_system_is_explained_and_cleaned_up(hungry):
    status, errors = failing("killed", "train_main", "config.py", "++max_seqs", "1")
    assert (status, hidden_files()) == (-signal.SIGKILL, [])
    assert re.search(f"^error: the system has killed the process: {ALONE}.*\n\\Z", errors, re.MULTILINE)


@on_linux
@pytest.mark.parametrize(("how", "number"), [("crashed", signal.SIGABRT), ("stopped", getattr(signal, "SIGKILL", 0))])
def test_another_death_is_not_put_down_to_memory(experiment, how, number):
    """It dies as it reads the data, which spares the test TensorFlow."""
    functions = HUNGRY.partition("class Hungry")[0].replace("import tensorflow as tf", "")
    Path("config.py").write_text(f"{CONFIG}{functions}def train():\n    feed(None)\n")
    status, errors = failing(how, "train_main", "config.py")
    assert status == -number
    assert "not enough memory" not in errors
