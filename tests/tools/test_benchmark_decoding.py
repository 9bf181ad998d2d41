import numpy as np

from tflayers import metrics
from tflayers.decoding import TextScorers, read_arpa
from tflayers.decoding.kneser_ney import KneserNey
from tools.benchmark_decoding import BLANK, LABELS, make_log_probs, make_sentences, ours


def test_the_language_model_corrects_most_errors_in_the_generated_speech(tmp_path):
    KneserNey(make_sentences(20_000, 1, vocabulary=500), 3).write(path := str(tmp_path / "lm.arpa"))
    said, rng = make_sentences(400, 2, vocabulary=500), np.random.default_rng(0)
    utterances = [make_log_probs(sentence, rng) for sentence in said]
    scorers = TextScorers(LABELS, BLANK + 1, BLANK, lm=read_arpa(path)).weighted()
    without, with_lm = (metrics.error_rate(ours(8, one)(utterances), said) for one in ((), scorers))
    assert 0.1 < without < 0.3 and with_lm < without / 3
