import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import feat, hidden, other_time, time
from tflayers import Dim, batch_dim

_OVER = [rf.reduce_sum, rf.reduce_mean, rf.reduce_max, rf.reduce_min, rf.reduce_logsumexp]


def _reduced(x, axis):
    if not x.size:
        return (x.sum(axis),) * 5
    return x.sum(axis), x.mean(axis), x.max(axis), x.min(axis), np.log(np.exp(x).sum(axis))


def _softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


@case(lambda x, seq, p: (*_reduced(x, 0), *_reduced(x, 1), *_reduced(x, None)))
def over_time_and_features(m, x, data):
    return [function(x, axis=axis) for axis in (time, feat, [feat, time]) for function in _OVER]


@case(lambda x, seq, p: (x.argmax(1), x.argmin(0) if len(x) else [0] * 4, (x > 1).any(0), (x > -1).all(0), x.prod(0)))
def places_and_truths(m, x, data):
    return (
        rf.reduce_argmax(x, axis=feat),
        rf.reduce_argmin(x, axis=time),
        rf.reduce_any(x > 1, axis=time),
        rf.reduce_all(x > -1, axis=time),
        rf.reduce(x, mode="prod", axis=time),
    )


@case(lambda x, seq, p: (*_reduced(x, 0), len(x)), whole_batch=True)
def over_the_batch(m, x, data):
    return *(function(x, axis=[batch_dim, time]) for function in _OVER), time.get_dim_value_tensor()


@case(lambda x, seq, p: (_softmax(x, 0), np.log(_softmax(x, 1)), np.log(_softmax(x, 0)), _softmax(x, None)))
def softmaxes(m, x, data):
    over_time = rf.softmax(x, axis=time), rf.log_softmax(x, axis=time)
    return over_time[0], rf.log_softmax(x, axis=feat), over_time[1], rf.softmax(x, axis=[time, feat])


@case(lambda x, seq, p: (x.cumsum(0), x.reshape(-1, 2, 2).max(2), x.var(1)))
def running_sum_maxout_and_moments(m, x, data):
    return rf.cumsum(x, spatial_dim=time), rf.reduce_out(x, mode="max", num_pieces=2), rf.moments(x, feat)[1]


def _best(x, seq, p):
    flat = np.argsort(-x.ravel())[:3]
    return -np.sort(-x)[:, :2], np.argsort(-x)[:, :2], -np.sort(-x, 0)[:3], x.ravel()[flat], flat // 4, flat % 4


@case(_best)
def largest(m, x, data):
    values, (rows, columns), _ = rf.top_k(x, axis=[time, feat], k=3)
    return *rf.top_k(x, axis=feat, k_dim=Dim(2))[:2], rf.top_k(x, axis=time, k=3)[0], values, rows, columns


@case(lambda x, seq, p: (x @ seq["other"].T, (x**2).sum(0), x @ p[0], x @ p[1], seq["other"] @ x.T @ x))
def products(m, x, data):
    weight = m.add(rf.Parameter([feat, hidden]))
    square = m.add(rf.Parameter([rf.dim_match_priority_when_needed(feat, feat), feat]))
    pairs = rf.matmul(x, data["other"], reduce=feat)
    assert pairs.dims == (batch_dim, time, other_time)
    by_weights = rf.matmul(x, weight, reduce=feat), rf.matmul(x, square, reduce=feat)
    return pairs, rf.matmul(x, x, reduce=time), *by_weights, rf.matmul(pairs, x, reduce=time)


def _within(x, seq, p):
    parts = [x[: len(x) // (1 + n), n] for n in range(4)]
    sums, means, largest = zip(*(_reduced(part, 0)[:3] for part in parts), strict=True)
    return list(sums), list(means), list(largest), [_softmax(part, 0) @ part for part in parts]


@case(_within)
def lengths_that_vary_within_a_sequence(m, x, data):
    lengths = rf.combine_bc(time.get_size_tensor(), "//", rf.range_over_dim(feat) + 1)
    y, own = rf.slice(x, axis=time, size=lengths)
    weighted = rf.matmul(rf.softmax(y, axis=own), y, reduce=own)
    return *(function(y, axis=own) for function in _OVER[:3]), weighted


def _with_further_arguments(x, seq, p):
    weights = np.tril(np.exp(0.3 * x @ x.T))
    attended = weights / weights.sum(1, keepdims=True) @ x
    best = -np.sort(-x)[:, : min(len(x), 3)]
    return attended, x.var(0, ddof=1) if len(x) > 1 else np.zeros(4), best, x[:, -1], np.where(x > 0, 1e3, 2e3) / 7


@case(_with_further_arguments)
def with_further_arguments(m, x, data):
    attended = rf.dot_attention(x, x, x, key_dim=feat, axis=time, causal_query_spatial_dim=time, scale=0.3)
    best, _, _ = rf.top_k(x, axis=feat, k=rf.minimum(time.get_size_tensor(), 3))
    variance, last = rf.moments(x, time, correction=1)[1], rf.gather(x, indices=-1, axis=feat)
    return attended, variance, best, last, rf.where(x > 0, 1e3, 2e3) / 7
