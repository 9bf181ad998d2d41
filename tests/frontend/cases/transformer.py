import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.cases.modules import _attended, _normal, _sigmoid, _sinusoids
from tests.frontend.running import classes, feat, hidden, other_time, time
from tflayers import Dim, batch_dim, single_step_dim

_GROUPED = {"key_dim_total": Dim(16), "value_dim_total": Dim(12), "num_heads": 4, "num_kv_heads": 2}


def _rotated(x, size, first=0, base=1e4, factors=1):
    """Each pair is a complex number."""
    heads = x.reshape(len(x), x.shape[1] // size, size)
    angles = (first + np.arange(len(x)))[:, None, None] / base ** np.linspace(0, 1, size // 2, endpoint=False) / factors
    y = (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * np.exp(1j * angles)
    return np.concatenate([y.real, y.imag], -1).reshape(x.shape)


@case(
    lambda x, seq, p: (
        _rotated(x, 4, 0, 9, [2, 3]),
        _rotated(x, 2),
        _rotated(x, 4, len(seq["other"]), 9, [2, 3]),
        _rotated(x.sum(0)[None], 2, 3)[0],
    )
)
def rotary_positions(m, x, data):
    return (
        rf.rotary_encoding(x, spatial_dim=time, base=9, factors=[2, 3]),
        rf.rotary_encoding(x, spatial_dim=time, head_dim=2),
        rf.rotary_encoding(x, spatial_dim=time, base=9, factors=[2, 3], offset=other_time.get_size_tensor()),
        rf.rotary_encoding(rf.reduce_sum(x, axis=time), spatial_dim=single_step_dim, head_dim=2, offset=3),
    )


@case(lambda x, seq, p: (x + p[0][: len(x)], p[0][10 - len(x) :], x + p[0][3]))
def learned_positions(m, x, data):
    positions = m.add(rf.LearnedPositionalEncoding(feat, max_length=10))
    return (
        x + positions(spatial_dim=time),
        positions(spatial_dim=time, offset=10 - time.get_size_tensor()),  # the padding lies beyond max_length
        x + positions(spatial_dim=single_step_dim, feat_dim=feat, offset=3),
    )


def _grouped(x, p, extra=0):
    q, k, v = _rotated(x @ p[0] + p[1], 4, base=9), _rotated(x @ p[2], 4, base=9), x @ p[3] + p[4]
    return _attended(q.reshape(-1, 4, 4), k.reshape(-1, 2, 4).repeat(2, 1), v.reshape(-1, 2, 3).repeat(2, 1), extra)


@case(lambda x, seq, p: (y := _grouped(x, p) @ p[5] + p[6], y))
def grouped_queries_as_one_layer_and_composed(m, x, data):
    attention = m.add(rf.GroupedQueryAttention(feat, hidden, rotary_base=9, key_bias=False, **_GROUPED))
    return attention(x, axis=time), rf.squeeze(attention(rf.expand_dim(x, one := Dim(1)), axis=time), one)


def _causal(x, seq, p):
    both = np.vstack([x, seq["other"]])
    y = _grouped(both, p, np.where(np.tri(len(both)), 0, -np.inf)[..., None])
    return *[y[: len(x)]] * 3, *[y[len(x) :]] * 2


@case(_causal)
def grouped_queries_at_once_step_by_step_and_continued(m, x, data):
    attention = m.add(rf.GroupedQueryAttention(feat, None, causal=True, rotary_base=9, key_bias=False, **_GROUPED))

    def stepwise(frames, axis, state):
        return rf.scan(
            spatial_dim=axis, initial=state, xs=frames, body=lambda one, s: attention(one, single_step_dim, state=s)
        )

    start, other = attention.default_initial_state(batch_dims=[batch_dim]), data["other"]
    (y, after), (steps, last, _) = attention(x, time, state=start), stepwise(x, time, start)
    continued, _ = attention(other, other_time, state=last)
    return y, attention(x, time), steps, continued, stepwise(other, other_time, after)[0]


def _swiglu(x, weight, out):
    first, second = np.split(x @ weight, 2, 1)
    return (first * _sigmoid(first) * second) @ out


@case(lambda x, seq, p: _swiglu(x, *p))
def gated_feed_forward(m, x, data):
    return m.add(rf.decoder.transformer.FeedForwardGated(feat, ff_dim=3))(x)


def _encoded(x, scale, bias, att_scale, att_bias, ff_scale, ff_bias, qkv, qkv_bias, proj, proj_bias, up, down):
    q, k, v = np.split(((_normal(x, 1) * att_scale + att_bias) @ qkv + qkv_bias).reshape(-1, 2, 9), 3, 2)
    x = x + _attended(q, k, v) @ proj + proj_bias
    return _normal(x + _swiglu(_normal(x, 1) * ff_scale + ff_bias, up, down), 1) * scale + bias


def _encoder(m, in_dim, **options):
    ff = rf.build_dict(rf.decoder.transformer.FeedForwardGated, ff_dim=3)
    return m.add(rf.encoder.transformer.TransformerEncoder(in_dim, hidden, num_layers=1, num_heads=2, ff=ff, **options))


@case(lambda x, seq, p: _encoded(p[0][seq["classes"]] * 6**0.5 + _sinusoids(range(len(x)), [1, 1e-2, 1e-4]), *p[1:]))
def transformer_encoder_on_labels(m, x, data):
    return _encoder(m, classes)(data["classes"], spatial_dim=time)


@case(lambda x, seq, p: _encoded((x @ p[0] + p[1]) / 2 + p[2][: len(x)], *p[3:]))
def transformer_encoder_on_features_with_learned_positions(m, x, data):
    learned = rf.build_dict(rf.LearnedPositionalEncoding, max_length=10)
    return _encoder(m, feat, input_embedding=rf.Linear, input_embedding_scale=0.5, pos_enc=learned)(x, spatial_dim=time)
