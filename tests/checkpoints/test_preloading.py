import numpy as np
import pytest

from tests.networks import EXTERN_DATA, linear, sequences
from tests.training.records import config_of
from tflayers import Error, NetworkWarning, compile
from tflayers.checkpoints.io import save_arrays
from tflayers.checkpoints.param_transfer import carried_over
from tflayers.checkpoints.preloading import check_preloading, preloaded

NETWORK = {
    "lm_a": linear("data", 3),
    "xlm_a": linear("lm_a", 3),
    "sub": {
        "class": "subnetwork",
        "from": "xlm_a",
        "subnetwork": {"lm_a": linear("data", 3), "output": linear("lm_a")},
    },
    "output": {"class": "softmax", "from": "sub", "loss": "ce"},
}
BOTH = {"lm_a/W": 1, "lm_a/b": 1, "sub/lm_a/W": 2}


@pytest.fixture(autouse=True)
def checkpoints(experiment):
    save_arrays("one", {"a/W": np.full((3, 3), 1), "a/b": np.full(3, 1), "sub/a/W": np.full((3, 3), 2), "c": [3] * 3})
    save_arrays("two", {"a/b": np.full(3, 4), "sub/a/b": np.full(3, 5), "output/b": np.zeros(9)})


def loaded(entries, *, first_epoch=False, training=False, **settings):
    config = config_of(network=NETWORK, preload_from_files=entries, **settings)
    check_preloading(config, first_epoch=first_epoch, training=training)
    return {name: x.flat[0] for name, x in preloaded(config, first_epoch=first_epoch, training=training).items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"ignore_missing": True}, BOTH),
        ({"ignore_params": ["sub/lm_a/b"], "filename": "one.index"}, BOTH),
        ({"ignore_params": {"sub/a/b"}}, BOTH),
        ({"ignore_params_prefixes": ["sub/"]}, {"lm_a/W": 1, "lm_a/b": 1}),
        ({"var_name_mapping": {"sub/a/b": "c", "lm_a/b": "c"}}, BOTH | {"lm_a/b": 3, "sub/lm_a/b": 3}),
    ],
)
def test_options(options, expected):
    assert loaded({"lm": {"filename": "one", "prefix": "lm_"} | options}) == expected


def test_the_first_entry_by_name_wins():
    entries = {"b": {"filename": "two", "prefix": "lm_"}, "c": None}
    entries["a"] = {"filename": "one", "prefix": "lm_", "ignore_missing": True}
    assert loaded(entries) == BOTH | {"sub/lm_a/b": 5}


@pytest.mark.parametrize(("when", "expected"), [(True, [1, 0, 0]), (False, [0, 0, 1]), ("always", [1, 1, 1])])
def test_when_an_entry_loads(when, expected):
    entries = {"lm": {"filename": "one", "prefix": "lm_", "ignore_missing": True, "init_for_train": when}}
    moments = [{"first_epoch": True, "training": True}, {"training": True}, {}]
    assert [bool(loaded(entries, **moment)) for moment in moments] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filename": "three"}, "there is no checkpoint three"),
        ({"filename": "one", "prefix": "lm/"}, "no parameter has the prefix 'lm/'"),
        ({"filename": "one", "prefix": "lm_"}, "it lacks 'sub/a/b'"),
        ({"filename": "two", "ignore_missing": True}, r"'output/b' is \(9,\) there, and 'output/b' is \(4,\)"),
        ({"filename": "one", "ignore_mising": True}, "Did you mean 'ignore_missing'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(Error, match=f"preload_from_files.*{message}"):
        loaded({"lm": options})


def test_loading_nothing_is_not_silent():
    with pytest.warns(NetworkWarning, match="nothing is preloaded from one"):
        assert loaded({"lm": {"filename": "one", "ignore_missing": True}}) == {}


def test_an_imported_model_must_be_whole():
    with pytest.raises(Error, match=r"import_model_train_epoch1.*it lacks"):
        loaded({}, first_epoch=True, training=True, import_model_train_epoch1="one")
    assert loaded({}, training=True, import_model_train_epoch1="gone") == {}


@pytest.mark.parametrize(
    ("mode", "same", "grown"),
    [("reset", 0, [[0, 0, 0]]), ("ifpossible", 1, [[0, 0, 0]]), ("subset", 1, [[1, 2, 0]])],
)
def test_copy_param_modes(mode, same, grown):
    old = {"same": np.array(1), "grown": np.array([[1, 2], [3, 4]]), "gone": np.array(1), "rank": np.ones(2)}
    new = {"same": np.array(0), "grown": np.zeros((1, 3)), "added": np.array(7), "rank": np.zeros((1, 1))}
    got = {name: array.tolist() for name, array in carried_over(old, new, mode).items()}
    assert got == {"same": same, "grown": grown, "added": 7, "rank": [[0]]}
    assert not new["grown"].any()


@pytest.mark.parametrize("unit", ["nativelstm2", "standardlstm", "gru"])
def test_a_grown_network_still_computes_what_it_learnt(unit):
    def net(size):
        cell = {"class": "rec", "unit": unit, "n_out": size}
        network = {
            "a": linear("data", size),
            "b": linear("data", size + 1),
            "both": {"class": "copy", "from": ["a", "b"]},
            "cell": cell | {"from": "both", "dropout": 0.1},
            "output": linear(["cell", "a"]),
        }
        return compile(network, EXTERN_DATA)

    small, large = net(2), net(3)
    zeros = {name: 0 * array for name, array in large.get_params().items()}
    large.set_params(carried_over(small.get_params(), zeros, "subset", plans=(small.plan, large.plan)))
    np.testing.assert_allclose(*(one.run(sequences([5]))[0]["output"] for one in (small, large)), atol=1e-6)
