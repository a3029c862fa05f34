"""Tracks: the features that matches chain together. A few long ones fix the poses nearly as well as all do.

tracks: for each image, the number of each of its features' tracks.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import Links

_CELLS = 12  # Along the picture.
_LINK = 20  # The matches that a link keeps at least. It may be the only one between two groups of images.


def _tracks_of(features: Sequence[Features], links: Links) -> list[np.ndarray]:
    starts = np.cumsum([0, *(len(found.positions) for found in features)])
    ends = np.concatenate([np.empty((0, 2), int), *(matches + starts[list(pair)] for pair, matches in links.items())])
    graph = coo_array((np.ones(len(ends), bool), ends.T), (starts[-1], starts[-1]))
    return np.split(connected_components(graph, directed=False)[1], starts[1:-1])


def skeleton(features: Sequence[Features], links: Links, each: int) -> Links:
    """The matches of enough long tracks to spread `each` features over every image."""
    tracks = _tracks_of(features, links)
    sizes = np.bincount(np.concatenate(tracks))
    # A track that passes through an image twice has a false match in it.
    merits = 3 * np.bincount(np.concatenate([np.unique(own) for own in tracks])) - 2 * sizes
    chosen = np.zeros(len(sizes), bool)

    def ranked(numbers: np.ndarray) -> np.ndarray:
        return np.lexsort((-merits[numbers], ~chosen[numbers]))

    for found, own in zip(features, tracks, strict=True):
        order = ranked(own)
        order = order[sizes[own[order]] > 1]
        # The cells take turns, but short or false tracks wait.
        turns = _earlier_equals(found.cells(_CELLS)[order]) + _CELLS * (merits[own[order]] < 3)
        chosen[own[order[np.argsort(turns, kind="stable")[:each]]]] = True
    of_matches = {(i, j): tracks[i][matches[:, 0]] for (i, j), matches in links.items()}
    for numbers in of_matches.values():
        chosen[numbers[ranked(numbers)[:_LINK]]] = True
    return {pair: matches[chosen[of_matches[pair]]] for pair, matches in links.items()}


def _earlier_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how often it has occurred before."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
