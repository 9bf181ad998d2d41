import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, other_time, time
from tflayers import Dim, batch_dim


def _arithmetic(x, seq, p):
    n = seq["classes"]
    numbers = np.stack([(x + 1) * (x - 2) / 3, x**3, x + 0.25 * (2 - x), np.tanh(np.abs(x))], 1)
    whole = np.stack([(n - 2) // 3, (n - 2) % 3, np.ceil((n - 2) / 3)], 1)
    flags = np.stack([(n > 0) & (n < 3), (n == 0) | (n == 4), n < 2, n == 0], 1)
    return numbers, whole, flags, (x * x).sum(1), np.where(np.eye(5)[n], 0.6, 0.1)


@case(_arithmetic)
def arithmetic_by_name(m, x, data):
    n = data["classes"]
    assert (rf.opt_logical_and(False, x), rf.opt_logical_or(x, True), rf.opt_logical_and(True, True)) == (0, 1, 1)
    assert (rf.get_default_float_dtype(), rf.get_default_array_index_dtype()) == ("float32", "int32")
    assert rf.is_float_dtype("bfloat16") and not rf.is_float_dtype("bool")
    rf.set_default_device(rf.get_default_device())
    rf.set_default_float_dtype("float32")
    with rf.set_default_device_ctx("cuda"), rf.set_default_float_dtype_ctx(None):
        fraction = rf.true_divide(rf.mul(rf.add(x, 1), rf.sub(x, 2)), 3)
    mixed = rf.lerp(rf.copy(x), rf.fill(dims=[feat], fill_value=2.0), 0.25)
    infinite = rf.where(n == 0, -np.inf, rf.where(n == 1, np.inf, 0.0))
    flags = rf.opt_logical_and(n > 0, n < 3), rf.opt_logical_or(n == 0, n == 4)
    return (
        rf.stack([fraction, rf.pow(x, 3), mixed, rf.sequential(x, rf.abs, rf.tanh)])[0],
        rf.stack([rf.floor_divide(n - 2, 3), rf.mod(n - 2, 3), rf.ceil_divide(n - 2, 3)])[0],
        rf.stack([*flags, rf.is_infinite(infinite), rf.is_neg_infinite(infinite)])[0],
        rf.dot(x, x, reduce=feat),
        rf.smooth_one_hot(n, label_prob=0.6),
    )


def _scatters(x, seq, p):
    groups = [(np.flatnonzero(seq["classes"] == n), x[seq["classes"] == n]) for n in range(5)]

    def each(function, empty):
        return [function(at, own) if len(at) else np.full(4, empty) for at, own in groups]

    return (
        each(lambda _, own: own.mean(0), 7),
        each(lambda _, own: np.log(np.exp(own).sum(0)), -np.inf),
        each(lambda _, own: np.log(np.exp(own).mean(0)), -np.inf),
        each(lambda at, own: at[own.argmax(0)], -2),
        np.bincount(seq["classes"], minlength=5),
        np.log(np.exp(x).mean(0)) if len(x) else np.zeros(4),
    )


@case(_scatters)
def scatters_by_name(m, x, data):
    places = {"indices": data["classes"], "indices_dim": time}
    return (
        rf.scatter_mean(x, **places, fill_value=7.0),
        rf.scatter_logsumexp(x, **places),
        rf.scatter_logmeanexp(x, **places),
        rf.scatter_argmax(x, **places, invalid_idx=-2),
        rf.scatter_count(**places, out_dim=classes),
        rf.reduce_logmeanexp(x, axis=time),
    )


def _positions(x, seq, p):
    n, other = len(x), len(seq["other"])
    angles = seq["classes"][:, None] * [1, 0.01]
    return (
        np.linspace(1, 3, n, endpoint=False),
        np.arange(0, n, 3),
        np.arange(0, n, other + 1),
        np.arange(n * 4).reshape(n, 4),
        [max(n - 1, 0), max((n - 1) // 2, 0), 2 * n + 1],
        np.vstack([x, np.zeros((other, 4))])[:other],
        x[:, :3],
        x if n else np.zeros((1, 4)),
        np.where(np.arange(n)[:, None] == other, 9, x),
        np.hstack([np.sin(angles), np.cos(angles)]),
    )


@case(_positions)
def positions_and_lengths(m, x, data):
    length, other, window = time.get_size_tensor(), other_time.get_size_tensor(), {"filter_size": 3, "padding": "valid"}
    assert rf.calc_conv_out_length(9, **window, stride=2) == 4
    assert rf.make_transposed_conv_out_spatial_dims([feat], **window, strides=2)[0].dimension == 9
    lengths = rf.calc_conv_out_length(length, **window, stride=2), rf.calc_transposed_conv_out_length(4, **window)
    assert lengths[1] == 12
    return (
        rf.linspace_over_dim(time, 1, 3),
        rf.range_over_dim_strided(time, stride=3)[0],
        rf.range_over_dim_strided(time, stride=other + 1)[0],
        rf.range_over_merged_dims([time, feat]),
        rf.stack([rf.last_frame_position_of_dim(time), lengths[0], 2 * length + 1])[0],
        rf.replace_dim_v2(x, in_dim=time, out_dim=other_time),
        rf.replace_dim_v2(x, in_dim=feat, out_dim=Dim(3), allow_expand=False),
        rf.expand_make_non_empty(x, axis=time)[0],
        rf.slice_update(x, 9.0, axis=time, start=other),
        rf.sinusoidal_encoding(data["classes"], feat_dim=feat, base=100),
    )


@case(lambda x, seq, p: (x, x, x, float(len(x) > 0)), whole_batch=True)
def changed_gradients(m, x, data):
    return (
        rf.scaled_gradient_ext(x, scale=-2, shift=0.5),
        rf.scaled_gradient_ext(x, scale=x, shift=0.1, scale_shift_by_sum_over_axis=time),
        rf.label_smoothed_log_prob_gradient(x, 0.2, exclude_labels=[3]),
        rf.masked_fraction_of_shape([batch_dim, time]),
    )
