import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import classes, feat, hidden, other_time, time
from tflayers import Dim, batch_dim, single_step_dim

_HEADS = {"key_dim_total": feat, "value_dim_total": hidden, "num_heads": 2}


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _normal(x, axis, eps=1e-6):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + eps) if x.size else x


@case(lambda x, seq, p: (np.tanh(x @ p[0] + p[1]) @ p[2], x[:, :2] * _sigmoid(x[:, 2:])))
def linear_maps(m, x, data):
    stack = m.add(
        rf.Sequential(rf.Linear(feat, feat), rf.Functional(rf.tanh), rf.Linear(feat, hidden, with_bias=False))
    )
    return stack(x), rf.gating(x)[0]


@case(
    lambda x, seq, p: (
        _normal(x, 1) * p[0] + p[1],
        x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-6) * p[2],
        _normal(x.reshape(-1, 2, 2), 2, 0.1).reshape(-1, 4) * p[3] + p[4],
        (x - p[5]) / np.sqrt(p[6] + 1e-3) * p[7] + p[8],
        _normal(x, 0, 1e-3),
        p[9],
        _normal(x, None) * p[10] + p[11],
        _normal(x, 1),
    )
)
def norms(m, x, data):
    modules = rf.LayerNorm(feat), rf.RMSNorm(feat), rf.GroupNorm(feat, num_groups=2, eps=0.1), rf.BatchNorm(feat)
    modules += rf.BatchNorm(feat, affine=False, track_running_stats=False), rf.RunningMean(feat, alpha=0.1)
    results = [m.add(module)(x) for module in modules]
    assert {y.feature_dim for y in results} == {feat}
    return *results, m.add(rf.Normalize(param_dims=feat))(x, axis=[time, feat]), rf.normalize(x, axis=feat)


def _lstm(x, p, order="ifco", forget_bias=0, stay=(0, 0)):
    h, c, outputs = np.zeros(6), np.zeros(6), np.zeros((len(x), 6))
    for at, frame in enumerate(x):
        gate = dict(zip(order, np.split(p[0] @ frame + p[1] @ h + p[2], 4), strict=True))
        new_c = c * _sigmoid(gate["f"] + forget_bias) + _sigmoid(gate["i"]) * np.tanh(gate["c"])
        new_h = _sigmoid(gate["o"]) * np.tanh(new_c)
        outputs[at] = h = stay[0] * h + (1 - stay[0]) * new_h
        c = stay[1] * c + (1 - stay[1]) * new_c
    return outputs, h, c


@case(lambda x, seq, p: (*_lstm(x, p), _lstm(x, p)[0], _lstm(np.vstack([x, seq["other"]]), p)[0][len(x) :]))
def lstm_at_once_and_step_by_step(m, x, data):
    lstm = m.add(rf.LSTM(feat, hidden))
    start = lstm.default_initial_state(batch_dims=[batch_dim])
    y, last = lstm(x, state=start, spatial_dim=time)
    assert isinstance(last, rf.LstmState) and {y.feature_dim, last.h.feature_dim, last.c.feature_dim} == {hidden}
    stepwise, _, _ = rf.scan(
        spatial_dim=time, initial=start, xs=x, body=lambda frame, s: lstm(frame, state=s, spatial_dim=single_step_dim)
    )
    return y, last.h, last.c, stepwise, lstm(data["other"], state=last, spatial_dim=other_time)[0]


@case(lambda x, seq, p: _lstm(x, p, "icfo", 1, (0.1, 0.3)))
def zoneout_lstm(m, x, data):
    options = {"zoneout_factor_output": 0.1, "zoneout_factor_cell": 0.3, "forget_bias": 1, "parts_order": "ijfo"}
    lstm = m.add(rf.ZoneoutLSTM(feat, hidden, **options))
    y, last = lstm(x, state=lstm.default_initial_state(batch_dims=[batch_dim]), spatial_dim=time)
    return y, last.h, last.c


def _attended(q, k, v, extra=0):
    """[frames, heads, features] each. `extra` is added to the scaled energies [queries, keys, heads]."""
    weights = np.exp(np.einsum("qhf,khf->qkh", q, k) / np.sqrt(q.shape[-1]) + extra)
    return np.einsum("qkh,khf->qhf", weights / weights.sum(1, keepdims=True), v).reshape(
        len(q), v.shape[1] * v.shape[2]
    )


def _qkv(x, p):
    return np.split((x @ p[0] + p[1]).reshape(len(x), 2, 7), [2, 4], 2)


@case(lambda x, seq, p: (_attended(*_qkv(x, p)) @ p[2] + p[3], _attended(x[:, None], *[seq["other"][:, None]] * 2)))
def self_attention(m, x, data):
    attention, other = m.add(rf.SelfAttention(feat, feat, **_HEADS)), data["other"]
    assert isinstance(attention, rf.SelfAttentionBase)
    return attention(x, axis=time), rf.dot_attention(x, other, other, key_dim=feat, axis=other_time)


def _causal(x, seq, p):
    both = np.vstack([x, seq["other"]])
    y = _attended(*_qkv(both, p), np.where(np.tri(len(both)), 0, -np.inf)[..., None])
    return y[: len(x)], y[: len(x)], y[len(x) :], y[len(x) :]


@case(_causal)
def causal_attention_at_once_step_by_step_and_continued(m, x, data):
    attention = m.add(rf.CausalSelfAttention(feat, None, **_HEADS))
    start = attention.default_initial_state(batch_dims=[batch_dim])
    y, after = attention(x, time, state=start)
    stepwise, last, _ = rf.scan(
        spatial_dim=time, initial=start, xs=x, body=lambda frame, s: attention(frame, single_step_dim, state=s)
    )
    assert isinstance(last, rf.CausalSelfAttentionState)
    return y, stepwise, *(attention(data["other"], other_time, state=state)[0] for state in (after, last))


def _sinusoids(positions, rates):
    angles = np.asarray(positions)[..., None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], -1)


@case(
    lambda x, seq, p: (
        _sinusoids(np.arange(len(x)) + 2, [1, 1e-2, 1e-4]),
        _sinusoids(np.arange(1 - len(x), len(x)), 1e-4 ** (np.arange(3) / 3)),
        p[0][np.clip(np.arange(1 - len(x), len(x)), -2, 2) + 2],
    )
)
def positional_encodings(m, x, data):
    dims = {"query_spatial_dim": time, "key_value_spatial_dim": time}
    return (
        rf.sinusoidal_positional_encoding(spatial_dim=time, feat_dim=hidden, offset=2),
        rf.relative_positional_encoding(feat_dim=hidden, **dims)[0],
        m.add(rf.LearnedRelativePositionalEncoding(feat, clipping=2))(**dims)[0],
    )


def _relative(x, seq, p):
    u, v, qkv_weight, qkv_bias, linear_pos = p
    q, k, values = _qkv(x, [qkv_weight, qkv_bias])
    distance = np.arange(len(x)) - np.arange(len(x))[:, None]
    shifts = (_sinusoids(distance, [1, 1e-2]) @ linear_pos).reshape(len(x), len(x), 2, 2)
    return _attended(q + u, k, values, np.einsum("qhf,qkhf->qkh", q + v, shifts) / np.sqrt(2))


@case(_relative)
def attention_as_in_transformer_xl(m, x, data):
    return m.add(rf.RelPosSelfAttention(feat, None, **_HEADS))(x, axis=time)


@case()
def attention_as_shaw_has_it(m, x, data):
    options = dict.fromkeys(["with_linear_pos", "with_pos_bias", "separate_pos_emb_per_head"], False)
    attention = rf.RelPosSelfAttention(
        feat, feat, learnable_pos_emb=True, learnable_pos_emb_clipping=3, **options, **_HEADS
    )
    return m.add(attention)(x, axis=time)


def _crossed(x, seq, p):
    k, v = np.split((seq["other"] @ p[0] + p[1]).reshape(-1, 2, 5), [2], 2)
    return _attended((x @ p[2] + p[3]).reshape(-1, 2, 2), k, v)


@case(_crossed)
def cross_attention(m, x, data):
    attention = m.add(rf.CrossAttention(feat, feat, None, **_HEADS))
    return attention(x, attention.transform_encoder(data["other"], axis=other_time))


@case()
def conformer(m, x, data):
    parts = rf.encoder.conformer
    front = rf.build_dict(
        parts.ConformerConvSubsample, out_dims=[2, 3], filter_sizes=[3, 3], pool_sizes=[(1, 2)], strides=[1, (2, 1)]
    )
    encoder = parts.ConformerEncoder(feat, hidden, num_layers=1, input_layer=front, num_heads=2, conv_kernel_size=4)
    y, dim = m.add(encoder)(x, in_spatial_dim=time)
    assert dim == encoder.input_layer.get_out_spatial_dim(time) == time.ceildiv_right(2)
    return y


@case()
def chunked_conformer(m, x, data):
    options = {"num_layers": 1, "input_layer": None, "num_heads": 2, "conv_kernel_size": 3}
    encoder = rf.encoder.conformer.ConformerEncoder(feat, hidden, chunk_size=2, history=1, **options)
    return m.add(encoder)(x, in_spatial_dim=time)[0]


@case()
def transformer_decoder_at_once_minus_step_by_step(m, x, data):
    decoder = m.add(rf.decoder.transformer.TransformerDecoder(feat, classes, hidden, num_layers=1, num_heads=2))
    encoder, start = decoder.transform_encoder(x, axis=time), decoder.default_initial_state(batch_dims=[batch_dim])
    logits, _ = decoder(data["labels"], spatial_dim=other_time, state=start, encoder=encoder)

    def body(label, state):
        return decoder(label, spatial_dim=single_step_dim, state=state, encoder=encoder)

    stepwise, _, _ = rf.scan(spatial_dim=other_time, initial=start, xs=data["labels"], body=body)
    # Out of range, and so an error, if they differ.
    wrong = rf.cast(rf.reduce_any(abs(logits - stepwise) > 1e-4, axis=classes), "int32")
    return logits, rf.gather(rf.zeros([only := Dim(1)]), indices=wrong, axis=only)


def _entropies(x, seq, p):
    logits = x @ p[0] + p[1]
    log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    hard, smooth = np.eye(5)[seq["classes"]], np.where(np.eye(5)[seq["classes"]], 0.8, 0.05)
    return *[-(hard * log_probs).sum(1)] * 3, -(smooth * log_probs).sum(1), smooth


@case(_entropies)
def cross_entropies(m, x, data):
    logits, target = m.add(rf.Linear(feat, classes))(x), data["classes"]
    given = {
        "logits": logits,
        "log-probs": rf.log_softmax(logits, axis=classes),
        "probs": rf.softmax(logits, axis=classes),
    }
    return (
        *(rf.cross_entropy(estimated=y, estimated_type=kind, target=target, axis=classes) for kind, y in given.items()),
        rf.cross_entropy(
            estimated=logits, estimated_type="logits", target=rf.label_smoothing(target, 0.2), axis=classes
        ),
        rf.label_smoothing(rf.one_hot(target), 0.2),
    )


@case()
def ctc(m, x, data):
    logits = m.add(rf.Linear(feat, hidden))(x)
    dims = {"logits": logits, "input_spatial_dim": time, "targets_spatial_dim": other_time}
    return (
        rf.ctc_loss(targets=data["labels"], blank_index=5, **dims),
        rf.ctc_loss(targets=rf.expand_dim(data["labels"] + 1, Dim(2)), blank_index=0, **dims),
        rf.ctc_greedy_decode(logits, in_spatial_dim=time, blank_index=1)[0],
    )


@case()
def transducers(m, x, data):
    labels, sizes = data["labels"], {"predictor_dim": 3, "joiner_dim": 2}
    dims = {"spatial_dim": time, "targets": labels, "targets_spatial_dim": other_time}
    pruned = m.add(rf.Transducer(feat, classes, **sizes, prune_range=2, delay_penalty=0.1))
    assert isinstance(pruned.predictor, rf.ConvPredictor)
    predicted, _ = m.add(rf.LstmPredictor(classes, hidden))(labels, spatial_dim=other_time)
    logits = m.add(rf.Joiner(feat, hidden, hidden, hidden_dim=3))(x, predicted)
    dims_of_loss = {"input_spatial_dim": time, "targets_spatial_dim": other_time}
    return (
        pruned(x, **dims),
        rf.transducer_loss(logits=logits, targets=labels + 1, blank_index=0, one_label_per_frame=True, **dims_of_loss),
    )


@case(lambda x, seq, p: x @ p[0])
def a_module_from_a_dict_and_a_cached_result(m, x, data):
    linear, cache = m.add(rf.build_from_dict(rf.build_dict(rf.Linear, with_bias=False), feat, hidden)), rf.Cache(1)
    cache.set(("linear", time), linear(x))
    return cache.get(("linear", time))
