import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, hidden, other_time, time
from tflayers import Dim, batch_dim


@case()
def activations(m, x, data):
    tame = rf.relu, rf.relu_square, rf.leaky_relu, rf.elu, rf.selu, rf.gelu, rf.silu, rf.swish, rf.softplus, rf.tanh
    more = rf.sigmoid, rf.log_sigmoid, rf.sin, rf.cos, rf.abs, rf.neg, rf.floor, rf.ceil, rf.round, rf.identity
    return [function(x) for function in (*tame, *more, rf.exp, rf.expm1, rf.square, rf.stop_gradient)]


@case(
    lambda x, seq, p: tuple(f(np.abs(x) + 0.5) for f in (np.log, np.log1p, np.sqrt, lambda v: v**-0.5, np.reciprocal))
)
def functions_with_a_pole_in_the_padding(m, x, data):
    positive = (abs(x) + 0.5).copy_masked(0)
    return [function(positive) for function in (rf.log, rf.log1p, rf.sqrt, rf.rsqrt, rf.reciprocal)]


@case(
    lambda x, seq, p: (
        (2 - x) * 3 / (1 + x**2),
        1 / x,
        2**x,
        x // 0.3,
        x % 0.7,
        np.clip(x, -0.5, 0.5),
        np.logaddexp(x, -x),
        np.log(np.maximum(x, 0.1)),
        x,
        (x - 1) ** 2,
    )
)
def arithmetic(m, x, data):
    return (
        (2 - x) * 3 / (1 + x**2),
        rf.stop_gradient(1 / x),
        2**x,
        x // 0.3,
        x % 0.7,
        rf.clip_by_value(rf.minimum(x, 0.5), -0.5, 0.7),
        rf.log_add_exp(x, -x),
        rf.safe_log(x, eps=0.1),
        rf.scaled_gradient(rf.copy_to_device(x), -2.0),
        rf.squared_difference(x, 1),
    )


@case(lambda x, seq, p: (seq["classes"] * 2 - 7) // 2 + seq["classes"] % 3 + seq["classes"] / 2)
def whole_numbers(m, x, data):
    return (data["classes"] * 2 - 7) // 2 + data["classes"] % 3 + data["classes"] / 2


@case(lambda x, seq, p: (((x > 0) & ~(x >= 1)) | (x < -1), x <= 0.5, x > 0.2, x == x, x != x, x > 0.5, x <= 0))
def comparisons(m, x, data):
    either = rf.logical_or(rf.logical_and(rf.greater(x, 0), rf.logical_not(rf.greater_equal(x, 1))), rf.less(x, -1))
    results = rf.less_equal(x, 0.5), rf.compare(0.2, "<", x), rf.equal(x, x), rf.not_equal(x, x)
    return either, *results, rf.combine(x > 0.5, "and", True), ~(x > 0)


@case(lambda x, seq, p: (x[:, None] * seq["other"], x[..., None] + np.arange(4), np.where(x > 0, x, len(x))))
def broadcasting_by_dim(m, x, data):
    same_size = Dim(4, name="same_size")
    outer = rf.combine_bc(x, "+", rf.range_over_dim(same_size)).copy_transpose([batch_dim, time, feat, same_size])
    outer.feature_dim = same_size
    return rf.combine_bc(x, "*", data["other"]), outer, rf.where(x > 0, x, time.get_size_tensor())


@case(lambda x, seq, p: (x / np.maximum(len(x), 1), np.arange(len(x))[:, None] < np.arange(len(seq["other"]))))
def lengths_as_values(m, x, data):
    mask = rf.compare_bc(rf.range_over_dim(time), "<", rf.range_over_dim(other_time))
    return x / rf.maximum(rf.num_elements_of_shape(time), 1), mask & rf.sequence_mask([time, other_time])


@case(lambda x, seq, p: (np.full((len(x), 6), 2.5), x + 1, np.eye(5)[seq["classes"]], x * [1, 2, 3, 4], x.astype(int)))
def constants(m, x, data):
    full = rf.full(dims=[batch_dim, time, hidden], fill_value=1.5) + rf.ones([hidden]) + rf.zeros([time])
    factors = rf.convert_to_tensor([1, 2, 3, 4], dims=[feat])
    ones = rf.ones_like(x) + rf.zeros_like(x) + rf.constant(0, dims=[feat])
    return full, x + ones, rf.one_hot(data["classes"]), x * factors, rf.cast(x, "int64")


@case(lambda x, seq, p: np.where(np.eye(5)[seq["classes"]], 3, -1))
def dense_from_sparse(m, x, data):
    return rf.sparse_to_dense(rf.set_sparse_dim(data["classes"] + 0, classes), label_value=3, other_value=-1)


@case(lambda x, seq, p: x > 0)
def finite_values(m, x, data):
    return rf.is_finite(rf.where(x > 0, x, rf.where(x > -1, np.inf, np.nan)))


@case(lambda x, seq, p: (np.arange(len(x) // 2), x.sum(0)))
def lengths_that_are_set_later(m, x, data):
    rf.set_lengths(half := Dim(None, name="half"), time.get_size_tensor() // 2)
    return rf.range_over_dim(half), rf.reduce_sum(x, axis=time, use_mask=rf.use_mask_default(func_name="mine"))
