"""Scorers for tests."""

import numpy as np

from tflayers.decoding import Scorer


class History(Scorer):
    """Random scores that depend on the sequence's "seed" and on every label so far."""

    def __init__(self, classes, salt=0, forbidden=None):
        self.classes, self.salt, self.forbidden = classes, salt, forbidden

    def after(self, seed, labels):
        log_probs = np.log(np.random.default_rng([self.salt, seed, len(labels), *labels]).dirichlet([1] * self.classes))
        if labels and self.forbidden is not None:
            log_probs[self.forbidden] = -np.inf
        return log_probs

    def of(self, seq, labels):
        return sum(self.after(seq.get("seed", 0), labels[:at])[label] for at, label in enumerate(labels))

    def initial_state(self, seqs):
        return {"seed": np.array([seq.get("seed", 0) for seq in seqs]), "rest": ([()] * len(seqs), None)}

    def step(self, state, labels):
        pairs = zip(state["rest"][0], labels.tolist(), strict=True)
        histories = [before if label == -1 else (*before, label) for before, label in pairs]
        return list(map(self.after, state["seed"], histories)), state | {"rest": (histories, None)}
