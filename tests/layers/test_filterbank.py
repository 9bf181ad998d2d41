import numpy as np
import pytest

import tflayers
import tflayers.frontend as rf
from tests.export.exporting import CONVERTED, assert_same, exported, trained
from tests.layers.cases.filterbank import LOG_MEL, log_mel
from tflayers import Dim, batch_dim
from tflayers.layers.filterbank import dct_matrix
from tflayers.lazy import tf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'fft_size' is 1024, which gives 513 bins, but the source .* has 257"),
        ({"fft_size": 512, "f_min": 9000}, "'f_min' is 9000, but must be below 'f_max', which is 8000"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": {"class": "mel_filterbank", "from": "data", **options}}, {"data": {"dim": 257}})


@pytest.mark.parametrize(
    ("options", "size", "message"),
    [({}, 40, "must be samples of one channel"), ({"fft_size": 256}, 1, "at least 'frame_size', 400")],
)
def test_mistakes_in_log_mel(options, size, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": {"class": "log_mel", "from": "data", "n_out": 8, **options}}, {"data": {"dim": size}})


def test_a_recording_is_never_cut_to_the_fixed_length():
    net = tflayers.compile({"output": LOG_MEL | {"from": "data", "pad_to": 24}}, {"data": {"dim": 1}})
    with pytest.raises(tflayers.Error, match=r"sequence 1.*has 25 samples, and 'pad_to' is 24"):
        net.run([np.ones((24, 1)), np.ones((25, 1))])


def test_the_frontend_gives_the_layers_features():
    time, filters = Dim(None), Dim(5)
    extern_data = {"data": {"dims": [batch_dim, time]}}
    options = {"padding": "reflect", "mel_scale": "slaney", "unit_area": True, "dynamic_range": 1.5, "f_min": 50}

    def forward_step(*, extern_data, **_):
        samples, fixed = rf.slice(extern_data["data"], axis=time, size=2000)
        logs, _ = rf.audio.log_mel_filterbank_from_raw(
            samples, in_spatial_dim=fixed, out_dim=filters, n_fft=400, **options
        )
        logs.mark_as_default_output()

    modules = rf.to_network(lambda **_: rf.Module(), forward_step, extern_data, behavior_version=24)
    layer = {"output": {"class": "log_mel", "from": "data", "n_out": 5, "pad_to": 2000, **options}}
    seqs = [np.random.default_rng(0).standard_normal(length) for length in (700, 2000)]
    assert_same(*(tflayers.compile(network, extern_data).run(seqs) for network in (modules, layer)))


@pytest.mark.parametrize("form", CONVERTED)
def test_log_mel_is_exported(tmp_path, form):
    layer = LOG_MEL | {"from": "data", "padding": "reflect", "pad_to": 60, "dynamic_range": 2}
    model, _ = exported(tmp_path, trained({"output": layer}, {"data": {"dim": 1}}), form)
    samples = np.random.default_rng(0).standard_normal((11, 1))
    want = log_mel(samples, reflect=True, pad_to=60, dynamic_range=2)
    np.testing.assert_allclose(model.run([samples])[0]["output"], want, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "norm"), [(1, None), *((kind, norm) for kind in (2, 3, 4) for norm in (None, "ortho"))]
)
def test_the_cosine_transform_is_tensorflows(kind, norm):
    want = tf.signal.dct(tf.eye(5), kind, norm=norm)
    np.testing.assert_allclose(dct_matrix(5, kind, orthonormal=bool(norm)), want, atol=1e-5)
