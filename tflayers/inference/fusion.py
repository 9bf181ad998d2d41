"""From `DecodingOptions` to the scorers that they name, and to the search that adds them to a model's score."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tflayers.compiler.transducer import transducers_of
from tflayers.config.loading import Config
from tflayers.config.settings.decoding import FILES, DecodingOptions, is_neural, named
from tflayers.datasets.description import DataDescription
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.arpa import read_arpa
from tflayers.decoding.decoder import Decoder
from tflayers.decoding.scorer import Scorer, Scorers
from tflayers.decoding.search import Search, frame_objective, make_search
from tflayers.decoding.text_scorers import TextScorers
from tflayers.decoding.word_lists import read_phrases, read_words
from tflayers.errors import Error, located
from tflayers.inference.neural_lm import LanguageModel
from tflayers.inference.outputs import searched_layer
from tflayers.pretrained.cache import model_path

_T = TypeVar("_T")


def weighted_scorers(options: DecodingOptions, spelling: Spelling | None, classes: int, blank: int) -> Scorers:
    """For a CTC decoder. It imports TensorFlow only for a neural language model."""
    if options.ctc_weight is not None:
        raise Error(f"{named('ctc_weight')} is for an attention decoder, and this search is CTC alone. Leave it out.")
    return [*_Sources(options, spelling, classes, blank).weighted(options).values()] if _on_text(options) else []


class Fusion:
    """A layer's search with the config's setting `decoding`, and `changes` to that. Making it reads all files."""

    def __init__(self, config: Config, data: DataDescription, layer: str, changes: Mapping[str, Any]) -> None:
        self.layer, self.plan = layer, config.search_plan
        if (frame_objective(self.plan, layer) or layer in transducers_of(self.plan)) and layer != searched_layer(
            config
        ):
            changes = {"ctc_weight": None, **changes}  # the setting's is for the attention decoder
        self.options = options = config.settings.decoding.overridden(changes)
        alone = make_search(self.plan, layer, options.beam, ctc_weight=options.ctc_weight)
        self._beam, self._sources = options.beam, None
        if asked := _on_text(options):
            with located(named(asked)):
                classes, end = alone.scored_classes()
            # With a beam, a loop is searched outside the graph even while all weights are 0, or is refused.
            self._beam = options.beam or alone.choice_beam
            make_search(self.plan, layer, self._beam)
            self._sources = _Sources(
                options, data.spellings.get(alone.target_key(config.settings.target)), classes, end
            )

    @property
    def spells_lm_words(self) -> bool:
        """Whether there is an n-gram model of words, so that a word can be unknown to it."""
        return self._sources is not None and self._sources.text.lm_units == "words"

    def search(
        self, numbers: Mapping[str, float] | None = None, scorers: Scorers = (), decoder: Decoder | None = None
    ) -> Search:
        """`numbers` replace the beam or the weights of the options, and `scorers` follow theirs."""
        options = self.options.overridden(numbers or {})
        own = self._sources.weighted(options) if self._sources else {}
        beam, scorers = None if decoder else options.beam or self._beam, [*own.values(), *scorers]
        search = make_search(self.plan, self.layer, beam, scorers, decoder, ctc_weight=options.ctc_weight)
        search.score_names += own
        return search


class LastDecoder(Generic[_T]):
    """Keeps what was made last, so that a call for each file or batch does not read its language model again."""

    def __init__(self) -> None:
        self._last: tuple[object, _T] | None = None

    def get(
        self, layer: str | None, changes: Mapping[str, Any], defaults: DecodingOptions, make: Callable[[], _T]
    ) -> _T:
        """It is made again if the arguments have changed, or a file that they name."""
        key = layer, dict(changes), _versions(defaults.overridden(changes))
        if self._last is None or self._last[0] != key:
            self._last = key, make()
        return self._last[1]


class _Sources:
    """The files that the options name, once they are read. The class `end` scores the end of the sentence."""

    def __init__(self, options: DecodingOptions, spelling: Spelling | None, classes: int, end: int) -> None:
        paths = {name: os.fspath(path) for name, path in options.given().items() if name in FILES}
        paths |= {"lm": model_path(paths["lm"])} if is_neural(options.lm) else {}
        for name, path in paths.items():
            if not os.path.exists(path):
                raise Error(f"{named(name)}: there is no file {path}")
        if spelling is None:
            raise Error(
                f"{named(_on_text(options) or '')} needs the names of the model's labels, and they have none. Give the "
                "target a 'vocab' in extern_data."
            )
        words = read_words(paths["words"]) if "words" in paths else None
        boost = read_phrases(paths["boost"]) if "boost" in paths else ()
        ngrams = read_arpa(paths["lm"]) if "lm" in paths and not is_neural(options.lm) else None
        self.text = TextScorers(spelling, classes, end, lm=ngrams, lm_units=options.lm_units, words=words, boost=boost)
        self._neural = None
        if is_neural(options.lm):
            with located(f"the language model {paths['lm']}"):
                self._neural = LanguageModel(paths["lm"]).scorer(spelling, classes, end % classes)

    def weighted(self, options: DecodingOptions) -> dict[str, tuple[Scorer, float]]:
        """By the name that each one's score has in the results."""
        weights = {
            name: options.weight(name) for name in ("lm_weight", "word_bonus", "unknown_penalty", "boost_weight")
        }
        pairs = [*([(self._neural, weights["lm_weight"])] if self._neural else []), *self.text.weighted(**weights)]
        asked = {
            "lm": options.lm,
            "words": weights["word_bonus"],
            "unknown_letters": weights["unknown_penalty"],
            "word_list": options.words,
            "boosted_words": options.boost,
        }
        return dict(zip(filter(asked.get, asked), pairs, strict=True))


def _versions(options: DecodingOptions) -> list[tuple[int, ...]]:
    files = (os.stat(path) for name, path in options.given().items() if name in FILES and os.path.exists(path))
    return [(one.st_ino, one.st_mtime_ns, one.st_size) for one in files]


def _on_text(options: DecodingOptions) -> str | None:
    """The first option that needs the text of the hypotheses."""
    return next((name for name in (*FILES, "word_bonus") if name in options.given()), None)
