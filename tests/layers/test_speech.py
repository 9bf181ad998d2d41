"""SpecAugment in training, and the Conformer's subsampling."""

import numpy as np
import pytest

import tflayers
from tflayers.lazy import tf

EXTERN_DATA = {"data": {"dim": 20}}
SEQS = [{"data": np.random.default_rng(n).standard_normal((n, 20)).astype("float32")} for n in (200, 0, 1, 40, 200)]


def in_training(**options):
    """The layer's results in one training step, as a formula sees them."""
    seen = []

    def keep(source, **_):
        with tf.control_dependencies([tf.numpy_function(lambda x: seen.append(x.copy()), [source(0)], [])]):
            return tf.identity(source(0))

    network = {
        "masked": {"class": "specaugment", "from": "data", **options},
        "kept": {"class": "eval", "from": "masked", "eval": keep, "mixes_sequences": True},
        "output": {"class": "linear", "from": "kept", "n_out": 1, "loss": "as_is"},
    }
    tflayers.Trainer(tflayers.compile(network, EXTERN_DATA)).step(SEQS)
    return [result[: len(seq["data"])] for seq, result in zip(SEQS, seen[-1], strict=True)]


@pytest.mark.parametrize("width", [12, 0.25])
def test_specaugment_hides_stretches_of_each_sequence_behind_its_mean(width):
    results, starts = in_training(time_masks=1, time_width=width, freq_masks=0), set()
    for seq, result in zip(SEQS, results, strict=True):
        (frames,) = np.nonzero((result != seq["data"]).any(1))
        assert len(frames) <= (width if width > 1 else width * len(result)) and (np.diff(frames) == 1).all()
        if len(frames):
            starts.add(frames[0])
            np.testing.assert_allclose(result[frames] - seq["data"].mean(0), 0, atol=1e-6)
    assert len(starts) > 1


def test_specaugment_hides_bands_in_all_frames():
    hidden = in_training(time_masks=0, freq_masks=3, freq_width=4)[0] != SEQS[0]["data"]
    assert (hidden == hidden[0]).all() and 0 < hidden[0].sum() <= 12


@pytest.mark.parametrize("subsampling", [2, 4, 8])
def test_a_subsampling_conformer_streams_and_follows_the_alone_rule(subsampling):
    encoder = {"class": "conformer", "n_out": 8, "num_layers": 2, "subsampling": subsampling, "conv_norm": "batch_norm"}
    net = tflayers.compile({"output": encoder | {"causal": True, "history": 3}}, EXTERN_DATA)
    for seq, result in zip(SEQS[:4], net.run(SEQS), strict=False):
        assert result["output"].shape == (-(-len(seq["data"]) // subsampling), 8)
        stream = net.stream()
        pieces = [stream.push(chunk) for chunk in np.array_split(seq["data"], 3)]
        np.testing.assert_allclose(np.concatenate([*pieces, stream.finish()]), result["output"], atol=1e-4)


def test_a_block_of_the_conformer_can_carry_a_loss():
    network = {
        "output": {"class": "conformer", "n_out": 8, "num_layers": 2},
        "early": {"class": "softmax", "from": "output/block1", "loss": "ctc"},
    }
    assert tflayers.infer(network, EXTERN_DATA | {"classes": {"dim": 5, "sparse": True}}).params["early/W"] == (8, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_heads": 3}, r"layer 'output' \(conformer\): option 'n_out' is 256. Make it a multiple"),
        ({"history": 3}, "'history' needs 'causal'"),
        ({"layers": 3}, "Did you mean 'num_layers'"),
        ({"subsampling": 3}, "'subsampling' must be one of 1, 2, 4, 8"),
    ],
)
def test_the_conformers_errors_name_its_own_options(options, message):
    with pytest.raises(tflayers.Error, match=message):
        tflayers.infer({"output": {"class": "conformer", **options}}, EXTERN_DATA)
