import numpy as np

from tests.layers.case import Case

_OLD = "batch_norm/output_output_output_"
_STATISTICS = ("mean", "variance", "gamma", "beta")


def _moments(x, axes):
    count = max(np.prod([x.shape[axis] for axis in axes]), 1)
    mean = x.sum(axes, keepdims=True) / count
    return mean, ((x - mean) ** 2).sum(axes, keepdims=True) / count


def _normalised(x, axes, epsilon):
    mean, variance = _moments(x.astype(float), axes)
    return (x - mean) / np.sqrt(variance + epsilon)


def _batch_norm(x, p, prefix, own_weight):
    mean, variance, gamma, beta = (p[prefix + name].ravel() for name in _STATISTICS)
    own_mean, own_variance = _moments(x, (0,))
    mean, variance = mean + own_weight * (own_mean - mean), variance + own_weight * (own_variance - variance)
    return (x - mean) / np.sqrt(variance + 1e-3) * gamma + beta


CASES = [
    Case(
        "time_and_features_without_epsilon",
        {"class": "norm", "from": "x", "axes": "TF", "epsilon": 0},
        lambda seq, p: _normalised(seq["data"], (0, 1), 0) * p["scale"] + p["bias"],
        {"scale": (3,), "bias": (3,)},
        streams=False,
    ),
    Case(
        "one_of_two_dynamic_axes",
        {"class": "norm", "from": "x", "axis": "dyn:1", "epsilon": 0.1, "param_shape": ["F", "dim:2"], "bias": False},
        lambda seq, p: _normalised(seq["data"], (1,), 0.1) * p["scale"].T,
        {"scale": (3, 2)},
        {"data": {"shape": (None, None, 2, 3)}},
        streams=False,
    ),
    Case(
        "default",
        {"class": "layer_norm", "from": "x"},
        lambda seq, p: _normalised(seq["data"], (1,), 1e-6) * p["scale"] + p["bias"],
        {"scale": (3,), "bias": (3,)},
    ),
    Case(
        "running_statistics",
        {"class": "batch_norm", "from": "x"},
        lambda seq, p: _batch_norm(seq["data"], p, "batch_norm/v2_", 0),
        {f"batch_norm/v2_{name}": (3,) for name in _STATISTICS},
    ),
    Case(
        "version_0_uses_the_stored_statistics",
        {"class": "batch_norm", "from": "x"},
        lambda seq, p: _batch_norm(seq["data"], p, _OLD, 0),
        {_OLD + name: (1, 1, 3) for name in _STATISTICS},
        behavior_version=0,
    ),
    Case(
        "forced_to_mix_in_the_sequence",
        {"class": "batch_norm", "from": "x", "force_sample": True, "use_sample": 0.25},
        lambda seq, p: _batch_norm(seq["data"], p, "batch_norm/v2_", 0.75),
        {f"batch_norm/v2_{name}": (3,) for name in _STATISTICS},
        streams=False,
    ),
]
