"""Runs a case in tflayers."""

from __future__ import annotations

from typing import Any

import numpy as np

from tflayers import Data, Error, batch_dim
from tflayers.compiler.plan import Plan
from tflayers.layers.core.value import without
from tflayers.lazy import tf
from tflayers.runtime.objective import l2_terms, ports_of, scaled_losses, scores_of, total
from tflayers.runtime.program import input_signatures, lower, tensor_specs
from tflayers.tensor.data import outer_order
from tools.compare_with_returnn.case import Case, Output, Result, gradients_of, new_session, probe


def run(case: Case, plan: Plan) -> Result:
    is_search = case.mode == "search"
    ports = {name: plan.port(name) for name in ([*case.layers][-1:] if is_search else case.layers)}
    objectives = [one for one in plan.objectives if not one.only_on_eval and not is_search]
    needed = [*ports.values(), *ports_of(objectives)]
    with tf.Graph().as_default(), new_session() as session:
        feed: dict[tf.Tensor, Any] = {}
        inputs = {}
        for signature in input_signatures(plan, needed):
            array = case.input(signature.name)
            holders = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in tensor_specs(signature)]
            feed |= zip(holders, [array, *([array.shape[1 + axis]] for axis in signature.dynamic_axes)], strict=True)
            inputs[f"data:{signature.name}"] = holders[0]
        params = {
            name: tf.constant(case.parameter(name, one.spec.shape, one.spec.dtype))
            for name, one in plan.parameters.items()
        }
        run = {"seed": tf.constant([1, 0], tf.int64), "epoch": tf.constant(1), "training": case.mode == "train"}
        size = tf.compat.v1.placeholder_with_default(1, [])
        lowering = lower(plan, needed, list(feed), params, batch_size=size, differentiating=not is_search, **run)
        outputs = {name: _cut(lowering.result(port), plan.template(port)) for name, port in ports.items()}
        loss = total(scaled_losses(lowering, objectives, scores_of(lowering, objectives)))
        trained = {name: params[name] for name, one in plan.parameters.items() if one.trainable}
        gradients = (
            {}
            if is_search
            else gradients_of(total([loss, *l2_terms(lowering), probe(list(outputs.values()))]), trained | inputs)
        )
        checks = lowering.trace.checks
        arrays, loss, gradients, holds = session.run([outputs, loss, gradients, [one.holds for one in checks]], feed)
    if failed := [check for check, held in zip(checks, holds, strict=True) if not np.all(held)]:
        raise Error("N".join(failed[0].parts))
    results = {name: _output(array, plan.template(ports[name])) for name, array in arrays.items()}
    return Result(results, dict(plan.params), float(loss), gradients)


def _cut(result: list[tf.Tensor], data: Data) -> tf.Tensor:
    lengths = iter(result[1:])
    dims = without(outer_order(data), batch_dim)
    return result[0][(0, *(slice(next(lengths)[0] if dim.is_dynamic() else None) for dim in dims))]


def _output(array: Any, data: Data) -> Output:
    dims, order = without(data.dims, batch_dim), without(outer_order(data), batch_dim)
    time, feature = (None if dim is None else dims.index(dim) for dim in (data.time_dim, data.feature_dim))
    batch = data.dims.index(batch_dim) if batch_dim in data.dims else None
    return Output(
        np.transpose(array, [order.index(dim) for dim in dims]), batch, time, feature, data.dim if data.sparse else None
    )
