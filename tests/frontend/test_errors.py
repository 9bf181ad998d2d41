"""Each mistake names the user's own line, which here is the one with the function."""

import re
import sys
from functools import partial

import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import BACKENDS, EXTERN_DATA, classes, feat, hidden, on, other_time, sequences, time
from tflayers import Dim, batch_dim

grouped = partial(rf.GroupedQueryAttention, feat, None, key_dim_total=hidden, value_dim_total=hidden, num_heads=2)
encoder = partial(rf.encoder.transformer.TransformerEncoder, feat, hidden, num_layers=0, input_embedding=None)
ON_BOTH = [
    (lambda x, d: rf.Linear(hidden, feat)(x), "Linear: the argument 'in_dim': Dim(6, name='hidden') is no dim of"),
    (lambda x, d: rf.Linear(Dim(4), hidden)(x), "Two Dims are different even at one size"),
    (lambda x, d: rf.Linear(4, hidden), "must be a static Dim, such as Dim(128"),
    (lambda x, d: rf.Linear(classes, hidden)(d["classes"]), "Embed it with rf.Embedding"),
    (lambda x, d: rf.Embedding(feat, hidden)(d["classes"]), "has 5 classes"),
    (lambda x, d: x + d["other"], "clash: Dim(None, name='time') against Dim(None, name='other_time')"),
    (lambda x, d: rf.relu(rf.max_pool1d(x, pool_size=2, in_spatial_dim=time)), "Unpack it"),
    (lambda x, d: rf.Conv1d(feat, hidden, 3, padding="full"), "argument 'padding' must be one of 'valid'"),
    (lambda x, d: rf.Conv1d(feat, hidden, 3, padding="same", groups=4), "'groups' is 4"),
    (lambda x, d: rf.Conv2d(feat, hidden, 3, padding="same")(x, in_spatial_dims=[time]), "Conv2d: 'in_spatial_dims'"),
    (lambda x, d: rf.pool1d(x, mode="max", pool_size=9, in_spatial_dim=feat), "does not fit the axis"),
    (lambda x, d: rf.split(x, axis=feat, out_dims=[hidden]), "do not add up"),
    (lambda x, d: rf.zeros([Dim(None)]), "nothing gives the lengths"),
    (lambda x, d: rf.cumsum(x, spatial_dim=batch_dim), "runs over the sequences"),
    (lambda x, d: d["clases"], "Did you mean 'classes'?"),
    (lambda x, d: x if x > 0 else -x, "Use rf.cond or rf.where"),
    (lambda x, d: rf.cond(time.get_size_tensor() > 2, lambda: x, lambda: -x), "one branch runs for the whole batch"),
    (lambda x, d: rf.scan(spatial_dim=time, xs=x, body=lambda frame, s: (frame + rf.ones([hidden]), s)), "clash"),
    (lambda x, d: rf.scan(spatial_dim=time, xs=x, body=lambda frame, s: frame), "must return (y, state)"),
    (lambda x, d: rf.scan(spatial_dim=other_time, xs=x, body=lambda frame, s: (frame, s)), "is no dim of"),
    (lambda x, d: rf.scan(body=lambda frame, s: (frame, s)), "nothing gives the steps"),
    (lambda x, d: rf.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1,), (0, x)), "it has no value[1]"),
    (lambda x, d: rf.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, rf.ones([hidden])), (0, x)), "Keep its Dims"),
    (lambda x, d: rf.cross_entropy(estimated=x, target=d["labels"], axis=feat, estimated_type="logits"), "same Dim"),
    (lambda x, d: rf.SelfAttention(feat, None, key_dim_total=feat, value_dim_total=feat, num_heads=3), "must divide"),
    (lambda x, d: grouped(num_kv_heads=3), "must divide 'num_heads'"),
    (lambda x, d: grouped(rotary_base=10), "a head has 3 features"),
    (lambda x, d: grouped(rotary_factors=2), "no effect without 'rotary_base'"),
    (lambda x, d: (one := grouped())(x, time, state=one.default_initial_state(batch_dims=[])), "set 'causal'"),
    (lambda x, d: rf.rotary_encoding(x, spatial_dim=time, factors=[1]), "a head has 2 pairs"),
    (lambda x, d: rf.LearnedPositionalEncoding(feat, max_length=2)(spatial_dim=time, feat_dim=hidden), "made for"),
    (lambda x, d: encoder(input_embedding_scale=2), "'input_embedding_scale' needs an 'input_embedding'"),
    (lambda x, d: rf.LSTM(feat, hidden)(x, state=None, spatial_dim=time), "default_initial_state"),
    (lambda x, d: x.mark_as_output("y", shape=[batch_dim, time]), "does not list the dims"),
    (lambda x, d: [x.mark_as_loss("same") for _ in "ab"], "'same' is marked already"),
    (lambda x, d: rf.weight_noise(rf.Linear(feat, feat), "weights", std=1), "Its own are ['weight', 'bias']"),
    (lambda x, d: rf.Parameter([feat], initial=[1, 2]), "cannot fill the shape (4,)"),
]
TRAINING = lambda: rf.get_run_ctx().train_flag  # noqa: E731
ON_LAYERS = [
    (lambda x, d: rf.Linear(feat, hidden)(x), "no attribute of the model leads to it"),
    (lambda x, d: rf.cond(TRAINING(), lambda: (x * 2).mark_as_loss("a"), lambda: None), "mark it outside"),
    (lambda x, d: (kept := [], rf.cond(TRAINING(), lambda: kept.append(-x), lambda: None), -kept[0]), "used outside"),
    (lambda x, d: rf.cond(TRAINING(), lambda: (x, "a"), lambda: (x, "b")), "the result[1] is 'a' in the true branch"),
    (lambda x, d: rf.cond(TRAINING(), *[lambda: rf.masked_select(x, mask=x > 0, dims=[time, feat])] * 2), "before the"),
    (lambda x, d: rf.Parameter([feat], initial=rf.exp(rf.ones([feat]))), "Compute it with NumPy"),
    (lambda x, d: rf.feed(EXTERN_DATA, []), 'rf.select_backend("torch")'),
    (lambda x, d: x.no_such_thing, "failed with AttributeError"),
]
ALL = [(backend, *one) for backend in BACKENDS for one in ON_BOTH] + [("layers", *one) for one in ON_LAYERS]


@pytest.mark.parametrize(("backend", "function", "message"), ALL, ids=[f"{one[0]}-{one[2]}" for one in ALL])
def test_a_mistake_names_its_line(backend, function, message):
    with pytest.raises(tflayers.Error) as raised:
        on(backend, lambda m, data: function(data["data"], data)).run(sequences())
    assert message in str(raised.value)
    assert f"test_errors.py, line {function.__code__.co_firstlineno}" in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"get_model": lambda: 3}, "must return an rf.Module"),
        ({"step_fn": lambda **_: None}, "marks nothing"),
        ({"behavior_version": 39}, "The highest is 38"),
        ({"settings": {"rf_use_consistent_padding": True}}, "Did you mean 'rf_use_consistent_same_padding'?"),
        ({"settings": {"rf_use_mask": "yes"}}, "'rf_use_mask' must be"),
    ],
)
def test_bad_arguments_of_to_network(arguments, message):
    usual = {"get_model": rf.Module, "step_fn": print, "extern_data": EXTERN_DATA, "behavior_version": 24}
    with pytest.raises(tflayers.Error, match=re.escape(message)):
        rf.to_network(**usual | arguments)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    for name in ("eager", "eager_lengths"):
        monkeypatch.delitem(sys.modules, f"tflayers.frontend.backends.{name}", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(tflayers.Error, match=r"pip install.*torch"):
        rf.select_backend("torch")
    with pytest.raises(tflayers.Error, match="Did you mean 'torch'"):
        rf.select_backend("pytorch")
