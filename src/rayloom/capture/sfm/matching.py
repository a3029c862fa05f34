"""Matching the features of two images.

matches: uint32 (m, 2), a feature's index in the first image and in the second.
"""

import numpy as np
import pycolmap

from rayloom.capture.sfm.features import Features

MIN_MATCHES = 15
NO_MATCHES = np.empty((0, 2), np.uint32)

_RATIO = 0.8  # Lowe's test: the best partner must be this much nearer than the second best.
_MAX_DISTANCE = 0.7
_BLOCK = 256  # Rows of similarities that stay in the cache while they are searched.


def verified_matches(first: Features, second: Features, tolerance: float) -> np.ndarray:
    """The matches that one epipolar geometry explains to within `tolerance` pixels, or none if those are too few."""
    matches = nearest_descriptors(first.descriptors, second.descriptors)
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
    rows, columns = _clear_winners(a, b)
    confirmed, rows_back = _clear_winners(b[columns], a)  # Only the few survivors need the search back.
    mutual = confirmed[rows[confirmed] == rows_back]
    return np.column_stack([rows[mutual], columns[mutual]]).astype(np.uint32)


def _clear_winners(queries: np.ndarray, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The queries whose nearest candidate stands out, and that candidate."""
    winners, cosines = np.empty(len(queries), int), np.empty((2, len(queries)), np.float32)
    for start in range(0, len(queries), _BLOCK):
        block = slice(start, start + _BLOCK)
        similarity = queries[block] @ candidates.T
        winners[block] = similarity.argmax(1)
        best = np.arange(len(similarity)), winners[block]
        cosines[0, block] = similarity[best]
        similarity[best] = -1
        cosines[1, block] = similarity.max(1)
    nearest, runner_up = np.arccos(cosines.clip(-1, 1))
    clear = np.flatnonzero((nearest < _RATIO * runner_up) & (nearest < _MAX_DISTANCE))
    return clear, winners[clear]


def _unit_rows(descriptors: np.ndarray) -> np.ndarray:
    return descriptors * np.float32(1 / 512)
