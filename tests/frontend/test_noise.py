import numpy as np
import pytest

import tflayers.frontend as rf
from tests.frontend.running import BACKENDS, SCALARS, on, rows, time
from tflayers import Dim, batch_dim

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
wide, other = Dim(60, name="wide"), Dim(60, name="other")


def in_training(function, *functions):
    def run(m, data):
        with rf.get_run_ctx().train_flag_ctx(True, func=list(functions) or None):
            return function(m, data)

    return run


def test_distributions(backend):
    def drawn(m, data):
        dims = [time, wide]
        return (
            rf.random_uniform(dims, minval=2, maxval=4),
            rf.random_normal(dims, mean=1, stddev=2),
            rf.random_truncated_normal(dims),
            rf.random(dims, distribution="uniform", bound=1),
            rf.random(dims, distribution="uniform", bound=1),
            rf.random_uniform(dims, sparse_dim=Dim(3)),
        )

    uniform, normal, cut, first, second, labels = on(backend, drawn, SCALARS).run(rows([0] * 100))[0]
    assert (uniform.min(), uniform.mean(), uniform.max()) == pytest.approx((2, 3, 4), abs=0.05)
    assert (normal.mean(), normal.std()) == pytest.approx((1, 2), abs=0.1)
    assert (np.abs(cut).max(), cut.std()) == pytest.approx((2, 0.88), abs=0.05)
    assert np.abs(first - second).mean() == pytest.approx(2 / 3, abs=0.05)
    assert np.bincount(labels.ravel()) / labels.size == pytest.approx([1 / 3] * 3, abs=0.03)


def test_dropout_varies_along_its_axes_and_is_off_outside_training(backend):
    def dropped(m, data):
        x = rf.ones([batch_dim, time, wide])
        noisy = [rf.dropout(x, 0.25, axis=axis, on_forward=True) for axis in (None, None, wide)]
        return *noisy, rf.dropout(x, rf.convert_to_tensor(0.25), on_forward=True), rf.dropout(x, 0.25)

    first, second, shared, by_tensor, off = on(backend, dropped, SCALARS).run(rows([0] * 100))[0]
    for y in (first, by_tensor):
        assert np.unique(y) == pytest.approx([0, 4 / 3])
        assert y.mean() == pytest.approx(1, abs=0.03)
    assert (first != second).any() and (first != first[0]).any()
    assert (shared == shared[0]).all() and not shared.all()
    assert (off == 1).all()


def test_each_step_of_a_loop_draws_its_own_noise(backend):
    def stepped(m, data):
        return rf.scan(spatial_dim=time, body=lambda *_: (rf.random_uniform([wide]), None))[0]

    assert len(np.unique(on(backend, stepped, SCALARS).run(rows([0] * 5))[0][0], axis=0)) == 5


def test_noise_on_weights_goes_by_its_own_flag_and_keeps_the_names(backend):
    def weights(m, data):
        first, second = (m.add(rf.Linear(wide, other), seeded=False) for _ in "ab")
        first.weight.initial = second.weight.initial = 1.0
        rf.weight_dropout(first, "weight", drop_prob=0.5)
        rf.weight_noise(second, "weight", std=0.1)
        assert [name for name, _ in first.named_parameters()] == ["weight", "bias"] and isinstance(first, rf.Linear)
        return first.weight, second.weight, first(rf.ones([wide])) + data["data"].dims[1].get_size_tensor()

    dropped, plain, mapped = on(backend, in_training(weights, rf.WeightDropout.__call__), SCALARS).run(rows([]))[0]
    assert set(dropped.ravel()) == {0, 2} and (plain == 1).all() and mapped.std() > 1
    plain, noisy, _ = on(backend, in_training(weights, rf.WeightNoise.__call__), SCALARS).run(rows([]))[0]
    assert (plain == 1).all() and (noisy.mean(), noisy.std()) == pytest.approx((1, 0.1), abs=0.01)


def test_zoneout_keeps_a_share_of_the_state_in_training(backend):
    def zoned(m, data):
        lstm = m.add(rf.ZoneoutLSTM(other, wide, zoneout_factor_output=0.3))
        x = rf.random_normal([batch_dim, time, other])
        return lstm(x, state=lstm.default_initial_state(batch_dims=[batch_dim]), spatial_dim=time)[0]

    (y,) = on(backend, in_training(zoned, rf.ZoneoutLSTM.__call__), SCALARS).run(rows([0] * 40))[0]
    assert (y[1:] == y[:-1]).mean() == pytest.approx(0.3, abs=0.04)


def test_specaugment_zeroes_whole_frames_and_features(backend):
    def augmented(m, data):
        x, options = rf.ones([batch_dim, time, wide], feature_dim=wide), {"spatial_dim": time}
        off = rf.audio.specaugment(x, **options)
        with rf.get_run_ctx().train_flag_ctx(True, func=rf.audio.specaugment):
            early = rf.audio.specaugment(x, steps=(1, 2, 3), **options)
            return off, early, rf.audio.specaugment(x, global_train_step_dependent=False, **options)

    for off, early, y in on(backend, augmented, SCALARS).run(rows([0] * 300, [0] * 400, []))[:2]:
        assert off.all() and early.all()
        frames, features = y.any(1), y.any(0)
        assert (y == np.outer(frames, features)).all()
        assert 1 <= (~frames).sum() <= 16 * 20 and 1 <= (~features).sum() <= 5 * 12
