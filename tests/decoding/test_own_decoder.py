import numpy as np
import pytest

import tflayers
from tflayers.decoding import Decoder, Hypothesis
from tflayers.decoding.decoder import run_decoder


@pytest.mark.parametrize("result", [None, [], [Hypothesis([1], 0.0)], [[([1], 0.0)]]])
def test_a_result_of_another_form_is_refused(result):
    class Mine(Decoder):
        def decode(self, seqs, scorers=()):
            return result

    with pytest.raises(tflayers.Error, match=r"the decoder Mine: decode\(\) must return a list of Hypothesis for each"):
        run_decoder(Mine(), [{"data": np.ones(2)}], ())
