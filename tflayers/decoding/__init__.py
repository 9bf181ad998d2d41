"""From scores to label sequences: scorers, and the decoders that search with them. NumPy only."""

from tflayers.decoding.arpa import read_arpa
from tflayers.decoding.beam_search import BeamSearch
from tflayers.decoding.ctc import CtcBeamSearch, CtcGreedy
from tflayers.decoding.ctc_prefix import CtcPrefixScorer
from tflayers.decoding.decoder import Decoder, Hypothesis
from tflayers.decoding.scorer import Scorer
from tflayers.decoding.text_scorers import TextScorers
from tflayers.decoding.transducer import TransducerBeamSearch, TransducerGreedy, TransducerScorer

__all__ = [
    "BeamSearch",
    "CtcBeamSearch",
    "CtcGreedy",
    "CtcPrefixScorer",
    "Decoder",
    "Hypothesis",
    "Scorer",
    "TextScorers",
    "TransducerBeamSearch",
    "TransducerGreedy",
    "TransducerScorer",
    "read_arpa",
]
