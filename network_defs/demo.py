"""Learns to pronounce English words, exports the network, and tries the exported graph on words it never saw."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import tflayers
from network_defs import lexicon, pronunciation
from tflayers.cli.main import main as tflayers_command
from tflayers.cli.main import run_command, train_main
from tflayers.metrics import edit_distance, error_rate, greedy_ctc

_MADE_UP_WORDS = ("tensorflow", "convolutional", "brillig", "frabjous", "quixotically")
_WORDS_A_BATCH = 1000


def run(words: Sequence[str], overrides: Sequence[str]) -> None:
    for word in words:
        lexicon.spelling(word)  # a typo should not wait for the training
    everything = lexicon.load_lexicon()
    phones, parts, folder = lexicon.phones_of(everything), lexicon.split(everything), Path(pronunciation.folder)
    for name in ("train", "dev"):
        if not (path := folder / f"{name}.hdf").exists():
            print(f"Writing {path} from the CMU Pronouncing Dictionary.")
            lexicon.write_hdf(parts[name], phones, path)

    config, graph = pronunciation.__file__, folder / "model.pb"
    if status := train_main([config, *overrides]) or tflayers_command(["export", config, "-o", str(graph), *overrides]):
        sys.exit(status)

    model = tflayers.load_frozen(graph)

    def pronounce(batch: Sequence[str]) -> list[list[str]]:
        results = model.run([{"data": lexicon.spelling(word)} for word in batch])
        return [[phones[label] for label in greedy_ctc(result["output"])] for result in results]

    print(f"\nWith {graph}:")
    for word, guess in zip(words, pronounce(words), strict=True):
        print(f"  {word:16} {' '.join(guess)}{'  (a training word)' if word.lower() in parts['train'] else ''}")
    test = list(parts["test"])
    guesses = [
        guess for at in range(0, len(test), _WORDS_A_BATCH) for guess in pronounce(test[at : at + _WORDS_A_BATCH])
    ]
    # Where the dictionary has several pronunciations, the closest counts.
    truths = [_closest(guess, everything[word]) for word, guess in zip(test, guesses, strict=True)]
    wrong = sum(guess != truth for guess, truth in zip(guesses, truths, strict=True)) / len(test)
    rates = f"phone error rate {error_rate(guesses, truths):.2%}, word error rate {wrong:.2%}"
    print(f"\nOn {len(test):,} held-out words: {rates}")


def _closest(guess: list[str], pronunciations: list[list[str]]) -> list[str]:
    return min(pronunciations, key=lambda truth: edit_distance(guess, truth))


def main(argv: Sequence[str]) -> int:
    epilog = "Settings of network_defs/pronunciation.py may follow the words, as in `++num_epochs 2`."
    parser = argparse.ArgumentParser("python -m network_defs.demo", description=__doc__, epilog=epilog)
    parser.add_argument("words", nargs="*", metavar="WORD", default=_MADE_UP_WORDS, help="words to pronounce")
    first_setting = next((at for at, argument in enumerate(argv) if argument.startswith("++")), len(argv))
    words = parser.parse_args(argv[:first_setting]).words
    return run_command(lambda: run(words, argv[first_setting:]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
