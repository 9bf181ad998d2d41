import pytest

import tflayers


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
