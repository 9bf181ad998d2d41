"""Each setting, and each option within one, changes the result, is refused, or cannot matter."""

import ast
import contextlib
import inspect
import io
import json
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.inert_options import INERT
from tests.networks import EXTERN_DATA, classifier, linear, sequences
from tests.training.records import history_with
from tests.training.runs import checkpoints, stored
from tflayers import Dim, Error, NetworkWarning, batch_dim
from tflayers.checkpoints.cleanup import remove_old_checkpoints
from tflayers.checkpoints.history import History
from tflayers.checkpoints.preloading import check_preloading, preloaded
from tflayers.cli.main import main, train_main
from tflayers.compiler.extern_data import DataKeyOptions
from tflayers.config.loading import config_from_settings
from tflayers.config.pretraining import Pretrain, Repeated
from tflayers.config.settings.decoding import DecodingOptions
from tflayers.config.settings.fine_tuning import Lora
from tflayers.config.settings.optimizers import OPTIMIZERS
from tflayers.config.settings.schedule import Cleanup, Preload
from tflayers.config.settings.schema import FIXES, IGNORED, UNSUPPORTED, WARNED, Settings
from tflayers.datasets import HDFDataset
from tflayers.lazy import tf
from tflayers.options import Options, field_types
from tflayers.reporting.display import Display
from tflayers.runtime.objective import ports_of
from tflayers.training.data_loader import DataLoader
from tflayers.training.schedule import LearningRateSchedule

OUTPUT = {"class": "softmax", "from": "data", "loss": "ce"}
TRAIN, DEV = sequences((5, 2, 7, 3, 6, 4)), sequences((3, 4, 2), seed=1)
BASE = {
    "behavior_version": 24,
    "network": {"output": OUTPUT},
    "extern_data": EXTERN_DATA,
    "train": TRAIN,
    "model": "out/net",
    "learning_rate": 0.1,
    "num_epochs": 1,
    "batch_size": 14,
    "tf_log_dir": False,
}
STACK = {"a": linear("data"), "b": linear("a"), "c": linear("b"), "output": OUTPUT | {"from": "c"}}
DECIDING = {"output": OUTPUT} | {
    name: {"class": "reduce", "mode": mode, "axis": "F", "from": "output", "is_output_layer": True}
    for name, mode in {"best": "argmax", "worst": "argmin"}.items()
}
EARLIER, RENAMED = "../earlier/net", "../earlier/renamed"  # a run of two epochs, and its last without the number


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("settings")


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(tempfile.mkdtemp(dir=folder))


def need_earlier_run():
    if not os.path.exists(f"{RENAMED}.index"):
        with contextlib.redirect_stdout(io.StringIO()):
            tflayers.train(BASE, network=DECIDING, model=EARLIER, num_epochs=2)
        for file in Path(EARLIER).parent.glob("net.002.*"):
            shutil.copy(file, RENAMED + file.suffix)


def config_of(settings):
    return config_from_settings(BASE | settings)


# What a user sees of the settings, in the cheapest way that shows each of them.


def networks(settings):
    history = History.of(config := config_of(settings))
    stages = {history.checkpoint(epoch): config.stage(epoch) for epoch in range(1, 9)}
    return [
        (stage.plan.params, stage.plan.targets, repr(stage.plan.layers), stage.copy_param_mode, prefix)
        for prefix, stage in stages.items()
    ]


def batches(settings):
    config = config_of({"dev": DEV} | settings)
    train, dev = (DataLoader(config, name, ports_of(config.plan.objectives)) for name in ("train", "dev"))
    with train.training_batches(1) as training, dev.whole_pass(Display(io.StringIO())) as scoring:
        return [[array.tolist() for array in batch.arrays] for stream in (training, scoring) for batch, _ in stream]


def rates(settings):
    config = config_of({"dev": DEV, "learning_rate": 1.0} | settings)
    schedule, result = LearningRateSchedule(config, history := History.of(config)), []
    for epoch, score in enumerate([3.0, 2.5, 2.48, 2.2, 2.25, 2.1, 2.09, 2.0, 2.01, 1.995, 1.99, 2.2, 2.3], 1):
        result.append(schedule.lr_of_epoch(epoch))
        history.scores[epoch] = {"learning_rate": result[-1], "dev_score": score, "dev_error": 1 / epoch}
    return result


def kept(settings):
    config = config_of(settings)
    remove_old_checkpoints(config, history_with(config, [{"dev_score": abs(epoch - 13.0)} for epoch in range(1, 20)]))
    return checkpoints()


def files_here():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and "tfevents" not in path.name)


def trained(settings):
    need_earlier_run()
    with contextlib.redirect_stdout(printed := io.StringIO()), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NetworkWarning)
        run = tflayers.train(BASE | settings)
    untimed = [line for line in printed.getvalue().splitlines() if not re.search("elapsed|frames/s", line)]
    notes = [str(one.message) for one in caught if one.category is NetworkWarning]
    return stored(run.checkpoint), run.scores, files_here(), sorted(os.listdir()), untimed, notes


def learned(settings):
    """Without the optimizer's state, which could differ though no step does."""
    return {name: values for name, values in trained(settings)[0].items() if name in ("output/W", "output/b")}


def left_by_a_crash(settings):
    with pytest.raises(Error, match="ZeroDivisionError"):
        tflayers.train(BASE | settings, dynamic_learning_rate=lambda global_train_step: 0.1 / (2 - global_train_step))
    return checkpoints()


def task(settings):
    """Runs tf-train on the earlier run."""
    need_earlier_run()
    given = BASE | {"network": DECIDING, "model": EARLIER, "dev": DEV, "task": "eval"} | settings
    Path("config.py").write_text(f"from {__name__} import GIVEN\nglobals().update(GIVEN)")
    Path("old.hdf").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "GIVEN", given)
        with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
            if train_main(["config.py"]):
                raise Error(errors.getvalue())
    written = [path for path in Path().glob("*.hdf") if path.stat().st_size]
    return printed.getvalue(), files_here(), [[seq["data"].tolist() for seq in HDFDataset(path)] for path in written]


def taken_over(entry):
    need_earlier_run()
    network = {"output": OUTPUT, "lm_output": OUTPUT} | entry.pop("network", {})
    entries = {"one": {"filename": f"{EARLIER}.001", "prefix": "lm_"} | entry}
    config = config_of({"network": network, "preload_from_files": entries})
    return {name: array.tolist() for name, array in preloaded(config, first_epoch=False, training=False).items()}


def stepped(keywords):
    net = tflayers.compile({"output": OUTPUT}, EXTERN_DATA)
    trainer = tflayers.Trainer(net, **{"optimizer": "sgd", "learning_rate": 0.1} | keywords)
    for seq in TRAIN[:3]:
        trainer.step([seq])
    return {name: array.tolist() for name, array in net.get_params().items()}


def template(entry):
    data = tflayers.infer({"output": {"class": "copy", "from": "data"}}, {"data": entry}).layers["data"]
    return repr(data.dims), data.dtype, repr(data.sparse_dim), repr(data.feature_dim), repr(data.time_dim)


class Case(NamedTuple):
    observe: Any
    value: Any
    beside: Mapping = MappingProxyType({})  # what it needs in order to act. The run to compare with has that too.
    refusal: str | None = None
    cures: str | None = None  # the error that the run to compare with ends in


class Elsewhere(NamedTuple):
    file: str
    test: str


def result_of(observe, given):
    with contextlib.chdir(tempfile.mkdtemp(dir="..")):
        return observe({**given})


@pytest.fixture(scope="module")
def usual():
    """The results to compare with, each made once."""
    made = {}

    def usual(observe, beside):
        if (key := (observe, repr(beside))) not in made:
            made[key] = result_of(observe, beside)
        return made[key]

    return usual


def each(observe, beside=MappingProxyType({}), /, **values):
    return {name: Case(observe, value, beside) for name, value in values.items()}


TIME, FEATURES, CLASSES = Dim(None, name="time"), Dim(3, name="features"), Dim(4, name="classes")


def model_with(size):
    return lambda **_: rf.Linear(FEATURES, Dim(size))


def marking(name, kind="loss"):
    def step(*, model, extern_data, **_):
        getattr(rf.reduce_sum(model(extern_data["data"]), axis=model.out_dim), f"mark_as_{kind}")(name)

    return step


def widening(idx, net_dict):
    return net_dict | {"a": linear("data", 2)} if idx == 0 else None


MODULE = {"network": None, "extern_data": {"data": {"dims": [batch_dim, TIME, FEATURES]}}}
MODULE |= {"get_model": model_with(2), "train_step": marking("loss")}
COUNTED = {"extern_data": None, "num_inputs": 3, "num_outputs": 4}
PRETRAINING = {"network": STACK, "pretrain": True}
NEWBOB = {"learning_rate_control": "newbob"}
MULTI = {"learning_rate_control": "newbob_multi_epoch", "newbob_multi_num_epochs": 3}
FORWARD, SEARCH = {"task": "forward"}, {"task": "search", "search_output_layer": "best"}
OF_A_STEP = {
    "learning_rate": 0.2,
    "optimizer": {"class": "adam"},
    "accum_grad_multiple_step": 2,
    "gradient_noise": 0.1,
    "gradient_clip": 0.1,
    "gradient_clip_norm": 0.1,
    "gradient_clip_global_norm": 0.1,
    "mixed_precision": "bfloat16",
}
MOSTLY_UNKNOWN = {
    "extern_data": EXTERN_DATA | {"classes": {"vocab": {"labels": ["UNK", "a", "b", "c"]}}},
    "train": [{"data": np.eye(3), "classes": "a y z"}],
}
WORKERS, FUSION = "tests/training/test_workers.py", "tests/decoding/test_fusion.py"

SETTINGS = {
    **each(networks, network=STACK, extern_data=EXTERN_DATA | {"data": {"dim": 5}}),
    **each(networks, {"network": None, "get_network": lambda **_: STACK}, get_network=lambda **_: classifier()),
    **each(networks, MODULE, get_model=model_with(5), train_step=marking("other"), forward_step=marking("y", "output")),
    **each(networks, {"network": STACK}, pretrain=True),
    **each(networks, PRETRAINING, pretrain_construction_algo=widening, pretrain_repetitions=2),
    **each(networks, COUNTED, num_inputs=5, num_outputs=5, sparse_input=True),
    **each(networks, {"network": classifier(), "behavior_version": 0}, behavior_version=24),
    **each(networks, {"extern_data": EXTERN_DATA | {"other": {"dim": 2, "sparse": True}}}, target="other"),
    **each(batches, train=DEV, batch_size=7, batch_size_dev=4, max_seqs=1, batching="sorted", random_seed=2),
    **each(batches, max_seq_length=5, min_seq_length=3, chunking="4:2", context_window=3),
    "batch_seconds": Case(batches, 10, refusal="'batch_seconds' needs audio"),  # and see test_audio_batches
    **each(batches, {"chunking": 4}, min_chunk_size=2),
    **each(learned, **OF_A_STEP, adam=True, nadam=True, momentum=0.9, num_epochs=2),
    **each(learned, freeze="output/b", learning_rate_multipliers={"output": 2}, lora={"layers": "output"}),
    **each(learned, {"adam": True}, optimizer_epsilon=0.1),
    **each(learned, warmup_steps=5, learning_rate_schedule="cosine"),
    **each(learned, dynamic_learning_rate=lambda learning_rate: learning_rate / 2),
    **each(learned, import_model_train_epoch1=f"{EARLIER}.001", load=RENAMED),
    **each(learned, preload_from_files={"all": {"filename": RENAMED, "init_for_train": True}}),
    **each(trained, dev=DEV, eval=DEV, eval_datasets={"more": DEV}, calculate_exp_loss=True, device="gpu"),
    **each(trained, model="net", log="log", tf_log_dir="board", learning_rate_file="rates"),
    **each(
        trained, {"num_epochs": 2}, save_interval=2, cleanup_old_models={"keep_last_n": 0, "keep_best_n": 0, "keep": []}
    ),
    "start_epoch": Case(trained, 2, refusal="'start_epoch' is 2: that needs the checkpoint"),
    "stop_on_nonfinite_train_score": Case(
        trained, False, {"train": [*TRAIN, {"data": np.full((9, 3), np.nan), "classes": [0] * 9}]}, cures="non-finite"
    ),
    "max_unknown_share": Case(trained, 0.7, MOSTLY_UNKNOWN, cures="2 of 3 labels .* 'max_unknown_share'"),
    "allow_mismatch": Case(
        trained,
        ["output"],
        {
            "network": DECIDING
            | {
                "output": OUTPUT | {"from": "negated"},
                "negated": {"class": "eval", "from": "data", "eval": "-source(0)"},
            },
            "load": f"{EARLIER}.001",
            "num_epochs": 2,
        },
        cures="allow_mismatch = ",
    ),
    **each(left_by_a_crash, save_interval_seconds=1e-9),
    **each(rates, learning_rates=[0.5], learning_rate_control="newbob"),
    **each(
        rates,
        NEWBOB,
        learning_rate_control_error_measure="dev_error",
        learning_rate_control_relative_error_relative_lr=True,
        learning_rate_control_min_num_epochs_per_new_lr=3,
        min_learning_rate=0.3,
        newbob_learning_rate_decay=0.9,
        newbob_learning_rate_growth=1.1,
        learning_rate_decay=0.9,
        learning_rate_growth=1.1,
        newbob_relative_error_threshold=-0.1,
    ),
    **each(rates, NEWBOB | {"newbob_relative_error_threshold": -0.044}, newbob_relative_error_div_by_old=True),
    **each(rates, {"learning_rate_control": "newbob_abs"}, newbob_error_threshold=-0.2),
    **each(rates, MULTI, newbob_multi_num_epochs=2, newbob_multi_update_interval=1),
    **each(rates, MULTI | {"learning_rate_growth": 2}, newbob_relative_error_grow_threshold=-0.5),
    **each(rates, PRETRAINING, pretrain_learning_rate=0.5),
    **each(rates, PRETRAINING | NEWBOB | {"learning_rates": [0.5]}, use_learning_rate_control_always=True),
    **each(task, task="forward", load_epoch=1, epoch=1, eval_output_file="scores"),
    **each(task, FORWARD, forward_data=TRAIN, forward_output_layer="best", output_file="mine.hdf"),
    **each(task, FORWARD, forward_callback=lambda seq_tag, outputs: print(seq_tag)),
    "forward_override_hdf_output": Case(task, True, FORWARD | {"output_file": "old.hdf"}, cures="old.hdf exists"),
    **each(task, SEARCH, search_output_layer="worst", search_data=TRAIN, search_output_file="found"),
    **each(task, SEARCH, search_output_file_format="py"),
    "decoding": Elsewhere(FUSION, "test_each_option_changes_the_search_as_a_setting_and_as_a_flag"),
    "disabled_optimizations": Elsewhere(
        "tests/test_optimizations.py", "test_the_setting_reaches_the_network_and_a_wrong_name_is_refused"
    ),
    "recompute_activations": Elsewhere("tests/runtime/test_segments.py", "test_the_setting_reaches_the_trainer"),
    "num_devices": Elsewhere(WORKERS, "test_two_devices_take_the_step_of_the_joined_batch"),
    "trusted_network": Elsewhere(WORKERS, "test_two_hosts_take_the_same_step_on_a_trusted_network"),
    "worker_timeout_seconds": Elsewhere(__file__, "test_a_worker_waits_as_long_as_it_is_told"),
}


def within(observe, setting, base=MappingProxyType({}), **beside):
    """Observes the options of the dict that `setting` takes."""
    return lambda options: observe(beside | {setting: {**base, **options}})


def optimizer_cases(name):
    observe = within(stepped, "optimizer", {"class": name})
    if name == "sgd":
        return each(observe, momentum=0.9) | each(observe, {"momentum": 0.9}, nesterov=True)
    return each(observe, beta1=0.5, beta2=0.5, epsilon=0.1, **({"weight_decay": 0.5} if name == "adamw" else {}))


def pretrained(options):
    return networks({"network": options.pop("network", STACK), "pretrain": {"copy_output_layer": True} | options})


OWNERS = {
    "Settings": (Settings, SETTINGS),
    **{name: (cls, optimizer_cases(name)) for name, cls in OPTIMIZERS.items()},
    "pretrain": (
        Pretrain,
        {
            **each(pretrained, construction_algo=widening, repetitions=2, copy_param_mode="reset"),
            "output_layers": Case(pretrained, ["c"], refusal="the layer 'output' does not fit"),
            "input_layers": Case(
                pretrained, ["data:classes"], {"network": STACK | {"a": linear("data:classes")}}, cures="does not fit"
            ),
        },
    ),
    "decoding": (DecodingOptions, dict.fromkeys(DecodingOptions.fields, SETTINGS["decoding"])),
    "lora": (
        Lora,
        each(within(trained, "lora", {"layers": "a"}, network=STACK), layers="b", rank=2, alpha=2, also_train="c"),
    ),
    "repetitions": (Repeated, each(within(pretrained, "repetitions"), default=2, final=2)),
    "preload_from_files": (
        Preload,
        {
            **each(taken_over, filename=RENAMED, init_for_train=True),
            **each(taken_over, ignore_params=["lm_output/b"], ignore_params_prefixes=["output/W"]),
            **each(taken_over, {"ignore_missing": True}, prefix="", var_name_mapping={"output/b": "other"}),
            "ignore_missing": Case(taken_over, True, {"prefix": ""}, cures="it lacks 'lm_output/W'"),
        },
    ),
    "cleanup_old_models": (
        Cleanup,
        each(within(kept, "cleanup_old_models", {"keep": []}), keep_last_n=1, keep_best_n=1, keep=[3]),
    ),
    "extern_data": (
        DataKeyOptions,
        {
            **each(template, {"dim": 3}, dim=5, dtype="float64", sparse=True, shape=(3,), batch_dim_axis=1),
            **each(template, {"dim": 3}, dims=[batch_dim, FEATURES], dim_tags=[batch_dim, FEATURES]),
            **each(template, {"dim": 3}, same_dim_tags_as={"T": TIME}),
            **each(template, {"shape": (None, None, 3)}, time_dim_axis=2),
            **each(template, {"sparse": True}, sparse_dim=CLASSES, vocab={"labels": ["a", "b"]}),
            "default": Elsewhere("tests/export/test_defaults.py", "test_a_key_with_a_default_may_be_left_out"),
            **each(template, {"shape": (None, 3, 3)}, feature_dim_axis=2),
            **each(template, {"dims": [batch_dim, TIME, FEATURES, CLASSES]}, feature_dim=FEATURES),
        },
    ),
}
TRAINER = {**each(stepped, **OF_A_STEP), "replicas": SETTINGS["num_devices"]}
TRAINER["recompute_activations"] = SETTINGS["recompute_activations"]
TRAINER["unknown_labels"] = Elsewhere(
    "tests/decoding/test_error_rates.py", "test_an_unknown_label_is_never_right_in_any_loss"
)
CASES = {f"{owner}.{name}": case for owner, (_, cases) in OWNERS.items() for name, case in cases.items()}
CASES |= {f"Trainer.{name}": case for name, case in TRAINER.items()}
INERT_CASES = {
    "Settings.start_batch": Case(trained, 0),
    "pretrain.copy_output_layer": Case(pretrained, "ifpossible"),
    "extern_data.available_for_inference": Case(template, False, {"dim": 3}),
    "extern_data.name": Case(template, "mine", {"dim": 3}),
}


def option_classes_in(kind):
    own = {kind} if isinstance(kind, type) and issubclass(kind, Options) else set()
    parts = field_types(kind).values() if own else getattr(kind, "__args__", ())
    return own.union(*map(option_classes_in, parts))


def test_every_option_has_a_case():
    options = {f"{owner}.{name}" for owner, (cls, _) in OWNERS.items() for name in cls.fields}
    options |= {f"Trainer.{name}" for name in list(inspect.signature(tflayers.Trainer).parameters)[1:]}
    assert sorted([*CASES, *INERT_CASES]) == sorted(options)
    assert INERT_CASES.keys() == INERT.keys() & options
    assert option_classes_in(Settings) <= {cls for cls, _ in OWNERS.values()}


@pytest.mark.parametrize("option", CASES)
def test_an_option(option, usual):
    case, name = CASES[option], option.partition(".")[2]
    if isinstance(case, Elsewhere):
        tree = ast.parse((Path(__file__).parents[2] / case.file).read_text(encoding="utf-8"))
        assert case.test in [getattr(node, "name", None) for node in tree.body]
        return
    if name == "device" and tf.config.get_visible_devices("GPU"):
        pytest.skip("where there is a GPU, it is the default")
    given = {**case.beside, name: case.value}
    if case.cures:
        with pytest.raises(Error, match=case.cures):
            usual(case.observe, case.beside)
    before = None if case.cures else usual(case.observe, case.beside)
    if case.refusal:
        with pytest.raises(Error, match=case.refusal):
            result_of(case.observe, given)
    else:
        assert result_of(case.observe, given) != before


@pytest.mark.parametrize("option", INERT_CASES)
def test_an_option_that_cannot_matter(option, usual):
    observe, value, beside, *_ = INERT_CASES[option]
    assert result_of(observe, {**beside, option.partition(".")[2]: value}) == usual(observe, beside)


@pytest.mark.parametrize(
    ("observe", "beside"),
    [(one, {}) for one in (networks, batches, rates, kept, trained, left_by_a_crash, task)]
    + [(task, FORWARD), (task, SEARCH)],
)
def test_ignored_settings_change_nothing(observe, beside, usual):
    """This also shows that the other tests see no difference where there is none."""
    assert result_of(observe, dict.fromkeys(IGNORED, 1) | beside) == usual(observe, beside)


@pytest.mark.parametrize("observe", [stepped, taken_over])
def test_the_same_options_give_the_same_result(observe, usual):
    assert result_of(observe, {}) == usual(observe, {})


def test_a_worker_waits_as_long_as_it_is_told(monkeypatch):
    cluster = {"cluster": {"worker": ["localhost:1", "localhost:2"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    with pytest.raises(Error, match=r"waited 0\.1 s \(worker_timeout_seconds\)"):
        tflayers.train(BASE, worker_timeout_seconds=0.1)


# Refusals


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_setting_of_returnn_that_would_change_the_result_is_refused_unless_it_is_off(name):
    for off in UNSUPPORTED[name]:
        assert config_of({name: off}).warnings == ()
    for on in (True, 5, "other", {"a": 1}, print):
        if on not in UNSUPPORTED[name]:
            with pytest.raises(Error, match=f"the setting '{name}' is not supported. {re.escape(FIXES.get(name, ''))}"):
                config_of({name: on})


def test_check_names_them_all_at_once(capsys):
    assert FIXES.keys() <= UNSUPPORTED.keys()
    lines = [f"{name} = {BASE[name]}" for name in ("network", "extern_data")] + [f"{name} = 5" for name in UNSUPPORTED]
    Path("config.py").write_text("\n".join(lines))
    assert main(["check", "config.py"]) == 2
    assert re.findall(r"the setting '(\w+)' is not supported", capsys.readouterr().err) == list(UNSUPPORTED)


@pytest.mark.parametrize("name", WARNED)
def test_a_skipped_setting_gets_a_warning(name):
    assert config_of({name: True}).warnings == (f"settings: the setting '{name}' is not supported, and is skipped",)


@pytest.mark.parametrize(
    ("observe", "name"),
    [(pretrained, name) for name in Pretrain.unsupported] + [(taken_over, name) for name in Preload.unsupported],
)
def test_an_unsupported_option_is_refused(observe, name):
    with pytest.raises(Error, match=f"the option '{name}' is not supported"):
        observe({name: True})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": {"class": "adam", "eps": 0.1, "epsilon": 0.2}}, "'eps' and 'epsilon' both give 'epsilon'"),
        ({"optimizer": {"class": "adam", "betas": (0.1, 0.2), "beta_2": 0.3}}, "'betas' and 'beta_2' both give"),
        ({"optimizer": {"class": "GradientDescent", "nesterov": True}}, "it needs a 'momentum' above 0"),
        ({"optimizer": {"class": "momentum"}}, "it needs a 'momentum' above 0"),
        ({"network": STACK, "pretrain": {"output_layers": ["output", "c"]}}, "takes one of 'output_layers'"),
        ({"load": f"{EARLIER}.001", "import_model_train_epoch1": RENAMED}, "both say where training starts"),
        ({"load": RENAMED, "import_model_train_epoch1": RENAMED}, "both say where training starts"),
    ],
)
def test_a_combination_that_would_drop_an_option_is_refused(settings, message):
    with pytest.raises(Error, match=message):
        trained(settings | {"num_epochs": 2})


@pytest.mark.parametrize(
    "changes",
    [{"save_interval": 2}, {"start_epoch": 2}, {"num_devices": 2}, {"trusted_network": True}, {"learning_rates": [1]}],
    ids=str,
)
def test_a_network_cannot_change_what_is_read_once_for_a_run(changes):
    with pytest.raises(Error, match=f"'#config' cannot change the setting '{next(iter(changes))}'"):
        config_of({"network": {"output": OUTPUT, "#config": changes}})


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ({"dims": [batch_dim, TIME, FEATURES], "dim_tags": [batch_dim, FEATURES]}, "dim_tags"),
        ({"dims": [batch_dim, TIME, FEATURES], "shape": (None, 5)}, "shape"),
        ({"dims": [batch_dim, TIME, FEATURES], "batch_dim_axis": 1}, "batch_dim_axis"),
        ({"dims": [batch_dim, FEATURES, CLASSES], "feature_dim": FEATURES, "feature_dim_axis": 2}, "feature_dim_axis"),
        ({"dim": 4, "sparse": False, "sparse_dim": CLASSES}, "sparse_dim"),
        ({"dim": 4, "sparse": True, "feature_dim": FEATURES}, "feature_dim"),
    ],
)
def test_entries_of_extern_data_that_contradict_each_other_are_refused(entry, name):
    with pytest.raises(Error, match=f"extern_data 'data': .*'{name}'"):
        template(entry)


def test_extern_data_may_have_no_time_axis():
    assert template({"dim": 3, "time_dim_axis": None})[-1] == "None"


# Settings that another leaves without effect


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "sgd", "adam": True, "nadam": True}, "'adam', 'nadam' have no effect beside 'optimizer'"),
        ({"adam": True, "nadam": True}, "'nadam' has no effect beside 'adam'"),
        ({"adam": True, "momentum": 0.9}, "'momentum' has no effect with this optimizer"),
        ({"optimizer": {"class": "sgd", "momentum": 0.5}, "momentum": 0.9}, "'momentum' has no effect"),
        ({"optimizer_epsilon": 0.1}, "'optimizer_epsilon' has no effect with this optimizer"),
        ({"pretrain_repetitions": 2}, "'pretrain_repetitions' has no effect without 'pretrain'"),
        ({"pretrain": {"repetitions": 3}, "pretrain_repetitions": 2}, "'pretrain_repetitions' has no effect beside"),
        (
            {"pretrain": {"construction_algo": "from_input"}, "pretrain_construction_algo": widening},
            "'pretrain_construction_algo' has no effect beside",
        ),
        (
            {"pretrain": {"construction_algo": "no_network_modifications", "input_layers": ["a"]}},
            "'input_layers' has no effect in 'pretrain'",
        ),
        (
            {"pretrain": True, "pretrain_learning_rate": 1, "use_learning_rate_control_always": True},
            "'pretrain_learning_rate' has no effect beside",
        ),
        ({"num_outputs": 9}, "'num_outputs' has no effect beside 'extern_data'"),
        ({"get_network": lambda **_: STACK}, "'network' has no effect beside 'get_network'"),
        ({"batching": "sorted", "train": lambda: (yield)}, "'batching' has no effect because the dataset"),
        (
            {"batching": "sorted", "train": {"class": "HDFDataset", "files": "a", "seq_ordering": "random"}},
            "'batching' has no effect because the dataset",
        ),
        (NEWBOB | {"learning_rate_decay": 0.9, "newbob_learning_rate_decay": 0.8}, "beside 'learning_rate_decay'"),
        (NEWBOB | {"learning_rate_growth": 2, "newbob_learning_rate_growth": 3}, "beside 'learning_rate_growth'"),
    ],
)
def test_an_idle_setting_gets_a_warning(settings, message):
    (warning,) = config_of(settings).warnings
    assert message in warning


@pytest.mark.parametrize("option", [name for name, case in SETTINGS.items() if isinstance(case, Case)])
def test_a_setting_that_acts_gets_none(option):
    assert config_of({**SETTINGS[option].beside, option: SETTINGS[option].value}).warnings == ()


OF_A_CONTROL = [name for name, case in SETTINGS.items() if "learning_rate_control" in getattr(case, "beside", ())]


@pytest.mark.parametrize("name", OF_A_CONTROL)
@pytest.mark.parametrize("control", ["constant", "newbob", "newbob_abs", "newbob_multi_epoch"])
def test_under_each_control_a_setting_acts_or_gets_a_warning(control, name):
    case = SETTINGS[name]
    beside = {"newbob_multi_num_epochs": 1} if control == "newbob_multi_epoch" else {}
    beside |= {**case.beside, "learning_rate_control": control}
    given = beside | {name: case.value}
    is_named = any(repr(name) in warning for warning in config_of(given).warnings)
    assert is_named == (rates(given) == rates(beside))


def test_a_function_that_drops_the_controls_rate_gets_a_warning():
    with pytest.warns(NetworkWarning, match="the control 'newbob' has no effect"):
        rates(NEWBOB | {"dynamic_learning_rate": lambda epoch: 1 / epoch})


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("ignore_params", ["output/b"], ["output/bias"]),
        ("ignore_params_prefixes", ["lm_out"], ["lm/"]),
        ("var_name_mapping", {"lm_output/b": "output/b"}, {"out/b": "output/b"}),
    ],
)
def test_a_preloading_name_that_fits_no_parameter_gets_a_warning(name, right, wrong):
    def check(value):
        entry = {"filename": RENAMED, "prefix": "lm_", "init_for_train": True, name: value}
        check_preloading(
            config_of({"network": {"lm_output": OUTPUT}, "preload_from_files": {"a": entry}}), first_epoch=True
        )

    need_earlier_run()
    with warnings.catch_warnings(action="error"):
        check(right)
    with pytest.warns(NetworkWarning, match=f"{next(iter(wrong))!r} in '{name}' fits no parameter"):
        check(wrong)


def test_a_batch_size_that_counts_sequences_gets_a_warning(capsys):
    tflayers.train(BASE, batch_size=2)
    assert "batch_size counts frames. For 2 sequences a batch, set max_seqs = 2" in "".join(capsys.readouterr())


# tflayers.train

UNVERSIONED = {name: value for name, value in BASE.items() if name != "behavior_version"}


@pytest.mark.parametrize("optimizer", ["momentum", "sgd"])
def test_the_global_momentum_reaches_the_optimizer(optimizer, usual):
    got = result_of(learned, {"optimizer": {"class": optimizer}, "momentum": 0.9})
    assert got == usual(learned, {"optimizer": {"class": "sgd", "momentum": 0.9}}) != usual(learned, {})


def test_train_refuses_a_keyword_that_nothing_reads():
    with pytest.raises(Error, match=r"'grad_clip' is no setting\. Did you mean 'gradient_clip'"):
        tflayers.train(BASE, grad_clip=5)
    Path("config.py").write_text(f"network, extern_data = {BASE['network']}, {EXTERN_DATA}\nconfig.int('width', 1)")
    with pytest.raises(Error, match=r"^config.py: 'depth' is no setting"):
        tflayers.train("config.py", width=2, depth=2)
    assert files_here() == ["config.py"]


def test_train_assumes_version_24_and_a_config_file_0():
    settings = UNVERSIONED | {"network": classifier()}
    assert "hidden/bias" in tflayers.train(settings).load().get_params()
    Path("config.py").write_text("")
    assert "hidden/bias" not in tflayers.train("config.py", **settings | {"model": "old"}).load().get_params()
    with pytest.raises(Error, match="behavior_version=0"):
        tflayers.train(settings, model="old", num_epochs=2)


def test_train_asks_for_the_version_of_a_checkpoint_without_a_record():
    history_with(config_of({}), [{}])
    with pytest.raises(Error, match=r"does not say its behavior_version.* pass behavior_version=0"):
        tflayers.train(UNVERSIONED, num_epochs=2)
