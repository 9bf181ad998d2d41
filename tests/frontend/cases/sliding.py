import numpy as np

import tflayers.frontend as rf
from tests.frontend.case import case
from tests.frontend.running import feat, hidden, time
from tflayers import Dim

_PADDINGS = ["valid", "same", "same_static", 2]
one, two, three = Dim(1, name="one"), Dim(2, name="two"), Dim(3, name="three")


def _windows(x, size, stride, left, count, fill=0.0):
    padded = np.pad(x, [(left, size + stride), (0, 0)], constant_values=fill)
    return np.reshape([padded[at * stride :][:size] for at in range(count)], (count, size, x.shape[1]))


def _consistent(x, seq, p):
    return np.einsum("tki,oik->to", _windows(x, 4, 2, 1, -(-len(x) // 2)), p[0]) + p[1]


@case(_consistent)
def conv_with_consistent_same(m, x, data):
    y, out = m.add(rf.Conv1d(feat, hidden, 4, padding="same", strides=2))(x, in_spatial_dim=time)
    assert [out] == rf.make_conv_out_spatial_dims([time], filter_size=4, padding="same", strides=2)
    assert y.feature_dim == hidden
    return y


@case(behavior_version=23)
def convs_with_every_padding(m, x, data):
    convs = [rf.Conv1d(feat, hidden, 4, padding=padding, strides=3) for padding in _PADDINGS]
    convs += [rf.Conv1d(feat, feat, 3, padding="same", dilation_rate=2, with_bias=False)]
    convs += [rf.Conv1d(feat, out, 2, padding="same", groups=groups) for out, groups in ((feat, 4), (hidden, 2))]
    return [m.add(conv)(x, in_spatial_dim=time)[0] for conv in convs]


@case()
def convs_over_several_axes(m, x, data):
    plane = m.add(rf.Conv2d(one, three, (3, 2), padding=(1, 0), strides=(2, 1)))
    y, dims = plane(rf.expand_dim(x, one), in_spatial_dims=[time, feat], out_spatial_dims=[Dim(None), Dim(3)])
    cube = m.add(rf.Conv3d(three, hidden, 2, padding="same", strides=2))
    weights = m.add(rf.Parameter([hidden, feat, three]))
    options = {"in_dim": feat, "out_dim": hidden, "in_spatial_dims": [time], "filter": weights, "filter_size": [three]}
    return (
        y,
        cube(rf.expand_dim(y, two), in_spatial_dims=[two, *dims])[0],
        rf.conv(rf.expand_dim(x, two), padding="same", **options)[0],
        rf.transposed_conv(x, padding="valid", **options)[0],
    )


def _transposed(x, seq, p):
    full = np.zeros((2 * len(x) + 4, 6))
    for at, frame in enumerate(x):
        full[2 * at :][:4] += np.einsum("i,iok->ko", frame, p[0])
    return full[1:][: 2 * len(x)] + p[1]


@case(_transposed)
def transposed_conv_with_consistent_same(m, x, data):
    y, out = m.add(rf.TransposedConv1d(feat, hidden, 4, padding="same", strides=2))(x, in_spatial_dim=time)
    assert out == time * 2
    return y


@case(rf_use_consistent_same_padding=False)
def transposed_convs(m, x, data):
    convs = [rf.TransposedConv1d(feat, feat, 3, padding=padding, strides=2) for padding in ("same", "valid")]
    convs += [rf.TransposedConv1d(feat, hidden, 3, padding="valid", remove_padding=1, output_padding=1)]
    y, _ = m.add(rf.TransposedConv2d(one, three, 2, padding="same"))(
        rf.expand_dim(x, one), in_spatial_dims=[time, feat]
    )
    cube, wide = m.add(rf.TransposedConv3d(one, three, 2, padding="valid", strides=1)), rf.expand_dims(x, [one, two])
    return y, cube(wide, in_spatial_dims=[time, feat, two])[0], *(m.add(c)(x, in_spatial_dim=time)[0] for c in convs)


def _pooled(x, seq, p):
    same = _windows(x, 3, 2, 1, -(-len(x) // 2), np.nan)
    return np.nanmax(same, 1), np.nanmean(same, 1), _windows(x, 3, 2, 1, (len(x) + 1) // 2).mean(1)


@case(_pooled)
def pools_with_consistent_same(m, x, data):
    options = {"pool_size": 3, "strides": 2, "in_spatial_dim": time}
    means = (rf.pool1d(x, mode="avg", padding=padding, **options)[0] for padding in ("same", 1))
    return rf.max_pool1d(x, padding="same", **options)[0], *means


@case(behavior_version=23)
def pools_with_every_padding(m, x, data):
    options = {"pool_size": 4, "strides": 3, "in_spatial_dims": time}
    pools = [rf.pool(x, mode=mode, padding=padding, **options)[0] for mode in ("max", "avg") for padding in _PADDINGS]
    return (
        *pools,
        rf.max_pool(x, pool_size=2, dilation_rate=2, strides=1, padding="same", in_spatial_dims=time)[0],
        rf.pool2d(x, mode="avg", pool_size=(2, 3), padding="same", in_spatial_dims=[time, feat])[0],
        rf.pool3d(rf.expand_dim(x, two), mode="avg", pool_size=2, in_spatial_dims=[time, feat, two])[0],
    )


@case(
    lambda x, seq, p: (
        _windows(x, 3, 1, 1, len(x)),
        _windows(x, 3, 2, 2, -(-len(x) // 2), 5),
        _windows(x, 3, 2, 0, max(0, -(-(len(x) - 2) // 2))),
    )
)
def windows(m, x, data):
    options = {"spatial_dim": time, "window_dim": three}
    return (
        rf.window(x, **options)[0],
        rf.window(x, window_right=0, stride=2, pad_value=5, **options)[0],
        rf.window(x, padding="valid", stride=2, **options)[0],
    )


def _spectra(x, seq, p):
    frames = _windows(x.reshape(-1, 1), 6, 3, 0, max(0, (x.size - 3) // 3))[..., 0]
    return np.abs(np.fft.rfft(frames * np.hanning(7)[:6], 8))


@case(_spectra)
def short_time_spectra(m, x, data):
    samples, dim = rf.merge_dims(x, dims=[time, feat])
    return abs(rf.stft(samples, in_spatial_dim=dim, frame_step=3, frame_length=6, fft_length=8)[0])


_FLAGS = "window_use_frame_length", "align_window_left", "window_enforce_even"
# The flags, the samples that a frame needs, the window's start and its width.
_WINDOWS = [((1, 0, 1), 7, 2, 6), ((1, 1, 0), 7, 0, 7), ((0, 0, 0), 10, 1, 7), ((0, 1, 1), 10, 0, 6)]


def _other_windows(x, seq, p):
    def spectra(_, needed, start, width):
        window = np.pad(np.hanning(width + 1)[:-1], (start, 10 - start - width))
        frames = [np.pad(x.ravel(), (0, 10))[at : at + 10] * window for at in range(0, x.size - needed + 1, 3)]
        return np.abs(np.fft.rfft(np.reshape(frames, (-1, 10))))

    return tuple(spectra(*one) for one in _WINDOWS)


@case(_other_windows)
def spectra_with_other_windows(m, x, data):
    samples, dim = rf.merge_dims(x, dims=[time, feat])
    sizes = {"in_spatial_dim": dim, "frame_step": 3, "frame_length": 7, "fft_length": 10}
    flags = [dict(zip(_FLAGS, map(bool, one[0]), strict=True)) for one in _WINDOWS]
    return tuple(abs(rf.stft(samples, **sizes, **one)[0]) for one in flags)


@case()
def log_mel(m, x, data):
    samples, dim = rf.merge_dims(x, dims=[time, feat])
    options = {"sampling_rate": 100, "window_len": 0.09, "step_len": 0.04}
    return rf.audio.log_mel_filterbank_from_raw(samples, in_spatial_dim=dim, out_dim=three, **options)[0]


@case()
def centred_log_mel(m, x, data):
    samples, dim = rf.merge_dims(x, dims=[time, feat])
    options = {"sampling_rate": 100, "window_len": 0.09, "step_len": 0.04, "padding": "reflect", "dynamic_range": 0.5}
    options |= {"mel_scale": "slaney", "unit_area": True, "floor": 1e-3}
    return rf.audio.log_mel_filterbank_from_raw(samples, in_spatial_dim=dim, out_dim=three, **options)[0]


@case()
def mel_filters(m, x, data):
    return rf.audio.mel_filterbank(abs(x), in_dim=feat, out_dim=three, sampling_rate=100, fft_length=6)
