"""`TextScorers`: an n-gram language model, a word list and phrases, as scorers of a model's labels."""

from __future__ import annotations

import functools
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence

from tflayers.datasets.text.spelling import Spelling
from tflayers.decoding.automaton import LabelNgramScorer
from tflayers.decoding.lm_vocabulary import Alphabet, LmUnits, is_symbol, label_ids, lm_units_of, word_ids
from tflayers.decoding.ngram import NgramModel
from tflayers.decoding.prefix_tree import LabelLetters
from tflayers.decoding.scorer import Scorer
from tflayers.decoding.word_scorers import Lexicon, PhraseBoost, WordScorer
from tflayers.errors import Error, NetworkWarning, listing, show
from tflayers.options import Offset, PositiveInt, convert_option


class TextScorers:
    """Makes scorers from an n-gram language model, a list of the allowed `words`, and phrases to `boost`.

    `labels` are the names of the model's labels. `classes` counts the model's outputs, and `end_label` is the class of
    CTC's blank or of the end label. `lm_units` says whether the tokens of `lm` are `"words"` or `"labels"`, and by
    default follows from the two vocabularies.
    """

    def __init__(
        self,
        labels: Spelling | Sequence[str],
        classes: int,
        end_label: int,
        *,
        lm: NgramModel | None = None,
        lm_units: LmUnits | None = None,
        words: Sequence[str] | None = None,
        boost: Sequence[str] = (),
    ) -> None:
        spelling = labels if isinstance(labels, Spelling) else Spelling.of_names(list(labels))
        classes = convert_option("classes", classes, PositiveInt)
        if not -classes <= convert_option("end_label", end_label, Offset) < classes:
            raise Error(f"the end label is class {end_label}, but there are only {classes} classes.")
        if len(spelling.labels) > classes:
            raise Error(f"there are {len(spelling.labels)} labels, but only {classes} classes.")
        if not isinstance(lm, NgramModel | None):
            raise Error(f"'lm' must be what read_arpa() returns, not {show(lm)}")
        if convert_option("lm_units", lm_units, LmUnits | None) and lm is None:
            raise Error("--lm-units is for an n-gram language model, and there is none.")
        end = end_label % classes
        silent = {end, *spelling.prefix, *spelling.postfix} - {spelling.ids.get(spelling.space or "", -1)}
        names = spelling.names(range(classes))
        texts = [b"" if label in silent else spelling.written(label) for label in range(classes)]
        self._alphabet, letters = Alphabet(spelling, texts), LabelLetters(texts)
        # In a script without spaces, the bonus and the phrases go by characters.
        has_no_words = spelling.units == "characters" and spelling.space is None
        counted = LabelLetters([text and b" " + text for text in texts]) if has_no_words else letters

        phrases = self._spelled("phrases to boost", boost, must_all_fit=True)
        listed = {word.encode() for phrase in phrases for word in phrase}
        if words is not None:
            listed.update(word.encode() for line in self._spelled("words of the word list", words) for word in line)
        split = {tuple(map(str.encode, "".join(phrase) if has_no_words else phrase)) for phrase in phrases}
        self._boost = PhraseBoost(counted, end, split) if phrases else None

        self.lm_units = lm and (lm_units or lm_units_of(lm, spelling))
        word_lm = lm if self.lm_units == "words" else None
        ids = word_ids(word_lm, self._alphabet) if word_lm else {}
        lexicon = Lexicon(listed if words is not None else listed | ids.keys(), word_lm, ids)
        scorer = functools.partial(WordScorer, letters, end, lexicon)
        self._word_count = WordScorer(counted, end, lexicon, count=1.0)
        self._unknown_letters, self._word_list = scorer(unknown=1.0), None if words is None else scorer(closed=True)
        self._lm: Scorer | None = None
        self._wary_lm: Scorer | None = None  # in place of a penalty for unknown words
        if lm and word_lm:
            self._lm, self._wary_lm = scorer(lm=1.0), scorer(lm=1.0, wary=1.0)
            if not lm.has_unknown and (missing := sorted(word.decode() for word in listed - ids.keys())):
                _warn(f"{lm.name} has no '<unk>', so the words that it lacks cannot be found", missing)
        elif lm:
            tokens = [*label_ids(lm, spelling), *[lm.unknown] * (classes - len(spelling.labels))]
            own = [None if label in silent or label == end else token for label, token in enumerate(tokens)]
            self._lm = self._wary_lm = LabelNgramScorer(lm, own, end)
            missing = [names[label] for label, token in enumerate(own) if token == lm.unknown]
            if not lm.has_unknown and (missing := [name for name in missing if not is_symbol(name)]):
                _warn(f"{lm.name} has no '<unk>', so the labels that it lacks cannot be found", missing)

    def weighted(
        self,
        *,
        lm_weight: float = 0.5,
        word_bonus: float = 0.0,
        boost_weight: float = 2.0,
        unknown_penalty: float = 0.0,
    ) -> list[tuple[Scorer, float]]:
        """The scorers with their weights, for a search. It takes no time, so many weights can be tried.

        They are, where they apply: the language model, the count of the words, minus the count of the letters of
        unknown words, the word list, and the count of the words in boosted phrases.
        """
        for name, weight in dict(locals()).items():
            if name != "self" and not (isinstance(weight, numbers.Real) and math.isfinite(weight)):
                raise Error(f"{name!r} must be a finite number, not {show(weight)}")
        if unknown_penalty and self.lm_units != "words":
            raise Error("the penalty for unknown words needs an n-gram language model whose words the labels spell.")
        pairs = [
            (self._lm if unknown_penalty else self._wary_lm, lm_weight),
            (self._word_count if word_bonus else None, word_bonus),
            (self._unknown_letters if unknown_penalty else None, unknown_penalty),
            (self._word_list, 1.0),
            (self._boost, boost_weight),
        ]
        return [(scorer, float(weight)) for scorer, weight in pairs if scorer is not None]

    def _spelled(self, what: str, lines: Iterable[str], *, must_all_fit: bool = False) -> list[list[str]]:
        """The words of each line, as the labels spell them."""
        if isinstance(lines, str) or not all(isinstance(line, str) for line in lines):
            raise Error(f"the {what} must be a list of strings, not {show(lines)}")
        found, unfit = [], []
        for line in filter(str.strip, lines):
            words = [self._alphabet.spelled(word) or "" for word in line.split()]
            if all(words):
                found.append(words)
            elif must_all_fit or not (is_symbol(line) or line.startswith(("#", "!"))):  # as in Kaldi's words.txt
                unfit.append(line)
        problem = f"the labels, such as {self._alphabet.examples}, cannot spell these {what}"
        if len(unfit) > (0 if must_all_fit else len(found)):
            raise Error(f"{problem}: {_some(unfit)}. Write them as the transcripts do.")
        if not (found or must_all_fit):
            raise Error("the word list has no word.")
        if unfit:
            _warn(problem, unfit)
        return found


def _some(items: list[str]) -> str:
    return listing(items[:5]) + (f" and {len(items) - 5:,} more" if len(items) > 5 else "")


def _warn(problem: str, items: list[str]) -> None:
    warnings.warn(f"{problem}: {_some(items)}.", NetworkWarning, stacklevel=3)
