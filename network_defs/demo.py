"""Learns to pronounce English words, exports the network, and tries the exported graph on words it never saw."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import tflayers
from network_defs import lexicon, pronunciation, pronunciation_attention
from tflayers.cli.main import main as tflayers_command
from tflayers.cli.main import run_command, train_main
from tflayers.metrics import edit_distance, error_rate, greedy_ctc

_MADE_UP_WORDS = ("tensorflow", "convolutional", "brillig", "frabjous", "quixotically")
_WORDS_A_BATCH = 1000


def run(words: Sequence[str], overrides: Sequence[str], *, attention: bool) -> None:
    for word in words:
        lexicon.spelling(word)  # a typo should not wait for the training
    everything = lexicon.load_lexicon()
    phones, parts = lexicon.phones_of(everything), lexicon.split(everything)
    recipe = pronunciation_attention if attention else pronunciation
    config, graph = str(recipe.__file__), Path(recipe.folder, "model.pb")
    export = ["export", config, "-o", str(graph), *(["--search"] if attention else [])]
    if status := train_main([config, *overrides]) or tflayers_command([*export, *overrides]):
        sys.exit(status)

    model = tflayers.load_frozen(graph)

    def pronounce(batch: Sequence[str]) -> list[list[str]]:
        results = model.run([{"data": lexicon.spelling(word)} for word in batch])
        found = [result["output"] if attention else greedy_ctc(result["output"]) for result in results]
        return [[phones[label] for label in labels] for labels in found]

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
    epilog = "Settings of the config may follow the words, as in `++num_epochs 2`."
    parser = argparse.ArgumentParser("python -m network_defs.demo", description=__doc__, epilog=epilog)
    parser.add_argument("words", nargs="*", metavar="WORD", default=_MADE_UP_WORDS, help="words to pronounce")
    parser.add_argument("--attention", action="store_true", help="an encoder-decoder with beam search: slower, better")
    first_setting = next((at for at, argument in enumerate(argv) if argument.startswith("++")), len(argv))
    args = parser.parse_args(argv[:first_setting])
    return run_command(lambda: run(args.words, argv[first_setting:], attention=args.attention))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
