"""Audio at the rate of the model and at other speeds, in batches of seconds, from several threads."""

import numpy as np
import pytest

from tests.datasets.helpers import tone
from tflayers.config.loading import config_from_settings
from tflayers.datasets import open_dataset
from tflayers.reporting.display import Display
from tflayers.training import data_loader
from tflayers.training.data_loader import DataLoader

RAW = {"features": "raw", "peak_normalization": False}


@pytest.fixture
def corpus(write):
    def corpus(name, rate, count=1, **options):
        for number in range(count):
            write(f"{name}/{number}.wav", tone(rate // 10, rate=rate, pitch=2 * np.pi * 1000 / rate))
        return {"class": "AudioDataset", "path": name, "audio": RAW, **options}

    return corpus


def loader(name="train", **settings):
    network = {"output": {"class": "copy", "from": "data"}}
    config = config_from_settings({"network": network, "extern_data": {"data": {"dim": 1}}, **settings})
    return DataLoader(config, name, [config.plan.port("output")])


def joined(part):
    return {"class": "MetaDataset", "datasets": {"part": part}, "data_map": {"data": ("part", "data")}}


@pytest.mark.parametrize("wrapped", [dict, joined, lambda part: part | {"unique_seq_tags": True}])
def test_dev_follows_the_rate_of_train(corpus, wrapped):
    train = corpus("a", 8000)
    dev = loader("dev", train=train, dev=wrapped(corpus("b", 44100))).dataset
    np.testing.assert_allclose(dev[0]["data"][80:-80], open_dataset(train)[0]["data"][80:-80], atol=1e-3)
    assert dev.lengths("data").tolist() == [800]


def trained_lengths(reader, epoch, skip=0):
    with reader.training_batches(epoch, skip=skip) as stream:
        return [batch.arrays[1].tolist() for batch, _ in stream]


@pytest.mark.parametrize("wrapped", [dict, joined, lambda part: part | {"unique_seq_tags": True}])
def test_speeds_follow_the_epoch_and_act_only_in_training(corpus, wrapped):
    train = wrapped(corpus("a", 8000, 20, speed_perturbation=[0.8, 1.0, 1.25]))
    reader = loader(train=train, batch_size=2400, batching="default")
    first = trained_lengths(reader, 1)
    assert {length for batch in first for length in batch} == {1000, 800, 640}
    assert all(len(batch) * max(batch) <= 2400 for batch in first)
    assert first != trained_lengths(reader, 2)
    assert first[2:] == trained_lengths(loader(train=train, batch_size=2400, batching="default"), 1, skip=2)
    with reader.whole_pass(Display()) as batches:
        assert {len(record.arrays["data"]) for _, records in batches for record in records} == {800}
    assert reader.own.to_json() == open_dataset(corpus("a", 8000)).description().to_json()


def test_speed_changes_the_pitch_too(corpus):
    samples = open_dataset(corpus("a", 8000, speed_perturbation=[1.25])).for_training(1, 1)[0]["data"][:, 0]
    assert np.abs(np.fft.rfft(samples, 8000)).argmax() == 1250


@pytest.mark.parametrize(
    ("audio", "settings", "trained", "scored"),
    [
        (RAW, {}, 8, 8),  # more than the default of batch_size
        ({"num_feature_filters": 1}, {}, 7, 7),  # 0.1 s give 11 frames
        (RAW | {"sample_rate": 16000}, {"batch_size": 4800}, 3, 3),
        (RAW, {"batch_size_dev": 1600, "max_seqs": 5}, 5, 2),
    ],
)
def test_batches_in_seconds(corpus, audio, settings, trained, scored):
    reader = loader(train=corpus("a", 8000, 9, audio=audio), batch_seconds=0.8, **settings)
    assert max(map(len, trained_lengths(reader, 1))) == trained
    with reader.whole_pass(Display()) as batches:
        assert max(batch.size for batch, _ in batches) == scored


def test_batches_do_not_depend_on_the_number_of_threads(corpus, monkeypatch):
    audio = RAW | {"pre_process": lambda samples, random_state: samples + random_state.normal(size=len(samples))}
    train = joined(corpus("a", 8000, 30, audio=audio, speed_perturbation=[0.9, 1.1]))

    def batches(threads):
        monkeypatch.setattr(data_loader, "core_count", lambda: threads)
        with loader(train=train, max_seqs=2).training_batches(1) as stream:
            return [(batch.arrays[0].tobytes(), done) for batch, done in stream]

    assert batches(1) == batches(5)
