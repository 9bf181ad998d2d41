"""Runs contestants in turns, so that a busy moment of the machine slows all of them alike."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence

from tools.benchmark.systems import System

Times = dict[tuple[System, str], list[float]]  # seconds, by system and kind of batch
LEAST_ROUNDS = 3
_CLEARLY_SLOWER = 1.3


def take_turns(
    entries: Sequence[tuple[System, str]], run: Callable[[System, str, float], list[float]], seconds: float, rounds: int
) -> Times:
    """Shares out `seconds`. `run` takes at least one step, or gives no times if the system has failed.

    Steps too long for their share still get `LEAST_ROUNDS` turns, and every turn if they decide a ratio.
    """
    times: Times = {entry: [] for entry in entries}
    for done in range(rounds):
        for system, kind in entries:
            own = times[system, kind]
            others = {
                peer: found for (peer, on), found in times.items() if on == kind and peer.is_peer and peer != system
            }
            if _trails(own, {peer: found for peer, found in others.items() if peer.family == system.family}):
                continue
            left = seconds / len(entries) * (done + 1) / rounds - sum(own)
            if left > 0 or done < LEAST_ROUNDS or not system.is_peer or not _trails(own, others):
                own += run(system, kind, left)
    return times


def _trails(own: Sequence[float], others: Mapping[System, Sequence[float]]) -> bool:
    """Whether even its best step is clearly slower than another's median."""
    return bool(own) and any(min(own) > _CLEARLY_SLOWER * statistics.median(one) for one in others.values() if one)
