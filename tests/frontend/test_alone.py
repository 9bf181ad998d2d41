"""The alone rule, for random stacks of functions. The eager backend's padding holds NaN."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import tflayers.frontend as rf
from tests.frontend.running import Eager, feat, other_time, sequences, time
from tflayers import Dim


def _conv(m, x, dim, data, size, stride, padding):
    return m.add(rf.Conv1d(feat, feat, size, padding=padding, strides=stride, groups=2))(x, in_spatial_dim=dim)


def _transposed_conv(m, x, dim, data, size, stride, padding):
    conv = rf.TransposedConv1d(feat, feat, size, padding="valid" if padding == "valid" else "same", strides=stride)
    return m.add(conv)(x, in_spatial_dim=dim)


def _pool(m, x, dim, data, size, stride, padding):
    mode = "max" if size % 2 else "avg"
    return rf.pool1d(x, mode=mode, pool_size=size, strides=stride, padding=padding, in_spatial_dim=dim)


def _window(m, x, dim, data, size, stride, padding):
    y, new = rf.window(x, spatial_dim=dim, window_dim=(taps := Dim(size)), stride=stride, out_spatial_dim=Dim(None))
    return rf.merge_dims(y, dims=[new, taps]) if size < 3 else (rf.reduce_logsumexp(y, axis=taps), new)


def _pad(m, x, dim, data, size, stride, padding):
    mode = ("constant", "replicate", "reflect", "circular")[size - 1]
    y, (new,) = rf.pad(x, axes=[dim], padding=[(stride - 1, size)], mode=mode)
    return y, new


def _concat(m, x, dim, data, size, stride, padding):
    return rf.concat(*[(x, dim), (data["other"], other_time)][:: (-1) ** size])


def _slice(m, x, dim, data, size, stride, padding):
    return rf.slice(x, axis=dim, start=size - 2, step=stride * (-1) ** size)


def _scatter(m, x, dim, data, size, stride, padding):
    mode, new = ("sum", "mean", "max", "logsumexp")[size - 1], dim.ceildiv_right(stride)
    return rf.scatter(x, indices=rf.range_over_dim(dim) // stride, indices_dim=dim, mode=mode, out_dim=new), new


def _select(m, x, dim, data, size, stride, padding):
    return rf.masked_select(x, mask=rf.range_over_dim(dim) % size != stride, dims=[dim])


def _attention(m, x, dim, data, size, stride, padding):
    attention = rf.RelPosSelfAttention(feat, feat, key_dim_total=feat, value_dim_total=feat, num_heads=2)
    return m.add(attention)(x, axis=dim), dim


def _lstm(m, x, dim, data, size, stride, padding):
    lstm = m.add(rf.LSTM(feat, feat))
    y, last = lstm(x, state=lstm.default_initial_state(batch_dims=[]), spatial_dim=dim)
    return y + last.c, dim


def _statistics(m, x, dim, data, size, stride, padding):
    return rf.softmax(x, axis=dim) + rf.reduce_mean(x, axis=dim) + rf.reduce_min(x, axis=dim), dim


FUNCTIONS = [_conv, _transposed_conv, _pool, _window, _pad, _concat, _slice, _scatter, _select, _attention, _lstm]
PADDINGS = ["valid", "same", "same_static", 2]
STEPS = st.tuples(
    st.sampled_from([*FUNCTIONS, _statistics]), st.integers(1, 4), st.integers(1, 2), st.sampled_from(PADDINGS)
)


@settings(max_examples=25)
@given(st.lists(STEPS, min_size=2, max_size=4), st.lists(st.integers(0, 6), min_size=2, max_size=3), st.booleans())
def test_a_stack_gives_each_sequence_its_own_result_and_gradient(steps, lengths, consistent):
    def stacked(m, data):
        x, dim = data["data"] + m.add(rf.Parameter([feat])), time
        for function, *arguments in steps:
            x, dim = function(m, x, dim, data, *arguments)
        return x

    model, seqs = Eager(stacked, rf_use_consistent_same_padding=consistent), sequences(lengths)
    for seq, (together,) in zip(seqs, model.run(seqs), strict=True):
        np.testing.assert_allclose(together, model.run([seq])[0][0], atol=1e-4, equal_nan=False, strict=True)
    alone = [model.gradients([seq])[1] for seq in seqs]
    for name, gradient in model.gradients(seqs)[1].items():
        np.testing.assert_allclose(gradient, sum(one[name] for one in alone), rtol=1e-3, atol=1e-3, equal_nan=False)
