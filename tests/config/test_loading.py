import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment import CONFIG
from tflayers import Error
from tflayers.config.loading import load_config


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(more="", text=CONFIG, **overrides):
        Path("my.config").write_text(text + more)
        return load_config("my.config", overrides)

    return load


def test_no_behavior_version_means_0(load):
    assert "hidden/bias" not in load(text=CONFIG.replace("behavior_version = 24", "")).plan.params


def test_overrides(load):
    settings = load(
        model="123", num_epochs="num_epochs*3", max_seqs="7", dev="None", optimizer="sgd", device="cpu"
    ).settings
    assert (settings.model, settings.num_epochs, settings.max_seqs, settings.dev) == ("123", 6, 7, None)
    assert (settings.optimizer, settings.device) == ("sgd", "cpu")


def test_learning_rates(load):
    by_epoch = load("learning_rates = {3: 0.5, 5: 0.1}").settings
    assert [by_epoch.rate_of(epoch) for epoch in range(1, 7)] == [0.03, 0.03, 0.5, 0.5, 0.1, 0.1]


def test_only_near_misses_and_skipped_settings_warn(load):
    harmless = (
        "my_width = 3\nchunking = '0'\nwindow = 1\ngradient_noise = 0.0\ncache_size = '0'\nuse_tensorflow = True\n"
    )
    assert load(harmless).warnings == ()
    assert load("num_epoch = 3\nlog = 'a.log'", lerning_rate="1").warnings == (
        "my.config: 'num_epoch' is no setting. Did you mean 'num_epochs'?",
        "my.config: ++lerning_rate is no setting, so it has no effect. Did you mean 'learning_rate'?",
        "my.config: the setting 'log' is not supported, and is skipped",
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("chunking = '50:25'\ngradient_noise = 0.3", "not supported: 'gradient_noise', 'chunking'"),
        ("learning_rate_control = 'newbob'", "not supported: 'learning_rate_control'"),
        ("behavior_version = 25", "The highest is 24"),
        ("num_epochs = 'many'", "setting 'num_epochs' must be a whole number from 0 or None, not 'many'"),
        ("netwrok = 1\ndel network", "'network' is missing.*Did you mean 'network'"),
        ("train['clas'] = 1", "dataset 'train': .*Did you mean 'class'"),
        ("batching = 'randm'", "setting 'batching'.*'random'"),
        ("eval_datasets = {'train': dev}", "the name 'train' is taken"),
        ("network['#config'] = {'learning_rate': 5}", "'#config' is not supported"),
        ("config.int('x', 1)", "`config` object is not provided"),
        ("x = (", "line 12: this is not valid Python"),
        ("x = 1 / 0", r"ZeroDivisionError: division by zero \(my.config, line 12\)"),
        ("network['hidden']['stride'] = 2", "layer 'hidden'"),
    ],
)
def test_mistakes(load, more, message):
    with pytest.raises(Error, match=f"^my.config: .*{message}"):
        load(more)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    path = tmp_path / "config.py"
    path.write_text(CONFIG + "model = 'größe'", encoding=encoding, newline="\r\n")
    assert load_config(str(path)).model == "größe"


def test_a_config_may_define_a_layer_class_and_be_loaded_twice(load):
    own = """from __future__ import annotations
from typing import Literal
from tflayers.layers import Layer, option
class Mine(Layer, name="test_from_config"):
    side: Literal["left", "right"] = option("Which.")
"""
    load("network['hidden'] = {'class': 'test_from_config', 'side': 'left'}", own + CONFIG)
    with pytest.raises(Error, match="must be one of 'left', 'right'"):
        load("network['hidden'] = {'class': 'test_from_config', 'side': 'up'}", own + CONFIG)


def test_older_and_looser_spellings(load):
    more = "import numpy\noptimizer, adam, batch_size = None, True, 3e3\nlearning_rates = numpy.linspace(1, 2, 3)\n"
    config = load(more + "max_seq_length, chunking, min_learning_rate = float('inf'), '0:0', 1e-6", device="None")
    assert (type(config.optimizer).__name__, config.settings.batch_size, config.settings.rate_of(2)) == (
        "Adam",
        3000,
        1.5,
    )


def test_a_config_that_imports_tensorflow_stays_quiet(tmp_path):
    (tmp_path / "config.py").write_text("import tensorflow as tf\n" + CONFIG)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    command = [sys.executable, "-m", "tflayers", "check", tmp_path / "config.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
