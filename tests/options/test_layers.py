"""No option of a layer, a cell or a loss is accepted and then dropped."""

import functools
import typing

import numpy as np
import pytest
import tensorflow as tf

from tests.inert_options import INERT
from tests.options.cases import CHECKPOINT, OWNERS, Given, Needs, Refused, layer_of, network_of
from tests.options.observing import Observed
from tflayers import Error
from tflayers.compiler.common_options import CommonOptions, InputOptions
from tflayers.layers.core.layer import LAYERS, is_builtin
from tflayers.layers.loop import LoopLayer
from tflayers.layers.losses import LOSSES
from tflayers.layers.recurrent import UNITS
from tflayers.options import Options, field_types


def _nested(kind):
    if isinstance(kind, type) and issubclass(kind, Options):
        return [kind]
    return [cls for part in typing.get_args(kind) for cls in _nested(part)]


def _registered():
    """Each class with options, and the name of its owner. A dict of options goes by the option that takes it."""
    names = {cls: cls.class_name for cls in LAYERS.values() if is_builtin(cls)}
    names |= {cls: name for name, cls in reversed([*UNITS.items(), *LOSSES.items()]) if is_builtin(cls)}
    names |= {LoopLayer: "loop", CommonOptions: "common", InputOptions: "common"}
    todo = list(names)
    for cls in todo:
        for option, kind in field_types(cls).items():
            new = [inner for inner in _nested(kind) if inner not in names]
            names |= dict.fromkeys(new, option)
            todo += new
    return names


REGISTERED = _registered()
# For any other option, a run that fails shows no effect but a broken case.
_DECIDE_WHETHER_IT_FAILS = {
    "clip_to_valid",
    "filter_invalid_indices",
    "pad_to_multiples",
    "control_dependencies_on_output",
}


def _is_inert(cls, option):
    """A class that derives from another has its entries too."""
    return any(f"{REGISTERED[base]}.{option}" in INERT for base in cls.__mro__ if base in REGISTERED)


def test_every_option_has_a_case_or_cannot_matter():
    wanted = {f"{owner}.{name}" for cls, owner in REGISTERED.items() for name in cls.fields if not _is_inert(cls, name)}
    assert {f"{owner}.{name}" for owner, case in OWNERS.items() for name in case.values} == wanted


def test_the_list_names_only_options_that_exist():
    known = {f"{owner}.{name}" for cls, owner in REGISTERED.items() for name in cls.fields}
    assert {key for key in INERT if key.partition(".")[0] in OWNERS} <= known


@pytest.fixture(scope="module", autouse=True)
def checkpoints(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("options"))
        for value, prefix in enumerate((CHECKPOINT, f"{CHECKPOINT}2")):
            arrays = [np.full((4, 4), 2 * value + shift, np.float32) for shift in (1, 2)]
            tf.raw_ops.SaveV2(
                prefix=prefix, tensor_names=["old/output/W", "output/W"], shape_and_slices=["", ""], tensors=arrays
            )
        yield


@functools.lru_cache(1)
def _seen(owner):
    """An owner's cases come one after another, and many compare with the same network."""
    return []


def observed(owner, options):
    layer = layer_of(owner, options)
    for other, result in _seen(owner):
        if other == layer:
            return result
    _seen(owner).append((layer, result := Observed(network_of(layer))))
    return result


@pytest.mark.parametrize(("owner", "option"), [(owner, name) for owner in OWNERS for name in OWNERS[owner].values])
def test_an_option_changes_a_result_or_is_refused(owner, option):
    case = OWNERS[owner].values[option]
    case = case if isinstance(case, Given) else Given(case)
    before, options = observed(owner, case.others), case.others | {option: case.value}
    if isinstance(case, Refused):
        with pytest.raises(Error, match=option):
            observed(owner, options)
    elif isinstance(case, Needs):
        after = observed(owner, options).plan
        assert {*after.layers} > {*before.plan.layers} or {*after.ports} > {*before.plan.ports}
    else:
        assert (after := observed(owner, options)).differs_from(before)
        assert not (before.has_failed or after.has_failed) or option in _DECIDE_WHETHER_IT_FAILS
