import numpy as np
import pytest

import tflayers
from tests.layers.running import stack
from tests.streaming import networks
from tests.streaming.chunks import assert_streams, noise, pieces, randomised
from tests.streaming.networks import AUDIO, FEATURES, SEVERAL_KEYS, add, attention, conv
from tflayers import Dim, batch_dim
from tflayers.layers import Layer, Reach
from tflayers.lazy import tf


@pytest.fixture(scope="module")
def recognizer():
    return randomised(networks.RECOGNIZER, AUDIO)


@pytest.fixture(scope="module")
def loop():
    return randomised(networks.LOOP, SEVERAL_KEYS)


def with_labels(frames):
    return {"data": noise(frames, 4), "labels": np.arange(frames) % 5, "speaker": noise(4)}


@pytest.mark.parametrize("samples", [0, 15, 16, 203])
def test_audio_to_labels(recognizer, samples):
    assert_streams(recognizer, {"data": noise(samples)})


@pytest.mark.parametrize("name", ["U_NET", "LOCAL_ATTENTION", "TRAINING_ONLY"])
def test_a_network_streams(name):
    net = randomised(getattr(networks, name), FEATURES)
    for frames in (0, 1, 12, 13):
        assert_streams(net, {"data": noise(frames, 4)})


@pytest.mark.parametrize("frames", [0, 1, 11])
def test_a_loop_over_the_frames_streams(loop, frames):
    assert_streams(loop, with_labels(frames))


def test_a_layer_inside_a_loop_streams(loop):
    assert_streams(loop, with_labels(5), [[2]], "output/label")


def state_sizes(net, chunk):
    stream, sizes = net.stream(), []
    for _ in range(60):
        stream.push(chunk)
        sizes.append(stream.state_bytes)
    return sizes


def test_the_state_does_not_grow(recognizer, loop):
    for sizes in (state_sizes(recognizer, noise(13)), state_sizes(loop, with_labels(3))):
        assert max(sizes[40:]) == max(sizes[20:40]) < 1000


def test_the_state_of_unlimited_attention_grows_by_a_key_and_a_value_a_frame():
    sizes = state_sizes(randomised({"output": attention("data")}, FEATURES), noise(1, 4))
    assert set(np.diff(sizes)) == {2 * 4 * 4}


def test_a_causal_conv_answers_at_once_and_keeps_only_what_it_will_read():
    net = randomised(
        stack([{"class": "pad", "axes": "T", "padding": (4, 0)}, conv("l0", 5, padding="valid")]), FEATURES
    )
    assert [len(piece) for piece in pieces(net, {"data": noise(4, 4)}, [1, 0, 3])] == [1, 0, 3, 0]
    assert set(state_sizes(net, noise(3, 4))) == {8 + 4 * 4 * 4}


def test_several_outputs_each_come_as_soon_as_they_can():
    net, x = randomised({"near": conv("data", 3), "output": conv("near", 5)}, FEATURES), noise(6, 4)
    stream = net.stream(["near", "output"])
    first, rest = stream.push(x), stream.finish()
    assert (len(first["near"]), len(first["output"])) == (5, 3)
    for name, want in net.run([{"data": x}], ["near", "output"])[0].items():
        np.testing.assert_allclose(np.concatenate([first[name], rest[name]]), want, atol=1e-5)


def test_streams_are_independent_and_follow_new_parameters():
    net, x = randomised({"output": conv("data", 3)}, FEATURES), noise(5, 4)
    first, second = net.stream(), net.stream()
    got = [first.push(x[:2]), second.push(-x), first.push(x[2:].tolist()), first.push([]), first.finish()]
    del got[1]
    np.testing.assert_allclose(np.concatenate(got), net.run([{"data": x}])[0]["output"], atol=1e-5)
    net.set_params({"output/W": np.zeros((3, 4, 4)), "output/bias": np.ones(4)})
    assert net.stream().push(x).tolist() == [[1] * 4] * 4


def test_a_refused_chunk_leaves_the_stream_as_it_was(loop):
    seq, stream = with_labels(6), loop.stream()
    with pytest.raises(tflayers.Error, match="'speaker' was never given"):
        stream.finish()
    got = [stream.push(seq | {"data": seq["data"][:3], "labels": seq["labels"][:3]})]
    rest = {"data": seq["data"][3:], "labels": seq["labels"][3:]}
    for chunk, message in [
        (rest["data"], "as a dict with the keys 'data', 'labels'"),
        ({"data": rest["data"]}, "'labels' is missing"),
        (rest | {"data": noise(3, 5)}, r"'data' has the shape \(3, 5\)"),
        (rest | {"labels": [0]}, "equally many frames"),
        (rest | {"labels": [0, 1, 9]}, "the label 9"),
        (rest | {"speaker": np.ones(4)}, "cannot change"),
    ]:
        with pytest.raises(tflayers.Error, match=message):
            stream.push(chunk)
    got += [stream.push(rest), stream.finish()]
    np.testing.assert_allclose(np.concatenate(got), loop.run([seq])[0]["output"], atol=1e-4)
    for call in (stream.finish, lambda: stream.push(rest)):
        with pytest.raises(tflayers.Error, match="has finished"):
            call()


def test_conditions_on_the_data_are_checked():
    network = {
        "index": {"class": "cast", "from": "data", "dtype": "int32"},
        "table": {"class": "constant", "value": [5.0, 6.0]},
        "output": {"class": "gather", "from": "table", "axis": "F", "position": "index"},
    }
    stream = randomised(network, AUDIO).stream()
    assert stream.push([1, 0]).tolist() == [6, 5]
    with pytest.raises(tflayers.Error, match=r"layer 'output' \(gather\): a position is outside"):
        stream.push([2])


def test_lengths_that_must_agree_are_checked_at_the_end():
    network = {
        "half": {"class": "pool", "from": "data", "mode": "max", "pool_size": (2,)},
        "up": {"class": "repeat", "from": "half", "repetitions": 2},
        "output": {"class": "reinterpret_data", "from": "up", "size_base": "data"},
    }
    net = randomised(network, FEATURES)
    assert_streams(net, {"data": noise(6, 4)})
    with pytest.raises(tflayers.Error, match=r"layer 'output'.*ends with 4 frames, but its Dim has 5"):
        pieces(net, {"data": noise(5, 4)}, [2])


def test_users_dims_stream():
    time, half = Dim(None, name="time"), Dim(None, name="half")
    network = {
        "a": conv("data", 3, strides=2, padding="same_static", out_spatial_dims=half),
        "b": conv("data", 5, strides=2, padding=2, in_spatial_dims=[time], out_spatial_dims=half),
        "ones": {"class": "constant", "value": 1.0, "shape": [half]},
        "output": add("a", "b", "ones"),
    }
    assert_streams(randomised(network, {"data": {"dims": [batch_dim, time, Dim(4)]}}), {"data": noise(9, 4)})


def test_a_layer_that_reads_no_frames_follows_its_dim():
    time = Dim(None, name="time")
    network = {
        "ones": {"class": "constant", "value": 1.0, "shape": [(time - 2).ceildiv_right(2) * 3 + 1]},
        "down": conv("data", 3, strides=2, padding="valid"),
        "up": {"class": "repeat", "from": "down", "repetitions": 3},
        "padded": {"class": "pad", "from": "up", "axes": "T", "padding": (1, 0)},
        "count": {"class": "cumsum", "from": "ones"},
        "output": add("count", "padded"),
    }
    net = randomised(network, {"data": {"dims": [batch_dim, time, Dim(4)]}})
    for frames in (0, 2, 9, 10):
        assert_streams(net, {"data": noise(frames, 4)})
    assert_streams(net, {"data": noise(9, 4)}, layer="count")


class _Peak(Layer, name="test_peak"):
    """The largest value so far."""

    def reach(self, ctx, x):
        return Reach(before=None, resumes=True)

    def first_state(self, ctx, x):
        return {"peak": tf.fill([1, x.dim], -np.inf)}

    def resume(self, ctx, state, x):
        frames = tf.scan(tf.maximum, x.tensor[0], state["peak"][0])
        return frames[None], {"peak": frames[-1:]}


def test_a_users_layer_resumes():
    net, x = randomised({"output": {"class": "test_peak", "from": "data"}}, FEATURES), noise(9, 4) - 5
    np.testing.assert_array_equal(np.concatenate(pieces(net, {"data": x}, [0, 2, 1])), np.maximum.accumulate(x))
