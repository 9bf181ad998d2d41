"""Times CTC beam search with an n-gram model beside flashlight-text's decoder, and the loading of a large ARPA file.

pip install flashlight-text
python -m tools.benchmark_decoding [--beams 8 32 128] [--utterances 100] [--folder DIR]
"""

from __future__ import annotations

import argparse
import functools
import importlib
import itertools
import math
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tflayers import metrics
from tflayers.decoding import CtcBeamSearch, CtcGreedy, TextScorers, read_arpa
from tflayers.decoding.kneser_ney import KneserNey
from tflayers.decoding.ngram import NgramModel
from tflayers.decoding.scorer import Array, Scorers

LABELS = [*"etaoinshrdlcumwfgypbvkjxqz'", " "]
SPACE, BLANK = len(LABELS) - 1, len(LABELS)
LM_WEIGHT, UNKNOWN_PENALTY = 0.5, 2.0
# flashlight's limit on the distance to the best hypothesis: one that costs no accuracy, and one about as tight as ours
BEAM_THRESHOLDS = 25.0, 12.0
ROUNDS = 2

Search: TypeAlias = Callable[[Sequence[Array]], list[list[str]]]


def make_sentences(tokens: int, seed: int, vocabulary: int = 50_000) -> list[list[str]]:
    """Words follow Zipf's law, and the common ones are short. Half of them are one of a few usual successors."""
    rng, letters = np.random.default_rng(0), np.array(LABELS[:SPACE])
    shares = 0.87 ** np.arange(SPACE)
    words: dict[str, None] = {}
    while len(words) < vocabulary:
        length = 1 + rng.poisson(0.6 * math.log(len(words) + 2))
        words["".join(rng.choice(letters, length, p=shares / shares.sum()))] = None
    names, zipf = list(words), 1 / np.arange(3, vocabulary + 3)
    successors = rng.choice(vocabulary, (vocabulary, 8), p=zipf / zipf.sum()).tolist()
    rng, text = np.random.default_rng(seed), [0]
    for word, usual in zip(
        rng.choice(vocabulary, tokens, p=zipf / zipf.sum()), rng.integers(0, 16, tokens), strict=True
    ):
        text.append(successors[text[-1]][usual] if usual < 8 else word)
    cuts = np.cumsum(rng.integers(5, 35, tokens // 5))
    return [[names[word] for word in text[a:b]] for a, b in itertools.pairwise([1, *cuts[cuts <= tokens]])]


def make_log_probs(words: Sequence[str], rng: np.random.Generator) -> Array:
    """Peaks between blanks, as from a trained model at 50 frames a second. One letter in ten has a close rival."""
    frames = []
    for label in map(LABELS.index, " ".join(words) + " "):
        peak, gap = rng.normal(0, 1.5, (2, BLANK + 1)), rng.normal(0, 1.5, (rng.integers(1, 4), BLANK + 1))
        peak += rng.normal(0, 1.5, BLANK + 1) + 6 * (np.arange(BLANK + 1) == BLANK)
        peak[:, label], gap[:, BLANK] = rng.normal(13, 1), 14
        gap[0, label] += 6
        if rng.random() < 0.1 and (rival := rng.integers(SPACE) if rng.random() < 0.7 else BLANK) != label:
            peak[:, rival] = peak[0, label] + rng.normal(-0.5, 2)
        frames += [peak[: 1 + (rng.random() < 0.4)], gap]
    logits = np.concatenate(frames)
    log_probs: Array = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)).astype(np.float32)
    return log_probs


def _words(labels: Sequence[int]) -> list[str]:
    return "".join(LABELS[label] for label in labels).split()


def ours(beam_size: int, scorers: Scorers, *, alone: bool = False) -> Search:
    def search(utterances: Sequence[Array]) -> list[list[str]]:
        seqs, size = [{"log_probs": one} for one in utterances], 1 if alone else 32
        batches = (decoder.decode(seqs[at : at + size], scorers) for at in range(0, len(seqs), size))
        return [_words(found[0].labels) for batch in batches for found in batch]

    decoder = CtcBeamSearch(beam_size=beam_size)
    return search


class Flashlight:
    def __init__(self, path: Path, words: list[str]) -> None:
        self._api, self._words = importlib.import_module("flashlight.lib.text.decoder"), [*words, "<unk>"]
        dictionary = importlib.import_module("flashlight.lib.text.dictionary").Dictionary(self._words)
        self._lm = importlib.import_module("flashlight.lib.text.decoder.kenlm").KenLM(str(path), dictionary)
        self._trie, start = self._api.Trie(BLANK + 1, SPACE), self._lm.start(False)
        for index, word in enumerate(words):
            self._trie.insert([*map(LABELS.index, word), SPACE], index, self._lm.score(start, index)[1])
        self._trie.smear(self._api.SmearingMode.MAX)

    def search(self, beam_size: int, threshold: float, *, with_lm: bool) -> Search:
        api = self._api
        shared = {"beam_size": beam_size, "beam_size_token": BLANK + 1, "beam_threshold": threshold}
        shared |= {"sil_score": 0, "log_add": True, "criterion_type": api.CriterionType.CTC}
        if not with_lm:
            decoder = api.LexiconFreeDecoder(
                api.LexiconFreeDecoderOptions(lm_weight=0, **shared), api.ZeroLM(), SPACE, BLANK, []
            )
        else:  # KenLM's logarithms have the base 10
            weight, unknown = LM_WEIGHT * math.log(10), len(self._words) - 1
            options = api.LexiconDecoderOptions(lm_weight=weight, word_score=0, unk_score=-math.inf, **shared)
            decoder = api.LexiconDecoder(options, self._trie, self._lm, SPACE, BLANK, unknown, [], False)

        def words_of(log_probs: Array) -> list[str]:
            best = max(decoder.decode(log_probs.ctypes.data, *log_probs.shape), key=lambda one: one.score)
            if with_lm:
                return [self._words[word] for word in best.words if word >= 0]
            return _words([label for label, _ in itertools.groupby(best.tokens) if label != BLANK])

        return lambda utterances: list(map(words_of, utterances))


def write_lm(path: Path, tokens: int) -> None:
    KneserNey(make_sentences(tokens, 1), 3).write(str(path))


def loading(path: Path) -> tuple[float, float]:
    """The seconds until a search can start, and this process's peak in megabytes."""
    start = time.process_time()
    TextScorers(LABELS, BLANK + 1, BLANK, lm=read_arpa(path))
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compare(searches: dict[str, Callable[[], Search]], utterances: list[Array], said: list[list[str]]) -> None:
    """Prints a row for each search. The first is the peer. Each round makes a search anew, so its caches are empty."""
    seconds, rates = dict.fromkeys(searches, math.inf), {}
    for _, (name, make) in itertools.product(range(ROUNDS), searches.items()):
        search, start = make(), time.process_time()
        found = search(utterances)
        seconds[name] = min(seconds[name], time.process_time() - start)
        rates[name] = metrics.error_rate(found, said)
    for name, taken in seconds.items():
        micros, ratio = 1e6 * taken / sum(map(len, utterances)), next(iter(seconds.values())) / taken
        print(f"| {name} | {rates[name]:.2%} | {micros:.1f} | {ratio:.2f} |", flush=True)


def _with_lm(lm: NgramModel, beam: int, words: list[str] | None, penalty: float, *, alone: bool = False) -> Search:
    text = TextScorers(LABELS, BLANK + 1, BLANK, lm=lm, words=words)
    return ours(beam, text.weighted(lm_weight=LM_WEIGHT, unknown_penalty=penalty), alone=alone)


def run(folder: Path, beams: Sequence[int], count: int, tokens: int) -> None:
    if not (path := folder / f"{tokens}.arpa").exists():
        _in_new_process(write_lm, path, tokens)
    seconds, peak = _in_new_process(loading, path)
    print(f"An ARPA file of {path.stat().st_size / 1e6:.0f} MB loads in {seconds:.1f} s, with a peak of {peak:.0f} MB.")
    lm, rng, said = read_arpa(path), np.random.default_rng(0), make_sentences(40 * count, 2)[:count]
    words = [word.decode() for word in lm.words if not word.startswith(b"<")]
    utterances, peer = [make_log_probs(sentence, rng) for sentence in said], Flashlight(path, words)
    greedy = [_words(found[0].labels) for found in CtcGreedy().decode([{"log_probs": one} for one in utterances])]
    print(
        f"{sum(map(len, utterances)):,} frames. The best path has {metrics.error_rate(greedy, said):.2%} word errors."
    )
    print("\n| Search | Word errors | µs a frame | Speed, as a multiple of flashlight's |\n|---|---|---|---|")
    for beam in beams:
        with_lm = functools.partial(_with_lm, lm, beam)
        searches: dict[str, Callable[[], Search]] = {
            f"flashlight, LM and lexicon, threshold {limit:g}": functools.partial(
                peer.search, beam, limit, with_lm=True
            )
            for limit in BEAM_THRESHOLDS
        }
        searches |= {
            "LM and word list, in batches": functools.partial(with_lm, words, 0),
            "LM and word list, one by one": functools.partial(with_lm, words, 0, alone=True),
            "LM, any word": functools.partial(with_lm, None, 0),
            f"LM, any word, `unknown_penalty` {UNKNOWN_PENALTY:g}": functools.partial(with_lm, None, UNKNOWN_PENALTY),
        }
        without_lm: dict[str, Callable[[], Search]] = {
            "flashlight, no LM": functools.partial(peer.search, beam, BEAM_THRESHOLDS[0], with_lm=False),
            "no LM, in batches": functools.partial(ours, beam, ()),
            "no LM, one by one": functools.partial(ours, beam, (), alone=True),
        }
        for group in (searches, without_lm):
            compare({f"Beam {beam}: {name}": make for name, make in group.items()}, utterances, said)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--beams", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--utterances", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=2_900_000, help="words in the language model's text")
    parser.add_argument("--folder", type=Path, help="keeps the ARPA file for the next run")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        run(args.folder or Path(scratch), args.beams, args.utterances, args.tokens)


if __name__ == "__main__":
    main()
