import wave

import numpy as np

from network_defs import digit_strings, listen, streaming_digits
from tests.streaming.chunks import randomised
from tflayers.cli.main import main, train_main
from tflayers.datasets.audio.log_mel import read_wav
from tflayers.metrics import greedy_ctc
from tflayers.runtime.checkpoint_reader import CheckpointReader


def write_wav(path, samples, rate=8000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 2**15).astype("<i2").tobytes())


def tone(digit):
    return 0.3 * np.sin(np.arange(1600) * 0.3 * (digit + 1))


def test_listen_prints_what_the_offline_network_finds(tmp_path, monkeypatch, capsys):
    """One step of training leaves it guessing, which gives it much to print."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recordings").mkdir()
    for take in (0, 5, 8):
        write_wav(f"recordings/7_tone_{take}.wav", tone(7))
    config = [streaming_digits.__file__, "++recordings", str(tmp_path / "recordings")]
    assert train_main([*config, "++num_epochs", "1", "++learning_rates", "[1e-5]"]) == 0
    assert main(["export", *config, "--streaming", "--search", "-o", "digits.pb"]) == 0
    capsys.readouterr()

    write_wav("string.wav", np.concatenate([tone(digit) for digit in (7, 1, 4, 0, 9)]))
    assert listen.main(["digits.pb", "string.wav"]) == 0
    times, _, digits = zip(*map(str.split, capsys.readouterr().out.splitlines()), strict=True)
    net = randomised(streaming_digits.network, streaming_digits.extern_data)
    net.set_params(CheckpointReader(f"{streaming_digits.model}.001").read_matching(net.plan.params))
    (offline,) = net.run([{"data": read_wav((tmp_path / "string.wav").read_bytes())[0]}])
    assert list(map(int, digits)) == list(greedy_ctc(offline["output"]))
    assert float(times[0]) < float(times[-1]) <= 1

    write_wav("fast.wav", tone(0), 16000)
    assert listen.main(["digits.pb", "fast.wav"]) == listen.main(["digits.pb", "missing.wav"]) == 2
    assert "Resample it to 8000" in capsys.readouterr().err


def test_the_test_strings_hold_each_test_recording_once(shared):
    strings = digit_strings.strings(str(shared / "spoken-digits" / "recordings.zip"), "test", 0)
    assert np.bincount([digit for seq in strings for digit in seq["classes"]]).tolist() == [30] * 10
