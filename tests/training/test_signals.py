import contextlib
import importlib.util
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.experiment import CONFIG
from tests.training.runs import checkpoints
from tflayers.cli.main import train_main
from tflayers.training import signals

pty = pytest.importorskip("pty")

# In the third step, it closes the other end of the output, raises the signal, and prints.
SIGNALLING = """
import os, signal, sys

def dynamic_learning_rate(*, learning_rate, global_train_step, **others):
    if global_train_step == 2:
        for descriptor in {closed}:
            os.close(descriptor)
        signal.raise_signal({number})
        print("rate", learning_rate, flush=True)
        print("rate", learning_rate, file=sys.stderr, flush=True)
    return learning_rate

num_epochs = 1
dev = None
"""


@contextlib.contextmanager
def disposition(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def not_held_back(number, frame):
    pytest.fail("the signal would have killed the run")


def status_after(number, closed=(), before=not_held_back):
    Path("config.py").write_text(CONFIG + SIGNALLING.format(number=int(number), closed=list(closed)))
    try:
        with disposition(number, before):
            return train_main(["config.py"])
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1])
def test_the_signal_saves_a_checkpoint(experiment, capsys, number):
    assert (status_after(number), checkpoints()) == (128 + number, ["net.partial.001.000003"])
    assert f"Stopped by {number.name} after 3 batches of epoch 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "before", "status", "saved"),
    [
        (pty.openpty, not_held_back, 129, "net.partial.001.000003"),
        (os.pipe, not_held_back, 129, "net.partial.001.000003"),
        (pty.openpty, signal.SIG_IGN, 0, "net.001"),
    ],
    ids=["terminal", "pipe", "ignored"],
)
def test_a_hangup_takes_the_output_with_it(experiment, monkeypatch, output, before, status, saved):
    monkeypatch.setenv("TERM", "xterm")  # so that a terminal gets the bar
    far, near = output()
    with open(near, "w") as stream, contextlib.redirect_stdout(stream), contextlib.redirect_stderr(stream):
        assert (status_after(signal.SIGHUP, [far], before), checkpoints()) == (status, [saved])
        assert sys.stdout is stream


def test_a_system_without_these_signals_has_the_others(monkeypatch):
    monkeypatch.delattr(signal, "SIGHUP")
    monkeypatch.delattr(signal, "SIGUSR1")
    module = importlib.util.module_from_spec(signals.__spec__)
    signals.__spec__.loader.exec_module(module)
    with module.handling(request := module.StopRequest()):
        signal.raise_signal(signal.SIGTERM)
    assert request.signal == signal.SIGTERM
