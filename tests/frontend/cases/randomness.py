"""Random functions where their result is certain. Their distributions are tested in ../test_noise.py."""

import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import feat, hidden, time
from tflayers import batch_dim


@case(lambda x, seq, p: (x + 2, x + 3, x + 4, np.full(len(x), 5), np.full(x.shape, True)))
def distributions_without_spread(m, x, data):
    return (
        x + rf.random_normal(x.dims, mean=2.0, stddev=0.0),
        x + rf.random_truncated_normal(x.dims, mean=3.0, stddev=0.0),
        x + rf.random_uniform(x.dims, minval=4.0, maxval=4.0),
        rf.random_uniform([batch_dim, time], dtype="int32", minval=5, maxval=6),
        abs(rf.random(x.dims, distribution="uniform", bound=0.5)) <= 0.5,
    )


@case(lambda x, seq, p: (x, 0 * x, x, x @ p[0] + p[1]))
def augmentation_is_off_outside_training(m, x, data):
    linear = rf.weight_dropout(m.add(rf.Linear(feat, hidden)), "weight", drop_prob=0.5)
    return (
        rf.dropout(x, 0.5, axis=rf.dropout_broadcast_default() and feat),
        rf.dropout(x, 1.0, on_forward=True),
        rf.audio.specaugment(x, spatial_dim=time, feature_dim=feat),
        rf.weight_noise(linear, "bias", std=1.0)(x),
    )


@case(lambda x, seq, p: (np.tanh(x @ p[0] + p[1]) ** 2, np.arange(len(x))))
def a_checkpoint_scope_changes_nothing(m, x, data):
    with rf.gradient_checkpoint_scope():
        y = rf.tanh(rf.dropout(m.add(rf.Linear(feat, hidden))(x), 0.5))
        positions = rf.range_over_dim(time, dtype="float32")  # a result that follows from the lengths alone
    return y * y, positions


@case(lambda x, seq, p: (0 * x, x))
def a_train_flag_for_one_function(m, x, data):
    with rf.get_run_ctx().train_flag_ctx(True, func=rf.dropout):
        inside = rf.dropout(x, 1.0)
    return inside, rf.dropout(x, 1.0)


@case(lambda x, seq, p: (np.where(np.arange(4) == 2, 7, x), np.full_like(x, 7), x))
def masks_that_leave_no_choice(m, x, data):
    shared = {"mask_axis": feat, "broadcast_axis": {time}, "max_dims": 2, "mask_value": 7}
    return (
        rf.audio.mask(x, mask_axis=feat, pos=rf.constant(2, dims=[]), max_amount=1, mask_value=7),
        rf.audio.random_mask(x, min_num=200, max_num=200, **shared),
        rf.audio.random_mask(x, min_num=0, max_num=0, **shared),
    )
