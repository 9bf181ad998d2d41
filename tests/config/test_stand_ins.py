import builtins
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import tflayers
from tflayers import Error
from tflayers.config.returnn import helpers, modules
from tflayers.lazy import tf

IMPORTS = """
import TFUtil, Util, returnn.tf.compat
import returnn.tf.util.basic as basic
from Pretrain import WrapEpochValue
from returnn.config import get_global_config
from returnn.tensor import Dim, batch_dim
from returnn.tf.util.data import Data, DimensionTag
from returnn.tf import compat
assert get_global_config() is config and basic.where_bc is TFUtil.where_bc and compat is returnn.tf.compat
assert Util.PY3 and Util.cf("a") == "a"
time = DimensionTag(kind=DimensionTag.Types.Spatial, description="time")
extern_data["data"]["same_dim_tags_as"] = {"t": time}
network["hidden"] = {"class": "eval", "eval": "source(0)", "out_type": lambda **_: Data("x", shape=(None, 7), dim=7)}
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Another `returnn`, on the path and imported."""
    (tmp_path / "site" / "returnn").mkdir(parents=True)
    (tmp_path / "site" / "returnn" / "__init__.py").write_text("")
    (tmp_path / "site" / "returnn" / "extern.py").write_text("")
    (tmp_path / "site" / "TFUtil.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield importlib.import_module("returnn")
    del sys.modules["returnn"]


def test_imports_lead_to_ours_and_leave_no_trace(load, installed):
    before = (builtins.__import__, list(sys.meta_path))
    config = load(IMPORTS + "import importlib\nassert importlib.import_module('returnn.tf.compat') is compat")
    assert (config.names["Dim"], config.plan.layers["hidden"].dim) == (tflayers.Dim, 7)
    with pytest.raises(Error, match=r"line 12: the import 'returnn.extern.other' is not supported"):
        load("import returnn.extern.other as other\nother.run()")
    assert (builtins.__import__, sys.meta_path) == before
    assert [name for name in sys.modules if name.partition(".")[0] in modules.ROOTS] == ["returnn"]
    assert sys.modules["returnn"] is installed and "__tflayers_config__" not in sys.modules


def test_files_beside_the_config_get_them_too_and_may_have_such_a_name(load, monkeypatch):
    Path("Util.py").write_text("import tensorflow as tf\ndef later():\n import TFUtil\n return TFUtil.where_bc")
    config = load("import Util")
    monkeypatch.delitem(sys.modules, "Util")
    with config.active():
        assert config.names["Util"].later() is helpers.where_bc
    assert config.names["Util"].tf.log(1.0) == 0
    assert not hasattr(sys.modules["tensorflow"], "log")


def test_an_import_that_may_fail_does(load):
    config = load("try:\n from TFUtil import OpCodeCompiler\nexcept ImportError:\n max_seqs = 3")
    assert (config.settings.max_seqs, config.warnings) == (3, ())


def test_an_unsupported_import_stops_training_only_if_that_needs_it(load):
    more = "def warp(x):\n from TFUtil import dense_image_warp\ndef transform(x):\n return warp(x)\n"
    assert load(more).warnings == (
        "my.config: line 13: the import 'TFUtil.dense_image_warp' is not supported. Remove it, or write your own. "
        "(Training does not need it.)",
    )
    formula = "self.network.get_config().typed_value('transform')(source(0))"
    with pytest.raises(Error, match=r"^my.config: line 13: the import 'TFUtil.dense_image_warp'"):
        load(more + f"network['hidden'] = {{'class': 'eval', 'eval': {formula!r}}}")


@pytest.mark.parametrize("line", ["from LmDataset import Lexicon", "import no_such_package as Lexicon"])
def test_an_import_at_the_top_stops_a_config_only_if_it_is_used(load, line):
    more = f"{line}\ndef spell(source, **_):\n return Lexicon(source(0))\n"
    config = load(more)
    (warning,) = config.warnings
    assert "line 12: the import" in warning and warning.endswith("(Training does not need it.)")
    with pytest.raises(Error, match="line 12: the import"):
        config.names["spell"](print)
    for use in ("network['hidden'] = {'class': 'eval', 'eval': spell}", "Lexicon()", "spell(str)"):
        with pytest.raises(Error, match="line 12: the import"):
            load(more + use)


def test_the_refusal_of_an_op_in_cpp_shows_the_line_to_change(load):
    with pytest.raises(Error, match="'custom_score_combine': 'merge_equal'"):
        load("from TFUtil import OpCodeCompiler\nOpCodeCompiler()")


def test_a_network_that_is_built_for_one_task_need_not_work_for_the_other(load):
    more = """
searches = config.value("task", "train") == "search"
unit = {
    "prob": {"class": "softmax", "from": "prev:output", "n_out": 3, "loss": "ce"},
    "output": {"class": "choice", "from": "prob" if searches else ":i", "beam_size": 2, "search": searches or None},
}
extern_data["classes"] = {"dim": 3, "sparse": True}
network = {"output": {"class": "rec", "from": [], "unit": unit, "max_seq_len": 3}}
"""
    training, search = load(more), load(more, task="search")
    assert "(To search, the config needs `++task search`.)" in training.warnings[0]
    assert training.plan.objectives and search.search_plan.port("output")
    for plan, message in ((training.search_plan, "task search"), (search.plan, "can only search")):
        with pytest.raises(Error, match=message):
            plan.port("output")


def test_every_name_on_offer_exists():
    lacking = [modules.lacking(module, names) for module, names in modules._OFFERED.items()]
    assert lacking and not any(lacking)


def test_the_frontend_is_ours_with_its_submodules(load):
    more = """
import importlib
import returnn.frontend as rf
import returnn.frontend.encoder.conformer
from returnn import frontend
from returnn.frontend.decoder.transformer import FeedForward
init = importlib.import_module("returnn.frontend.init")
found = [rf, frontend, returnn.frontend.encoder.conformer, FeedForward, init]
"""
    found, ours = load(more).names["found"], importlib.import_module("tflayers.frontend")
    assert found == [ours, ours, ours.encoder.conformer, ours.decoder.transformer.FeedForward, ours.init]
    assert ours.encoder.conformer.__spec__.name == "tflayers.frontend.encoder.conformer"
    with pytest.raises(Error, match=r"the import 'returnn.layers.nothing' is not supported"):
        load("from returnn.layers import nothing\nnothing()")


def test_names_of_the_frontend_come_from_returnns_submodules_too(load):
    homes = {"attention": "SelfAttention", "dims": "range_over_dim", "linear": "Linear", "module": "Module"}
    homes |= {"parameter": "Parameter", "run_ctx": "get_run_ctx", "cond": "cond", "signal": "stft"}
    names = load("\n".join(f"from returnn.frontend.{module} import {name}" for module, name in homes.items())).names
    assert all(names[name] is getattr(tflayers.frontend, name) for name in homes.values())
    assert load("from returnn.frontend.audio.specaugment import mask").names["mask"] is tflayers.frontend.audio.mask
    with pytest.raises(Error, match=r"returnn\.frontend\.dropout is a function here"):
        load("import importlib\nimportlib.import_module('returnn.frontend.dropout')")
    assert callable(tflayers.frontend.dropout)


def test_the_helpers():
    x = tf.constant([[1, 2], [3, 4]])
    assert helpers.where_bc([True, False], x, 0).numpy().tolist() == [[1, 0], [3, 0]]
    assert helpers.tile_transposed(x, 1, 2).numpy().tolist() == [[1, 1, 2, 2], [3, 3, 4, 4]]
    assert tf.gather_nd(x, helpers.nd_indices([[1, 1], [0, 1]])).numpy().tolist() == [[2, 2], [3, 4]]
    assert helpers.get_shape(x) == [2, 2]
    assert set(np.unique(helpers.dropout(tf.ones(500), 0.25))) == {0, 4}


def test_cleanup_env_var_path(monkeypatch):
    monkeypatch.setenv("SOME_PATH", "/a/b:/ab:/c:/a")
    helpers.cleanup_env_var_path("SOME_PATH", "/a")
    assert helpers.os.environ["SOME_PATH"] == "/ab:/c"
