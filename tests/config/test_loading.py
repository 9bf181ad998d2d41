import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.experiment import CONFIG
from tflayers import Error
from tflayers.config.loading import config_from_settings, load_config
from tflayers.config.settings.schema import Settings
from tflayers.config.settings.validation import KNOWN
from tflayers.training.protected_files import refuse_overwriting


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
    assert [by_epoch.given_lr(epoch) for epoch in range(1, 7)] == [0.03, 0.03, 0.5, 0.5, 0.1, 0.1]


def test_only_near_misses_and_skipped_settings_warn(load):
    harmless = (
        "my_width = 3\nchunking = '0'\nwindow = 1\ngradient_noise = 0.0\ncache_size = '0'\nuse_tensorflow = True\n"
    )
    assert load(harmless).warnings == ()
    assert "is not supported, and is skipped" in load("debug_grad_summaries = True").warnings[0]
    assert load("num_epoch = 3", lerning_rate="1").warnings == (
        "my.config: 'num_epoch' is no setting. Did you mean 'num_epochs'?",
        "my.config: ++lerning_rate is no setting, so it has no effect. Did you mean 'learning_rate'?",
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("truncation = 5", "the setting 'truncation' is not supported"),
        ("behavior_version = 39", "The highest is 38"),
        ("num_epochs = 'many'", "setting 'num_epochs' must be a whole number from 0 or None, not 'many'"),
        ("netwrok = 1\ndel network", "'network' is missing.*Did you mean 'network'"),
        ("train['clas'] = 1", "dataset 'train': .*Did you mean 'class'"),
        ("batching = 'randm'", "setting 'batching'.*'random'"),
        ("eval_datasets = {'train': dev}", "the name 'train' is taken"),
        ("network['#config'] = {'random_seed': 5}", "'#config' cannot change the setting 'random_seed'"),
        ("config.int('model', 1)", "'model' must be a whole number, not 'out/net'"),
        ("config.vlaue('x', 1)", "config.vlaue is not supported. Did you mean 'value'"),
        ("raise SystemExit(3)", r"SystemExit: 3 \(my.config, line 12\)"),
        ("del extern_data", "the setting 'extern_data' is missing"),
        ("extern_data, num_outputs = None, 3", "the setting 'num_inputs' is missing"),
        ("extern_data, num_inputs, num_outputs = None, 4, {'classes': 'x'}", "'num_outputs' must be a whole number"),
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
    assert (type(config.optimizer).__name__, config.settings.batch_size, config.settings.given_lr(2)) == (
        "Adam",
        3000,
        1.5,
    )


def test_importing_tensorflow_neither_loads_it_nor_makes_noise(tmp_path):
    imports = "import tensorflow as tf\nimport tensorflow.compat.v1 as tf1\nfrom returnn.tf.compat import v1\n"
    rest = "from TFUtil import where_bc\ntf1.disable_v2_behavior()\nimport sys\nprint('tensorflow' in sys.modules)\n"
    (tmp_path / "config.py").write_text(imports + rest + CONFIG)
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    command = [sys.executable, "-m", "tflayers", "check", tmp_path / "config.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.split()[0]) == (0, "", "False")


def test_the_config_sees_the_pairs_while_it_runs(load):
    more = """
task = config.value("task", "train")
width = config.int("width", 3)
network["hidden"]["n_out"] = width
seen = [config.has("debug"), config.has("other"), config.bool("debug", False), config.float("scale", 1.0)]
seen += [config.list("parts"), config.int_list("sizes"), config.value("parts", ""), config.int("num_epochs", 0)]
seen += [config.value("model", None), config.typed_value("optimizer"), config.value("other", "default")]
"""
    pairs = {"width": "7", "debug": "true", "scale": "1e-3", "parts": "a,b", "sizes": "1,2", "num_epochs": "2*3"}
    config = load(more, **pairs, model="123", task="eval")
    assert config.names["seen"] == [
        *(True, False, True, 0.001, ["a", "b"], [1, 2], "a,b", 6),
        *("123", {"class": "adam"}, "default"),
    ]
    assert (config.plan.layers["hidden"].dim, config.settings.task, config.warnings) == (7, "eval", ())
    with pytest.raises(Error, match=r"\+\+width must be a whole number, not 'wide'"):
        load(more, width="wide")


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("load", "net/model.012", "net/model.012"),
        ("learning_rate_file", "12", "12"),
        ("log", "train", "train"),
        ("learning_rate_control", "newbob", "newbob"),
        ("learning_rates", "0.1,0.2", (0.1, 0.2)),
        ("cleanup_old_models", "true", True),
        ("pretrain_repetitions", "2", 2),
        ("tf_log_dir", "False", False),
        ("search_data", "config:dev", "config:dev"),
        ("optimizer", "nadam", "nadam"),
        ("max_seqs", "num_epochs*2", 4),
    ],
)
def test_a_pair_that_the_config_lacks_is_read_as_its_setting_needs(load, key, text, value):
    assert getattr(load("nadam = False", **{key: text}).settings, key) == value


def test_a_value_from_python_is_taken_as_it_is(load):
    config = load("seen = config.int('width', 1)", width=5, max_seqs=3, model=Path("a/b"))
    assert (config.names["seen"], config.settings.max_seqs, config.model) == (5, 3, "a/b")


def test_a_pair_that_comes_too_late_for_a_variable_warns(load):
    assert "has no effect" in load("width = 3\nnetwork['hidden']['n_out'] = width", width="5").warnings[0]
    config = load("scale = 3\ndef later(): return scale", scale="scale + 2")
    assert (config.names["later"](), config.warnings) == (5, ())


def test_several_files_share_their_globals(tmp_path):
    (tmp_path / "a.py").write_text(CONFIG)
    (tmp_path / "b.py").write_text("num_epochs += 5\nmax_seqs = 2")
    settings = load_config([str(tmp_path / "a.py"), str(tmp_path / "b.py")], {"max_seqs": "9"}).settings
    assert (settings.num_epochs, settings.max_seqs) == (7, 9)


def test_settings_from_python(load):
    names = {key: value for key, value in load().names.items() if key in Settings.fields}
    assert config_from_settings(names).plan.params == load().plan.params
    with pytest.raises(Error, match=r"^settings: setting 'num_epochs' must be"):
        config_from_settings(names | {"num_epochs": -1})


def test_datasets_load_without_a_network(tmp_path):
    path = tmp_path / "data.py"
    path.write_text("dev = {'class': 'HDFDataset', 'files': ['a.hdf']}\ntruncation = 5")
    config = load_config(path, data_only=True)
    assert list(config.datasets) == ["dev"]
    refuse_overwriting(config, "b.hdf")
    with pytest.raises(Error, match="is the config"):
        refuse_overwriting(config, str(path))


DENSE, SPARSE = ((None, 4), 4, False), ((None,), 3, True)


@pytest.mark.parametrize(
    ("more", "data", "classes"),
    [
        ("num_inputs, num_outputs = 4, 3", DENSE, SPARSE),
        ("num_inputs, num_outputs = 4, [3, 1]", DENSE, SPARSE),
        ("num_inputs, num_outputs = 4, {'classes': 3}", DENSE, SPARSE),
        ("num_inputs, num_outputs = 9, {'classes': (3, 1), 'data': [4, 2]}", DENSE, SPARSE),
        ("num_outputs = {'classes': {'dim': 3, 'sparse': True}, 'data': 4}", DENSE, SPARSE),
        ("num_inputs, sparse_input, num_outputs = 3, True, {'classes': [4, 2]}", SPARSE, DENSE),
        ("num_outputs = {'data': (3, 1), 'classes': (4, 3)}", SPARSE, ((None, None, 4), 4, False)),
        ("num_inputs, num_outputs, extern_data = 1, 1, {'data': (4, 2), 'classes': (3, 1)}", DENSE, SPARSE),
    ],
)
def test_num_inputs_and_num_outputs(load, more, data, classes):
    layers = load(more, "network = {'output': {'class': 'copy'}}\n").plan.layers
    assert [(x.shape, x.dim, x.sparse) for x in (layers["data"], layers["data:classes"])] == [data, classes]


def test_a_number_of_outputs_belongs_to_the_target(load):
    text = "network = {'output': {'class': 'softmax', 'loss': 'ce'}}\nnum_inputs, num_outputs, target = 4, 3, 'phones'"
    assert load(text=text).plan.targets["output"] == "phones"


def test_everything_unsupported_is_listed_at_once(load):
    more = """
from TFUtil import where_bc, OpCodeCompiler
from TFNetworkLayer import _ConcatInputLayer, register_layer_class
import cluster_tools_of_another_lab
class Mine(_ConcatInputLayer): pass
register_layer_class(Mine)
def loss(source, self):
    from returnn.extern.transducer import rnnt_loss
    return self.network.get_rec_step_info("a")
truncation, use_horovod, max_seqs, optimizer = 5, True, "many", {"class": "lbfgs"}
dev = {"class": "ExternSprintDataset"}
extern_data |= {"x": {"dims": 3}, "y": {"sparse": "yes"}}
network["a"] = {"class": "kenlm", "loss": "sprint"}
network["b"] = {"class": "linear", "n_out": 2, "darc1": 0.1, "spatial_smoothing": 1, "strides": 2, "loss": "odd"}
network["c"] = {"class": "eval", "eval": loss, "out_type": OpCodeCompiler()}
network["d"] = {"class": "eval", "eval": "self.network.get_config().typed_value('los')(source)"}
network |= {f"e{i}": {"class": "hdf_dump"} for i in range(5)}
network["output"]["from"] = ["a", "b", "c", "d"]
"""
    with pytest.raises(Error) as caught:
        load(more)
    head, *lines = str(caught.value).splitlines()
    expected = """TFUtil.OpCodeCompiler _ConcatInputLayer register_layer_class cluster_tools rnnt_loss get_rec_step_info
    truncation use_horovod max_seqs lbfgs ExternSprintDataset kenlm 'sprint' darc1 spatial_smoothing 'strides' 'odd'
    'los' hdf_dump 'x' 'y'""".split()
    assert {word: sum(word in line for line in lines) for word in expected} == dict.fromkeys(expected, 1)
    assert head == f"my.config: {len(expected)} problems:"
    assert "  - layers 'e0', 'e1', 'e2' and 2 more: the class 'hdf_dump' is not supported." in str(caught.value)


@pytest.mark.parametrize(
    "use",
    [
        "network = X",
        "network['a'] = X",
        "network['output'] = X",
        "network['output']['class'] = X",
        "network['output']['from'] = ['data', X]",
        "network['output']['loss_opts'] = {'label_smoothing': X}",
        "extern_data['data'] = X",
        "extern_data['data']['dim'] = X",
        "max_seqs = X",
        "optimizer = X",
        "optimizer = {'class': X}",
        "train['class'] = X",
        "train['seq_ordering'] = X",
    ],
)
def test_a_refused_import_is_reported_once_wherever_it_is_used(load, use):
    with pytest.raises(Error, match=r"the import 'TFUtil.X' is not supported") as caught:
        load(f"from TFUtil import X\n{use}")
    assert len(caught.value.parts) == 1


def test_what_cannot_run_is_listed_though_the_rest_can_be_used(load):
    more = "network['bw'] = {'class': 'fast_bw', 'from': 'output'}\nnetwork['output'] |= {'loss': 'sprint', 'n_out': 4}"
    assert [text.split(": ")[1] for text in load(more).warnings] == ["layer 'output' (softmax)", "layer 'bw' (fast_bw)"]


def test_a_setting_is_in_one_table():
    assert len(KNOWN) == len(set(KNOWN))


def test_every_key_of_the_census_is_known(shared):
    section = (shared / "dialect-census.md").read_text().partition("## Top-level keys")[2].partition("| Setting |")[0]
    keys = re.findall(r"`(\w+)` \d+/", section)
    assert len(keys) > 60 and set(keys) - set(KNOWN) == set()
