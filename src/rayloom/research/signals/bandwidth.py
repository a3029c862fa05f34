"""Choosing an encoding's scale: fits to most of the measurements, scored on the rest."""

import math
from collections.abc import Callable

import numpy as np

MOST_TRIALS = 6


def search(score: Callable[[float], float], guess: float, most: float) -> tuple[float, dict[float, float]]:
    """The scale at which `score` peaks, and the scores that were taken.

    The score falls off to both sides, to blur and to noise. So this goes uphill by octaves until the best has a
    neighbour on each side, and takes the top of the parabola through those three.
    """
    scores: dict[int, float] = {}
    octave = 0
    while len(scores) < MOST_TRIALS and guess * 2**octave <= most:
        scores[octave] = score(guess * 2**octave)
        best = max(scores, key=scores.__getitem__)
        if not (missing := [other for other in (best - 1, best + 1) if other not in scores]):
            break
        octave = missing[0]
    shift = 0.0
    if best - 1 in scores and best + 1 in scores:
        bend, slope, _ = np.polyfit([-1, 0, 1], [scores[best + side] for side in (-1, 0, 1)], 2)
        shift = -slope / (2 * bend) if bend < -1e-9 else 0
    return float(f"{guess * math.exp2(best + shift):.3g}"), {guess * 2**key: scores[key] for key in sorted(scores)}
