"""Matching the features of two images.

matches: uint32 (m, 2), a feature's index in the first image and in the second.
"""

import numpy as np
import pycolmap

from rayloom.base.threads import spans_up_to
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import STRONG_LINK

MIN_MATCHES = 15
NO_MATCHES = np.empty((0, 2), np.uint32)

_RATIO = 0.8  # Lowe's test: the best partner must be this much nearer than the second best.
_MAX_DISTANCE = 0.7
_BLOCK = 256  # Rows of similarities that stay in the cache while they are searched.


def verified_matches(first: Features, second: Features, tolerance: float, prominent: int) -> np.ndarray:
    """The matches that one epipolar geometry explains to within `tolerance` pixels, or none if those are too few.

    If so many of the most `prominent` features give a strong link, the others are not compared.
    """
    if len(first.positions) * len(second.positions) > 2 * prominent**2:  # Otherwise there is little to save.
        matches = _verified(first, second, tolerance, prominent)
        if len(matches) >= STRONG_LINK:
            return matches
    return _verified(first, second, tolerance)


def _verified(first: Features, second: Features, tolerance: float, most: int | None = None) -> np.ndarray:
    matches = nearest_descriptors(first.descriptors[:most], second.descriptors[:most])
    # What keeps its place in the picture tells nothing: a date stamp, dirt on the lens, the wall behind a turntable.
    shifts = np.linalg.norm(first.positions[matches[:, 0]] - second.positions[matches[:, 1]], axis=1)
    matches = matches[shifts > tolerance / 2]
    if len(matches) < MIN_MATCHES:
        return NO_MATCHES
    # COLMAP would fit an essential matrix and a homography too, which incremental mapping never reads.
    options = pycolmap.RANSACOptions(
        max_error=tolerance,
        min_inlier_ratio=0.25,
        confidence=0.999,
        min_num_trials=30,
        max_num_trials=3000,
        random_seed=0,
    )
    fit = pycolmap.estimate_fundamental_matrix(first.positions[matches[:, 0]], second.positions[matches[:, 1]], options)
    return matches[fit["inlier_mask"]] if fit and fit["num_inliers"] >= MIN_MATCHES else NO_MATCHES


def nearest_descriptors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Exact mutual nearest neighbours that pass the ratio test both ways, by matrix products."""
    if min(len(first), len(second)) < 2:
        return NO_MATCHES
    a, b = _unit_rows(first), _unit_rows(second)
    winners, (best, row_rivals) = np.empty(len(a), int), np.empty((2, len(a)), np.float32)
    column_rivals = np.zeros(len(b), np.float32)
    for block in spans_up_to(len(a), _BLOCK):
        cosines = a[block] @ b.T
        winners[block] = cosines.argmax(1)
        won = np.arange(len(cosines)), winners[block]
        best[block], cosines[won] = cosines[won], 0
        row_rivals[block] = cosines.max(1)
        np.maximum(column_rivals, cosines.max(0), out=column_rivals)
    # Of the rows that chose the same column, all but the nearest are that one's rivals.
    ranked = np.argsort(-best, kind="stable")
    beaten = np.delete(ranked, np.unique(winners[ranked], return_index=True)[1])
    np.maximum.at(column_rivals, winners[beaten], best[beaten])
    nearest, runner_up = np.arccos(np.minimum([best, np.maximum(row_rivals, column_rivals[winners])], 1))
    clear = np.flatnonzero((nearest < _RATIO * runner_up) & (nearest < _MAX_DISTANCE))
    return np.column_stack([clear, winners[clear]]).astype(np.uint32)


def _unit_rows(descriptors: np.ndarray) -> np.ndarray:
    return descriptors * np.float32(1 / 512)
