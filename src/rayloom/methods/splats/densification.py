"""Adaptive density control: the Gaussians that add least go, and those with most error are split.

The start is dense already, so nothing is cloned, and opacities are never reset.
"""

import math

import numpy as np
from scipy.special import expit, logit

from rayloom.methods.splats.gaussians import MEANS, SCALES, columns, gathered, hide_filling, morton_order, rotations_of
from rayloom.methods.splats.kernels.descent import AGE, IN_VIEW, SEEN, SQUARE, SUM_ERROR, SUM_GRADIENT, SUM_WEIGHT
from rayloom.methods.splats.kernels.layout import HARMONIC, LANES, OPACITY

_FAINT = -4  # The logit of an opacity of 2%.
_HIDDEN = 1  # A Gaussian in view whose weights sum to fewer pixels is inside or behind something.
_PRUNED, _MOST_GROWTH = 0.05, 1 / 3  # Shares of those that are neither faint nor hidden.
# Two halves this far from the middle, in standard deviations, and so much shorter, look much like their parent.
_APART, _LENGTH, _OPACITY = 0.8, 0.6, 0.9


def densified(chunks: np.ndarray, state: np.ndarray, count: int, large: float) -> tuple[np.ndarray, np.ndarray]:
    """New chunks and training state, with up to `count` Gaussians and the sums cleared."""
    error, gradient, seen = (columns(state, row) for row in (SUM_ERROR, SUM_GRADIENT, SEEN))
    alive = _survivors(chunks, state, large)
    need = (gradient * error / (seen + 1))[alive]
    splits = max(0, min(count - len(alive), math.ceil(_MOST_GROWTH * len(alive)), int(np.count_nonzero(need))))
    chosen = np.argsort(-need, kind="stable")[:splits]
    parents = alive[chosen]

    means = columns(chunks, MEANS)[np.append(alive, parents)]
    halves = _halves(chunks[parents // LANES, :HARMONIC, parents % LANES])
    children = np.append(chosen, len(alive) + np.arange(splits))
    means[children] = halves[:, MEANS]
    order = morton_order(means)
    chunks, state = (gathered(array, np.append(alive, parents)[order]) for array in (chunks, state))
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    chunk, lane = np.divmod(places[children], LANES)
    chunks[chunk, :HARMONIC, lane] = halves
    state[chunk, :SQUARE, lane] = 0
    state[chunk, SQUARE:AGE, lane] /= 3  # A half's gradient is smaller.
    state[:, SUM_WEIGHT:] = 0
    return hide_filling(chunks, len(order)), state


def _survivors(chunks: np.ndarray, state: np.ndarray, large: float) -> np.ndarray:
    """The numbers of the Gaussians that stay. There is at least one.

    One whose scales are all `large` stays though it is hidden: it closes gaps that open from elsewhere.
    """
    logits, weight, seen = columns(chunks, OPACITY), columns(state, SUM_WEIGHT), columns(state, SEEN)
    spared = (columns(state, IN_VIEW) == 0) | (chunks[:, SCALES].min(1).ravel() > np.log(large))
    alive = (logits > _FAINT) & ((weight > _HIDDEN) | spared)
    # What the loss would rise by without it (Optimal Brain Damage), from the Fisher information that Adam keeps.
    saliency, judged = seen * columns(state, SQUARE + OPACITY) / expit(-logits) ** 2, np.flatnonzero(alive & ~spared)
    pruned = int(_PRUNED * len(judged))
    alive[judged[np.argsort(saliency[judged], kind="stable")[:pruned]]] = False
    return np.flatnonzero(alive) if alive.any() else np.zeros(1, int)


def _halves(parents: np.ndarray) -> np.ndarray:
    """Each split across its longest axis: all the first halves, and then all the second."""
    if not len(parents):
        return parents
    halves, longest = parents.copy(), np.eye(3, dtype=np.float32)[parents[:, SCALES].argmax(1)]
    halves[:, SCALES] += math.log(_LENGTH) * longest
    halves[:, OPACITY] = logit(_OPACITY * expit(parents[:, OPACITY]))
    apart = _APART * rotations_of(parents).apply(longest * np.exp(parents[:, SCALES]))
    halves = np.vstack([halves, halves])
    halves[:, MEANS] += np.vstack([apart, -apart])
    return halves
