"""The values that the manual promises, on both backends."""

import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.frontend.running import BACKENDS, SCALARS, eagerly, lists, on, other_time, rows, time
from tflayers import Dim, batch_dim

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
one, two = Dim(1, name="one"), Dim(2, name="two")


def summing_conv(m, data):
    conv = m.add(rf.Conv1d(one, one, 3, padding="same", strides=2, with_bias=False))
    conv.filter.initial = 1.0
    return rf.squeeze(conv(rf.expand_dim(data["data"], one), in_spatial_dim=time)[0], one)


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [3, 9]),
        ({"behavior_version": 23}, [6, 7]),
        ({"behavior_version": 0, "rf_use_consistent_same_padding": True}, [3, 9]),
        ({"rf_use_consistent_same_padding": False}, [6, 7]),
    ],
)
def test_strided_same_padding(backend, options, want):
    assert lists(on(backend, summing_conv, SCALARS, **options).run(rows([1, 2, 3, 4], [1] * 5)))[0] == [want]


def test_scatter_keeps_its_fill_value_apart_from_its_mask(backend):
    def scattered(m, data):
        where = {"indices": rf.zeros([batch_dim, time], sparse_dim=two), "indices_dim": time}
        return rf.scatter(data["data"], fill_value=7, **where), rf.scatter(data["data"], mode="mean", **where)

    assert lists(on(backend, scattered, SCALARS).run(rows([2, 4], [1, 1, 1])))[0] == [[6, 7], [3, 0]]


def test_padding_inside_a_result_makes_a_dim_for_the_whole_batch(backend):
    def joined(m, data):
        x = data["data"]
        merged, dim = rf.merge_dims(rf.stack([x, x + 2], out_dim=two)[0], dims=[two, time])
        return (
            merged,
            rf.reduce_sum(merged, axis=dim),
            rf.concat((x, time), (x, time), handle_dynamic_dims=False)[0],
            rf.pad(x, axes=[time], padding=[(1, 1)], value=9, handle_dynamic_dims=False)[0],
            rf.pad(x, axes=[time], padding=[(1, 0)], value=9, handle_dynamic_dims=False)[0],
            rf.reverse_sequence(x, axis=time, handle_dynamic_dims=False),
        )

    short = lists(on(backend, joined, SCALARS).run(rows([1, 2], [1, 1, 1])))[0]
    assert short == [[1, 2, 0, 3, 4, 0], 10, [1, 2, 0, 1, 2, 0], [9, 1, 2, 0, 9], [9, 1, 2], [0, 2, 1]]


def test_a_sum_of_dims_is_as_wide_as_the_largest_sum(backend):
    def width(m, data):
        return rf.concat((data["data"], time), (data["other"], other_time))[1].get_dim_value_tensor()

    seqs = [{"data": np.zeros(a), "other": np.zeros(b)} for a, b in ((2, 5), (3, 4))]
    assert lists(on(backend, width, SCALARS | {"other": {"dims": [batch_dim, other_time]}}).run(seqs)) == [[7], [7]]


def test_a_state_stops_at_its_sequences_end(backend):
    def loops(m, data):
        total = rf.scan(spatial_dim=time, initial=0.0, xs=data["data"], body=lambda x, s: (None, s + x))[1]
        counted = rf.scan(initial=0, cond_dims=[], cond=lambda _, s: s < 2, body=lambda _, s: (s + 1, s + 1))
        return total, *counted[:2]

    assert lists(on(backend, loops, SCALARS).run(rows([1, 2, 3], [4]))) == [[6, [1, 2], 2], [4, [1, 2], 2]]


def test_a_position_out_of_range_names_its_sequence_unless_that_has_ended(backend):
    def picked(m, data, ahead=0):
        def body(_, at):
            return rf.gather(data["data"], indices=at + ahead, axis=time), at + 1

        return rf.scan(spatial_dim=time, initial=0, body=body)[0]

    assert lists(on(backend, picked, SCALARS).run(rows([1, 2, 3], [4]))) == [[[1, 2, 3]], [[4]]]
    with pytest.raises(tflayers.Error, match=r"test_behaviour.py, line \d+.*a position is outside") as raised:
        on(backend, lambda m, data: picked(m, data, 1), SCALARS).run(rows([], [4]))
    assert "sequence 1" in str(raised.value)


def test_batch_norm_counts_real_frames_and_each_call(backend):
    def normed(m, data):
        norm = m.add(rf.BatchNorm(one, momentum=0.5, eps=1e-9), seeded=False)
        mean = m.add(rf.RunningMean(one, alpha=0.5), seeded=False)
        x = rf.expand_dim(data["data"], one)
        return norm(x), norm(x + 2), mean(x)

    model = on(backend, normed, SCALARS)
    loss, params = model.train(rows([1, 2, 3, 4], [5], []))
    normal = (np.arange(1, 6) - 3) / np.sqrt(2)
    assert loss == pytest.approx(np.sin(normal).sum() + np.sin(normal + 1).sum() + np.sin(1.5 + 2), abs=1e-5)
    after = {"parts.0.running_mean": 3.25, "parts.0.running_variance": 1.75, "parts.1.mean": 1.5}
    assert {name: params[name].item() for name in after} == pytest.approx(after)
    assert {name: model.train(rows([]))[1][name].item() for name in after} == pytest.approx(after)
    assert model.run(rows([5]))[0][0].item() == pytest.approx(1.75 / np.sqrt(1.75))


def test_each_function_has_its_own_train_flag(backend):
    def flagged(m, data):
        ctx, x = rf.get_run_ctx(), rf.expand_dim(data["data"], one)
        frozen, by_tensor = (m.add(rf.BatchNorm(one, eps=0.0), seeded=False) for _ in "ab")
        with ctx.train_flag_ctx(True, func=rf.dropout), ctx.train_flag_ctx(False):
            results = rf.dropout(x, 0.5), frozen(x)
        with ctx.train_flag_ctx(rf.reduce_max(x, axis=x.dims) > 5, func=[rf.BatchNorm.__call__, rf.dropout]):
            return *results, by_tensor(x), rf.dropout(x, 0.5)

    model, ones = on(backend, flagged, SCALARS), rows([1] * 200)
    dropped, *others = model.run(ones)[0]
    assert set(dropped.ravel()) == {0, 2}
    assert all((y == 1).all() for y in others)
    params = model.train(rows([6, 8]))[1]
    assert [params[f"parts.{n}.running_mean"].item() for n in (0, 1)] == pytest.approx([0, 0.7])


def test_assignments_in_branches_and_loops(backend):
    def counting(m, data):
        counter = m.add(rf.Parameter([], auxiliary=True), seeded=False)
        rf.cond(rf.get_run_ctx().train_flag, lambda: counter.assign_add(100), lambda: None)
        rf.while_loop(lambda n: n < 3, lambda n: counter.assign_add(1) or n + 1, 0)
        return data["data"] * counter * m.add(rf.Parameter([]))

    model = on(backend, counting, SCALARS)
    assert [model.train(rows([1]))[1]["parts.0"].item() for _ in "ab"] == [103, 206]


def test_a_loop_may_assign_to_several_parameters(backend):
    def normed(m, data):
        norm = m.add(rf.BatchNorm(one, momentum=0.5), seeded=False)
        x = rf.expand_dim(data["data"], one)
        return rf.scan(spatial_dim=two, initial=x, body=lambda _, y: (norm(y), y + 2))[0]

    params = on(backend, normed, SCALARS).train(rows([0, 4], [2]))[1]
    assert params["parts.0.running_mean"].item() == pytest.approx(2.5)
    assert params["parts.0.running_variance"].item() == pytest.approx(2.25)


def test_keys_without_dims_meet_in_a_frame_wise_loss(backend):
    def loss(m, data):
        x, target = data["data"], data["classes"]
        return rf.cross_entropy(estimated=x, target=target, axis=x.feature_dim, estimated_type="log-probs")

    model = on(backend, loss, {"data": {"dim": 2}, "classes": {"dim": 2, "sparse": True}})
    seq = {"data": np.array([[-1, -2], [-3, -4]], "float32"), "classes": np.array([1, 0])}
    assert lists(model.run([seq])) == [[[2, 3]]]
    with pytest.raises(tflayers.Error, match="sequence 1"):
        model.run([seq, seq | {"classes": np.array([1])}])


def test_losses_are_scaled_normalised_or_only_reported(backend):
    def marked(m, data):
        x = rf.expand_dim(data["data"], two) * m.add(rf.Parameter([], initial=1.0), seeded=False)
        x.mark_as_loss("sum", scale=2)
        x.mark_as_loss("mean", use_normalized_loss=True)
        x.mark_as_loss("custom", use_normalized_loss=True, custom_inv_norm_factor=time.get_size_tensor() + 1)
        rf.reduce_max(x, axis=x.dims).mark_as_loss("once")
        rf.pack_padded(x, dims=[batch_dim, time])[0].mark_as_loss("packed", use_normalized_loss=True)
        (x > 1).mark_as_loss("error", as_error=True)
        return x > 0

    want = 2 * 20 + 20 / 8 + 20 / 6 + 4 + 20 / 8
    loss, gradients = on(backend, marked, SCALARS).gradients(rows([1, 2, 3], [4]))
    assert (loss, gradients["parts.0"].item()) == pytest.approx((want, want))


def test_gradients_can_be_scaled(backend):
    def scaled(m, data):
        rf.scaled_gradient(data["data"] * m.add(rf.Parameter([], initial=1.0), seeded=False), -2).mark_as_loss("x")
        return data["data"] > 0

    loss, gradients = on(backend, scaled, SCALARS).gradients(rows([1, 2]))
    assert (loss, gradients["parts.0"].item()) == (3, -6)


def test_scaling_a_gradient_keeps_infinite_values(backend):
    net = on(backend, lambda m, data: rf.scaled_gradient(rf.log(data["data"]), 0.5), SCALARS)
    assert net.run(rows([0, 1]))[0][0].tolist() == [-np.inf, 0]


def test_an_empty_batch_gives_no_results(backend):
    assert on(backend, lambda m, data: rf.reduce_mean(data["data"], axis=time), SCALARS).run([]) == []


def test_without_masks_what_touches_no_padding_is_the_same(backend):
    def pooled(m, data):
        return rf.max_pool1d(data["data"], pool_size=2, in_spatial_dim=time)[0]

    assert lists(on(backend, pooled, SCALARS, rf_use_mask_pool=False).run(rows([-1, -2, -4, -3], [5, 6]))) == [
        [[-1, -3]],
        [[6]],
    ]
    with eagerly(rf_use_mask_conv=False):
        assert [rf.use_mask_default(func_name=name) for name in ("conv", "pool")] == [False, True]
    with eagerly(rf_use_mask_conv=False, rf_use_mask=True):
        assert rf.use_mask_default(func_name="conv")
