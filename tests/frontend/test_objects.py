"""Modules, parameters, hooks, the cache and the train flags, as Python sees them."""

import copy
import gc
import weakref

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import (
    BACKENDS,
    EXTERN_DATA,
    SCALARS,
    eagerly,
    feat,
    hidden,
    lists,
    on,
    rows,
    sequences,
    time,
)
from tests.layers.transducer_reference import over_all_paths
from tflayers import Dim, batch_dim


class Tower(rf.Module):
    def __init__(self):
        self.layers = rf.ModuleList(rf.Linear(feat, feat) for _ in range(2))
        self.named = rf.ModuleList({"a/b": rf.LayerNorm(feat, with_bias=False)})
        self.tied, self.unused = self.layers[0], rf.Parameter([hidden], initial=rf.init.Normal(0.5), trainable=False)

    def __call__(self, x):
        return self.named["a/b"](self.layers[1](self.layers[0](x)))


def forward(*, model, extern_data):
    model(extern_data["data"]).mark_as_default_output(shape=[batch_dim, feat, time])


def test_parameters_are_named_by_their_shortest_path_and_none_is_left_out():
    net = tflayers.compile(rf.to_network(Tower, forward, EXTERN_DATA, behavior_version=24), EXTERN_DATA)
    shapes = {"tied.weight": (4, 4), "tied.bias": (4,), "layers.1.weight": (4, 4), "layers.1.bias": (4,)}
    assert dict(net.plan.params) == shapes | {"named.a/b.scale": (4,), "unused": (6,)}
    assert not net.plan.parameters["unused"].trainable and net.get_params()["unused"].all()
    assert net.run(sequences()[:1])[0]["output"].shape == (4, 7)


def test_containers():
    tower, seen = Tower(), []
    assert tower.get_deep("layers.1.bias") is tower.layers[-1].bias and len(tower.layers[1:]) == 1
    tower.set_deep("layers.1", rf.Functional(rf.relu))
    tower.apply(seen.append)
    assert seen[-1] is tower and len(seen) == len(list(tower.modules())) == 6
    assert list(tower.children()) == [tower.layers, tower.named, tower.tied]
    assert rf.build_from_dict(rf.build_dict(rf.Linear, with_bias=False), feat, hidden).bias is None
    state = rf.State(a=1, b=rf.State([2]))
    assert (state.b.state, copy.deepcopy(state), repr(state)) == ([2], state, "State(a=1, b=State(state=[2]))")


@pytest.mark.parametrize("backend", BACKENDS)
def test_first_values(backend):
    rows_dim, columns = Dim(300), Dim(100)

    def started(m, data):
        init = rf.init
        starts = (
            init.Glorot(),
            init.He(),
            init.HeUniform(),
            init.Normal(0.3),
            rf.random_normal([rows_dim, columns], stddev=2),
        )
        starts += init.VarianceScaling(mode="fan_out", distribution="untruncated_normal"), "glorot_normal"
        starts += (rf.convert_to_tensor(np.arange(100.0), dims=[columns]),)
        m.parts.extend(rf.Parameter([rows_dim, columns], initial=start) for start in starts)
        return [*m.parts, data["data"]]

    deviations = [y.std() for y in on(backend, started, SCALARS).run(rows([1]))[0][:-1]]
    want = [200**-0.5, 150**-0.5, 150**-0.5, 0.3, 2, 0.1, 200**-0.5, np.arange(100).std()]
    assert deviations == pytest.approx(want, rel=0.03)


def test_an_eager_model_trains_with_an_optimizer_of_pytorch():
    import torch

    rf.select_backend_torch()
    try:
        assert rf.is_executing_eagerly()
        rf.set_random_seed(3)
        model, losses = rf.Linear(feat, feat), []
        optimizer = torch.optim.SGD([one.raw_tensor for one in model.parameters()], 0.5)
        for count in (3, 4, 6) * 10:
            data = rf.feed(EXTERN_DATA, sequences()[:count])
            assert isinstance(data, rf.TensorDict)
            rf.init_train_step_run_ctx()
            ((model(data["data"]) - data["data"]) ** 2).mark_as_loss("mse", use_normalized_loss=True)
            optimizer.zero_grad()
            (loss := rf.get_run_ctx().total_loss().raw_tensor).backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < losses[0] / 100
        twin = copy.deepcopy(model)
        assert twin.weight.raw_tensor is not model.weight.raw_tensor
        assert torch.equal(twin.weight.raw_tensor, model.weight.raw_tensor)
    finally:
        rf.select_backend("returnn_layers_tf")
    assert not rf.is_executing_eagerly()


def test_eager_tensors_from_arrays():
    with eagerly():
        x = rf.convert_to_tensor(np.array([[1, 2, 3], [4, 9, 9]], "float32"), dims=[batch_dim, time])
        assert rf.reduce_sum(x, axis=time).raw_tensor.tolist() == [6, 22]
        rf.set_lengths(time, [3, 1])
        assert rf.reduce_sum(x, axis=time).raw_tensor.tolist() == [6, 4]
        rows_dim = Dim(2)
        frames = Dim(rf.convert_to_tensor([3, 1], dims=[rows_dim]))
        x = rf.Tensor("x", [rows_dim, frames], "float32", raw_tensor=x.raw_tensor)
        assert rf.reduce_max(x, axis=frames).raw_tensor.tolist() == [3, 4]


def test_a_template_of_lengths_gives_them_once_it_has_a_value():
    with eagerly():
        lengths = rf.Tensor("lengths", [rows_dim := Dim(2)], "int32")
        first, second = Dim(lengths), Dim(lengths.copy_template("other"))
        lengths.raw_tensor, second.dyn_size_ext.raw_tensor = np.array([3, 1]), np.array([0, 2])
        for dim, want in ((first, [3, 1]), (second, [0, 2])):
            x = rf.Tensor("x", [rows_dim, dim], raw_tensor=np.ones((2, dim.get_dim_value()), "int64"))
            assert x.dtype == "int64" and rf.reduce_sum(x, axis=dim).raw_tensor.tolist() == want


def test_nan_in_the_padding_reaches_no_gradient_where_a_static_dim_is_the_batch():
    with eagerly():
        frames = Dim(rf.convert_to_tensor([2, 1], dims=[rows_dim := Dim(2)]))
        x = rf.convert_to_tensor([[[1.0] * 4] * 2, [[1.0] * 4, [np.nan] * 4]], dims=[rows_dim, frames, feat])
        y = (linear := rf.Linear(feat, hidden))(x * (scale := rf.Parameter([feat], initial=1.0)))
        rf.reduce_sum(y, axis=y.dims).raw_tensor.backward()
        assert (linear.weight.raw_tensor.grad == 3).all() and scale.raw_tensor.grad.isfinite().all()


def test_what_a_tensor_tells_of_itself():
    with eagerly():
        x = rf.convert_to_tensor([1, 2, 3, 0], dims=[feat], sparse_dim=hidden)
        assert (x.dim_tags, x.feature_dim_or_sparse_dim, x.copy("y").name) == ((feat,), hidden, "y")
        assert x.copy_compatible_to_dims_raw([Dim(1), feat]).tolist() == [[1, 2, 3, 0]]
        assert x.copy_template(dtype="float32").sparse_dim is None
        x.verify_out_shape({feat, hidden})
        with pytest.raises(tflayers.Error, match="are not the dims"):
            x.verify_out_shape({hidden})
        assert rf.Conv1d(feat, feat, hidden, padding="same").filter.dims[2] is hidden
        rf.set_lengths(time, [3, 1])
        assert rf.num_elements_of_shape([batch_dim, time], use_mask=False).raw_tensor == 6
        assert len(rf.replace_dim(rf.range_over_dim(time), in_dim=time)[0].dims) == 1


def test_a_model_takes_its_eager_values_into_the_dict_whose_keys_may_be_templates():
    def step(*, model, extern_data):
        x, dim = model(extern_data["data"]), time
        for _ in range(400):  # each new dim stands for `time` itself, not for the one before
            x, dim = rf.replace_dim(x, in_dim=dim)
        x.mark_as_default_output()

    with eagerly():
        (model := rf.Linear(feat, hidden)).bias.assign(3.0)
    extern_data = {"data": rf.Tensor("data", [batch_dim, time, feat])}
    network = rf.to_network(lambda: model, step, extern_data, behavior_version=24)
    assert network["bias"]["init"].tolist() == [3] * 6
    assert tflayers.infer(network, extern_data).layers["output"].dim == 6


def test_dims_of_one_tensor_of_lengths_are_one_key_of_the_cache():
    with eagerly():
        lengths, cache = rf.convert_to_tensor([3, 1], dims=[batch_dim]), rf.Cache(1)
        first, second = Dim(lengths), Dim(lengths)
        cache.set(first + 1, rf.range_over_dim(first + 1))
        assert cache.get(second + 1).dims == (second + 1,)
        assert cache.get(Dim(lengths + 1) + 1) is None


def test_a_conformer_projects_without_an_input_layer_and_a_decoder_can_give_its_last_frame_only():
    with eagerly():
        data, sizes = rf.feed(EXTERN_DATA, sequences([4, 2])), {"num_layers": 1, "num_heads": 2}
        encoder = rf.encoder.conformer.ConformerEncoder(feat, hidden, input_layer=None, **sizes)
        assert encoder(data["data"], in_spatial_dim=time)[0].feature_dim == hidden
        decoder = rf.decoder.transformer.TransformerDecoder(None, data["classes"].sparse_dim, hidden, **sizes)
        options = {"spatial_dim": time, "state": decoder.default_initial_state(batch_dims=[])}
        with rf.get_run_ctx().train_flag_ctx(flag=False):
            every, last = (decoder(data["classes"], **options, output_only_last_frame=only)[0] for only in (0, 1))
        assert (every.raw_tensor[[0, 1], [3, 1]] - last.raw_tensor).abs().max() < 1e-5


def test_hooks_follow_one_object_and_can_be_removed():
    class Counter:
        def __call__(self, n, *, step=1):
            return n + step

        def twice(self, n):
            return 2 * n

    first, second, calls = Counter(), Counter(), []
    watching = rf.hooks.setup_post_hook_on_method(first, "__call__", lambda *arguments: calls.append(arguments))
    changing = rf.hooks.setup_post_hook_on_method(first, "__call__", lambda obj, args, kwargs, result: result * 10)
    other = rf.hooks.setup_post_hook_on_method(first, "twice", lambda obj, args, kwargs, result: -result)
    assert (first(1, step=2), first.twice(2), second(1), second.twice(2)) == (30, -4, 2, 4)
    assert calls == [(first, (1,), {"step": 2}, 3)] and isinstance(first, Counter)
    twin = copy.deepcopy(first)
    changing.remove()
    changing.remove()
    assert (first(1), twin(1)) == (2, 20)
    watching.remove()
    other.remove()
    assert type(first) is Counter and vars(first) == {}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hook_on_a_module_changes_its_result(backend):
    def hooked(m, data):
        module = m.add(rf.Functional(rf.neg))
        module.register_forward_hook(lambda module, args, kwargs, y: y + args[0] * 3)
        return module(data["data"])

    assert lists(on(backend, hooked, SCALARS).run(rows([1, 2]))) == [[[2, 4]]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hit_of_the_cache_comes_in_the_callers_dims(backend):
    cache = rf.Cache(2)

    def cached(m, data):
        first, second, frames = Dim(2), Dim(2), time.alias("frames")
        assert cache.get(("table", time, first), "missing") == "missing"  # not even from the last network or batch
        cache.set(("table", time, first), (rf.expand_dim(data["data"], first), 2 * first))
        y, twice = cache.get(("table", frames, second))
        assert y.dims[1:] == (frames, second) and y.dims[2] is second and twice == 2 * second
        assert cache.get(("table", time, Dim(3))) is cache.get(("table", time + 1, first)) is None
        return y

    for _ in range(2):
        assert lists(on(backend, cached, SCALARS).run(rows([1, 2]))) == [[[[1, 1], [2, 2]]]]


def test_the_cache_forgets_the_oldest_and_keeps_no_dim_alive():
    cache, dim = rf.Cache(2), Dim(3)
    cache.set(dim, (rf.zeros([dim + 1]), dim))
    cache.set("b", 2)
    reference = weakref.ref(dim)
    del dim
    gc.collect()
    assert reference() is None
    assert cache.get(own := Dim(3))[0].dims == (own + 1,)
    cache.set("c", 3)
    assert (cache.get("b"), cache.get("c"), cache.get(own)[1]) == (None, 3, own)


def test_all_layers_share_one_positional_encoding():
    def model():
        return rf.encoder.conformer.ConformerEncoder(feat, feat, num_layers=3, input_layer=None, num_heads=2)

    def step(*, model, extern_data):
        assert rf.dropout_broadcast_default()
        model(extern_data["data"], in_spatial_dim=time)[0].mark_as_default_output()

    network = rf.to_network(model, step, EXTERN_DATA, behavior_version=24)
    assert sum(layer.get("activation") == "sin" for layer in network.values()) == 1


def test_train_flags_nest_and_a_functions_own_wins():
    with eagerly():
        rf.init_forward_step_run_ctx(step=5, epoch=2)
        ctx = rf.get_run_ctx()

        def flags():
            return ctx.train_flag, *(ctx.is_train_flag_enabled(func=f) for f in (rf.dropout, rf.LSTM.__call__))

        with ctx.train_flag_ctx(False, func=rf.dropout), ctx.train_flag_ctx(True):
            assert flags() == (True, False, True)
            with ctx.train_flag_ctx(True, func=[rf.dropout]), ctx.train_flag_ctx(None):
                assert flags() == (True, True, True)
            assert flags() == (True, False, True)
        assert (*flags(), ctx.step, ctx.get_epoch_tensor().raw_tensor.item()) == (False, False, False, 5, 2)
        for wrong in (rf.BatchNorm, "dropout", [rf.dropout, None], rf.BatchNorm(feat).__call__):
            with pytest.raises(TypeError, match="must be a function"):
                ctx.train_flag_ctx(True, func=wrong)
        with pytest.raises(TypeError, match="must be a function"):
            ctx.is_train_flag_enabled(func=rf.BatchNorm)


def test_the_eager_transducer_has_its_delay_penalty_after_the_warm_up():
    frames, places, classes = Dim(None), Dim(None), Dim(2)
    logits = np.random.default_rng(0).normal(size=(4, 2, 2)).astype(np.float32)

    def loss(**run):
        rf.init_train_step_run_ctx(**run)
        rf.set_lengths(frames, [4])
        rf.set_lengths(places, [1])
        return rf.transducer_loss(
            logits=rf.convert_to_tensor(logits[None], dims=[batch_dim, frames, places + 1, classes]),
            targets=rf.convert_to_tensor(np.zeros((1, 1), np.int32), dims=[batch_dim, places]),
            input_spatial_dim=frames,
            targets_spatial_dim=places,
            delay_penalty=0.5,
            delay_warmup_steps=2,
        ).raw_tensor.item()

    rf.select_backend_torch()
    try:
        found = [loss(step=1), loss(step=2), loss(train_flag=False)]
    finally:
        rf.select_backend("layers")
    assert found == pytest.approx([over_all_paths(logits, [0], delay_penalty=one)[0] for one in (0, 0.5, 0.5)], 1e-5)
