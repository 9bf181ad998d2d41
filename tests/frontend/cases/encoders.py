import math

import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.cases.modules import _HEADS, _attended, _normal, _qkv, _sigmoid, _sinusoids
from tests.frontend.running import feat, hidden, other_time, time
from tflayers import Dim, batch_dim, single_step_dim


def _at_once_step_by_step_and_continued(attention, x, data):
    def body(frame, state):
        return attention(frame, axis=single_step_dim, state=state)

    stepwise, last, _ = rf.scan(
        spatial_dim=time, initial=attention.default_initial_state(batch_dims=[batch_dim]), xs=x, body=body
    )
    return attention(x, axis=time)[0], stepwise, attention(data["other"], axis=other_time, state=last)[0]


def _future(x):
    return np.where(np.tri(len(x)), 0, -np.inf)[..., None]


def _rotary(x, p, extra=0):
    """Neighbouring features are a complex number."""
    q, k, v = np.split((x @ p[0] + p[1]).reshape(len(x), 2, 11), [4, 8], 2)
    turn = np.exp(1j * np.arange(len(x))[:, None, None] * [1, 0.01])
    q, k = (((y[..., ::2] + 1j * y[..., 1::2]) * turn).view(float) for y in (q, k))
    return _attended(q, k, v, extra)


def _rotary_both_ways(x, seq, p):
    y = _rotary(both := np.vstack([x, seq["other"]]), p[2:], _future(both))
    return _rotary(x, p), y[: len(x)], y[: len(x)], y[len(x) :]


@case(_rotary_both_ways)
def rotary_attention(m, x, data):
    classes = rf.RotaryPosSelfAttention, rf.RotaryPosCausalSelfAttention
    whole, causal = (m.add(cls(feat, None, **_HEADS | {"key_dim_total": Dim(8)})) for cls in classes)
    return whole(x, axis=time), *_at_once_step_by_step_and_continued(causal, x, data)


def _relative_causal(x, seq, p):
    both, (u, v, weight, bias, linear_pos) = np.vstack([x, seq["other"]]), p
    (q, k, values), n = _qkv(both, [weight, bias]), len(both)
    shifts = (_sinusoids(np.arange(n) - np.arange(n)[:, None], [1, 1e-2]) @ linear_pos).reshape(n, n, 2, 2)
    y = _attended(q + u, k, values, np.einsum("qhf,qkhf->qkh", q + v, shifts) / 2**0.5 + _future(both))
    return y[: len(x)], y[: len(x)], y[len(x) :]


@case(_relative_causal)
def causal_attention_with_relative_positions(m, x, data):
    return _at_once_step_by_step_and_continued(m.add(rf.RelPosCausalSelfAttention(feat, None, **_HEADS)), x, data)


def _depthwise(x, weights, bias):
    padded = np.pad(x, [(1, 1), (0, 0)])
    return sum(padded[tap : tap + len(x)] * weights[:, 0, tap] for tap in range(3)) + bias


def _branchformer(x, seq, p):
    """The norms keep their first parameters, and the attention and feed-forward parts are `tanh`."""
    up, up_bias, gate_filter, gate_bias, down, down_bias, merge_filter, merge_bias, proj, proj_bias = p
    x = x + np.tanh(_normal(x, 1)) / 2
    inner = _normal(x, 1) @ up + up_bias
    gate, signal = np.split(inner * (1 + np.vectorize(math.erf, "d")(inner / 2**0.5)) / 2, 2, 1)
    local = (signal * _sigmoid(_depthwise(_normal(gate, 1), gate_filter, gate_bias))) @ down + down_bias
    both = np.hstack([np.tanh(_normal(x, 1)), local])
    x = x + (both + _depthwise(both, merge_filter, merge_bias)) @ proj + proj_bias
    return _normal(x + np.tanh(_normal(x, 1)) / 2, 1) * 3


class _Normalized(rf.Module):
    def __init__(self, dim):
        self.dim = dim

    def __call__(self, x):
        return rf.normalize(x, axis=self.dim)


@case(_branchformer)
def e_branchformer_in_the_two_halves_of_a_conformer(m, x, data):
    parts, halves = rf.encoder.e_branchformer, rf.encoder.conformer_v2
    layer = rf.build_dict(
        parts.EBranchformerLayer,
        ff=rf.tanh,
        self_att=lambda x, axis: rf.tanh(x),
        cgmlp=rf.build_dict(parts.FeedForwardConvGated, gate_activation=rf.sigmoid, norm=_Normalized),
        cgmlp_ff_dim=5,
        cgmlp_conv_kernel=3,
        norm=_Normalized,
    )
    y = m.add(halves.ConformerEncoderV2(feat, num_layers=1, encoder_layer=layer))(x, spatial_dim=time)
    return halves.ConformerFrontend(feat, feat, input_layer=None, input_embedding_scale=3)(y, in_spatial_dim=time)[0]


class _Doubled(rf.Module):
    def __init__(self):
        self.halves = rf.ParameterList(rf.Parameter([hidden]) for _ in "12")

    def __call__(self):
        return sum(self.halves) * 2


def _small_modules(x, seq, p):
    scale, bias, weight, first, second = p[:5]
    linear = x @ np.tanh(weight) + (first + second) * 2
    grouped = _normal(x.reshape(-1, 2, 2), (0, 2)).reshape(-1, 4) * scale + bias
    return grouped, linear, np.interp(x, [-1, 0, 0.5], [2, 1, 3]), 4


@case(_small_modules)
def group_norm_parametrizations_and_piecewise_linear_functions(m, x, data):
    norm, linear = m.add(rf.GroupNormSpatial(feat, num_groups=2)), rf.Linear(feat, hidden)
    rf.remove_parametrization(rf.weight_noise(linear, "weight", std=1), "weight")
    assert not rf.is_parametrized(linear)
    rf.register_parametrization(linear, "weight", rf.tanh)
    linear = m.add(rf.register_parametrization(linear, "bias", _Doubled(), keep_existing_param=False))
    assert rf.is_parametrized(linear, "bias")
    assert list(dict(linear.named_parameters())) == ["weight", "bias.halves.0", "bias.halves.1"]
    curve = m.add(rf.PiecewiseLinear({0: 1, -1: 2, 0.5: 3}), seeded=False)
    schedule = m.add(rf.PiecewiseLinearStepwiseScheduler({-10: 3, 10: 5}), seeded=False)
    return norm(x, spatial_dim=time), linear(x), curve(x), schedule() + rf.get_run_ctx_step()


@case()
def a_block_from_the_options_of_a_layer(m, x, data):
    ff = m.add(rf.encoder.conformer.make_ff(out_dim=feat, ff_dim=3, ff_activation=rf.tanh))
    assert (ff.linear_ff.out_dim.dimension, ff.activation) == (3, rf.tanh)
    return ff(m.add(rf.decoder.transformer.make_norm(rf.build_dict(rf.RMSNorm, eps=0.1), feat))(x))
