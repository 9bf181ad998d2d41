# mypy: disable-error-code="import-not-found, import-untyped"
"""Runs a case in RETURNN."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import returnn.tensor
import tensorflow as tf
from returnn.config import Config, global_config_ctx
from returnn.log import log
from returnn.tf.layers.base import LayerBase
from returnn.tf.layers.basic import get_layer_class, get_layer_class_name_list, get_loss_class
from returnn.tf.network import TFNetwork
from returnn.util.basic import BehaviorVersion

import tflayers
from tflayers.layers.core.layer import Layer
from tflayers.layers.loop import LoopLayer
from tflayers.layers.losses import Loss
from tools.compare_with_returnn.case import Case, Output, Result, gradients_of, mapped, new_session, probe

log.initialize(verbosity=[0])
v1 = tf.compat.v1
_FIXED_OPTIONS = {"softmax": "activation", "eval": "kind"}  # which the class passes to its base itself


def _use_version_2() -> None:
    v1.enable_control_flow_v2()
    v1.enable_v2_tensorshape()


_use_version_2()  # importing RETURNN has turned it off for the process
v1.enable_eager_execution()  # and this, which tflayers needs to try out a formula


@contextmanager
def _version_1() -> Iterator[None]:
    v1.disable_control_flow_v2()
    v1.disable_v2_tensorshape()
    try:
        yield
    finally:
        _use_version_2()


def is_known(cls: Any, option: str | None) -> bool:
    """Whether RETURNN has that class or, if one is given, that option of it."""
    names = _option_names(cls)
    return names is None or (bool(names) if option is None else option in names)


@functools.cache
def _option_names(cls: Any) -> set[str] | None:
    if issubclass(cls, Layer):
        name = "rec" if cls is LoopLayer else cls.class_name
        theirs = get_layer_class(name) if name in get_layer_class_name_list() else None
    elif issubclass(cls, Loss):
        try:
            theirs = get_loss_class(cls.class_name)
        except Exception:  # which is what it raises for an unknown name
            theirs = None
    else:
        return None
    bases = [base for base in theirs.__mro__ if base not in (object, LayerBase)] if theirs else []
    names = {name for base in bases for name in inspect.signature(base.__init__).parameters}
    return names - {_FIXED_OPTIONS.get(cls.class_name)}


def run(case: Case) -> Result:
    BehaviorVersion.set(case.behavior_version)
    extern_data, network = mapped(_converter(), [case.extern_data, case.network])
    config, is_search = Config({"extern_data": extern_data, "device": "cpu"}), case.mode == "search"
    with _version_1(), tf.Graph().as_default(), global_config_ctx(config), new_session() as session:
        net = TFNetwork(config=config, train_flag=case.mode == "train", eval_flag=not is_search, search_flag=is_search)
        net.construct_from_dict(network)
        data = {name: net.get_layer(name).output for name in ([*case.layers][-1:] if is_search else case.layers)}
        outputs = {name: _cut(one) for name, one in data.items()}
        loss, l2 = (
            tf.cast(0 if is_search else get(), tf.float32) for get in (net.get_total_loss, net.get_total_constraints)
        )
        inputs = {f"data:{key}": one.placeholder for key, one in net.extern_data.data.items()}
        trained = {variable.op.name: variable for variable in net.get_trainable_params()}
        gradients = {} if is_search else gradients_of(loss + l2 + probe(list(outputs.values())), trained | inputs)

        variables = {variable.op.name: variable for variable in net.get_params_list()}
        shapes = {name: tuple(variable.shape.as_list()) for name, variable in variables.items()}
        values = {
            one.initializer.inputs[1]: case.parameter(name, shapes[name], one.dtype.base_dtype.name)
            for name, one in variables.items()
        }
        session.run([variable.initializer for variable in (*v1.global_variables(), net.global_train_step_var)], values)
        feed: dict[Any, Any] = {net.extern_data.get_batch_info().dim: 1}
        for key, one in net.extern_data.data.items():
            feed[one.placeholder] = array = case.input(key)
            feed |= {size: [array.shape[1 + axis]] for axis, size in one.size_placeholder.items()}
        arrays, loss, gradients = session.run([outputs, loss, gradients], feed)
    return Result({name: _output(array, data[name]) for name, array in arrays.items()}, shapes, float(loss), gradients)


def _converter() -> Any:
    """RETURNN's dims change as a network is built, so each run needs its own."""
    dims = {tflayers.batch_dim: returnn.tensor.batch_dim}

    def convert(value: object) -> object:
        if not isinstance(value, tflayers.Dim):
            return value
        kinds = returnn.tensor.Dim.Types
        is_feature = value.is_static() and value.name.startswith(("feature", "classes", "out_dim", "in_dim"))
        if value not in dims:
            kind = kinds.Feature if is_feature else kinds.Spatial
            dims[value] = returnn.tensor.Dim(value.dimension, name=value.name, kind=kind)
        return dims[value]

    return convert


def _cut(data: Any) -> tf.Tensor:
    lengths = [None if dim.is_batch_dim() or dim.dimension is not None else dim.dyn_size_ext for dim in data.dim_tags]
    ends = [None if one is None else tf.maximum(tf.reduce_max(one.placeholder), 0) for one in lengths]
    return data.placeholder[tuple(map(slice, ends))] if any(end is not None for end in ends) else data.placeholder


def _output(array: Any, data: Any) -> Output:
    axes = [axis for axis in range(np.ndim(array)) if axis != data.batch_dim_axis or array.shape[axis] != 1]
    time, feature = (axes.index(one) if one in axes else None for one in (data.time_dim_axis, data.feature_dim_axis))
    array = np.reshape(array, [array.shape[axis] for axis in axes])
    return Output(array, data.batch_dim_axis, time, feature, data.dim if data.sparse else None)
