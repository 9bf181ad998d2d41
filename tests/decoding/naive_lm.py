"""A random ARPA model, and the back-off rule as the format defines it."""

import itertools
import math

import numpy as np


def random_ngrams(words, order, seed, unknown="<unk>"):
    """Any n-gram may be missing, whatever starts or ends with it."""
    rng, tokens, ngrams = np.random.default_rng(seed), ["<s>", "</s>", *words, *filter(None, [unknown])], {}
    for length in range(1, order + 1):
        for ngram in itertools.product(tokens, repeat=length):
            if length == 1 or ("<s>" not in ngram[1:] and "</s>" not in ngram[:-1] and rng.random() < 0.4):
                back_off = round(rng.uniform(-1, 0.3), 4) if length < order and rng.random() < 0.8 else None
                ngrams[ngram] = (-99 if ngram == ("<s>",) else round(rng.uniform(-2, -0.1), 4), back_off)
    return ngrams


def arpa_text(ngrams):
    orders = range(1, max(map(len, ngrams)) + 1)
    lines = ["\\data\\", *(f"ngram {n}={sum(len(ngram) == n for ngram in ngrams)}" for n in orders)]
    for n in orders:
        lines += ["", f"\\{n}-grams:"]
        for ngram, (log_prob, back_off) in ngrams.items():
            if len(ngram) == n:
                lines.append(f"{log_prob}\t{' '.join(ngram)}" + ("" if back_off is None else f"\t{back_off}"))
    return "\n".join([*lines, "", "\\end\\", ""])


def log10_prob(ngrams, history, word):
    if (*history, word) in ngrams:
        return ngrams[(*history, word)][0]
    if not history:
        return -math.inf
    return (ngrams.get(history, (0, 0))[1] or 0) + log10_prob(ngrams, history[1:], word)


def sentence_log_prob(ngrams, words):
    tokens = ("<s>", *(word if (word,) in ngrams else "<unk>" for word in words), "</s>")
    return math.log(10) * sum(log10_prob(ngrams, tokens[:at], tokens[at]) for at in range(1, len(tokens)))
