"""From `DecodingOptions` to the scorers that they name, and to the search that adds them to a model's score."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from tflayers.config.loading import Config
from tflayers.config.settings.decoding import FILES, DecodingOptions, named
from tflayers.datasets.description import DataDescription
from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.decoder import Decoder
from tflayers.decoding.scorer import Scorer, Scorers
from tflayers.decoding.search import Search, frame_objective, make_search
from tflayers.errors import Error, located
from tflayers.inference.outputs import searched_layer

_ON_TEXT = (*FILES, "word_bonus")


def weighted_scorers(options: DecodingOptions, spelling: Spelling | None, classes: int, blank: int) -> Scorers:
    """For a CTC decoder. It imports TensorFlow only for a neural language model."""
    if options.ctc_weight is not None:
        raise Error(f"{named('ctc_weight')} is for an attention decoder, and this search is CTC alone. Leave it out.")
    return _weighted(_load_scorers(options, spelling, classes, blank), options)


class Fusion:
    """A layer's search with the config's setting `decoding`, and `changes` to that. Making it reads all files."""

    def __init__(self, config: Config, data: DataDescription, layer: str, changes: Mapping[str, Any]) -> None:
        self.layer, self.plan = layer, config.search_plan
        if frame_objective(self.plan, layer) and layer != searched_layer(config):
            changes = {"ctc_weight": None, **changes}  # the setting's is for the attention decoder
        self.options = options = config.settings.decoding.overridden(changes)
        alone = make_search(self.plan, layer, options.beam, ctc_weight=options.ctc_weight)
        self.spelling = data.spellings.get(alone.target_key(config.settings.target))
        self._loaded: dict[str, Scorer] = {}
        if asked := [name for name in _ON_TEXT if name in options.given()]:
            with located(named(asked[0])):
                classes, end = alone.scored_classes()
            self._loaded = _load_scorers(options, self.spelling, classes, end)

    @property
    def scorers(self) -> Scorers:
        return _weighted(self._loaded, self.options)

    def search(
        self, numbers: Mapping[str, float] | None = None, scorers: Scorers = (), decoder: Decoder | None = None
    ) -> Search:
        """`numbers` replace the beam or the weights of the options, and `scorers` follow theirs."""
        options = self.options.overridden(numbers or {})
        beam, scorers = None if decoder else options.beam, [*_weighted(self._loaded, options), *scorers]
        search = make_search(self.plan, self.layer, beam, scorers, decoder, ctc_weight=options.ctc_weight)
        search.score_names += self._loaded
        return search


def _load_scorers(options: DecodingOptions, spelling: Spelling | None, classes: int, end: int) -> dict[str, Scorer]:
    """By the name of the option that asks for each. The column `end` scores the end of the sentence."""
    for name in FILES:
        if (path := vars(options)[name]) is not None and not os.path.exists(path):
            raise Error(f"{named(name)}: there is no file {os.fspath(path)}")
    if asked := [name for name in _ON_TEXT if name in options.given()]:
        raise Error(f"{named(asked[0])} is not supported yet")
    return {}


def _weighted(scorers: Mapping[str, Scorer], options: DecodingOptions) -> Scorers:
    weights = {"lm": "lm_weight", "word_bonus": "word_bonus", "boost": "boost_weight"}
    return [(scorer, options.weight(weights[name]) if name in weights else 1.0) for name, scorer in scorers.items()]
