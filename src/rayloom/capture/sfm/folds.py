"""Subjects that look the same from two sides, such as a can whose label is printed twice.

Their matches fold the walk onto itself, and every error stays small. What gives it away is the order of the images:
the camera seems to leap round the subject between two that overlap. Matches between near neighbours cannot be of
the wrong side, so a model made from those alone can judge all the others.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

import numpy as np
import pycolmap

from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import Pair
from rayloom.capture.solution import Placement

_NEAR_IN_ORDER = 4
_IN_ORDER = 0.8  # When this share of the images matches the next one, their order is that of a walk.
_LEAP_ANGLE, _LEAP_STEPS = np.radians(60), 5  # SIFT rarely matches across such an angle, unless the sides are alike.
_MAX_DRIFT = np.radians(20)


def near_in_order(count: int) -> set[Pair]:
    return {(i, i + step) for step in range(1, _NEAR_IN_ORDER + 1) for i in range(count - step)}


def leaps(placements: Mapping[int, Placement], links: Collection[Pair], count: int) -> list[int]:
    """The images that face quite another way than the one before, although the two match."""
    near = [(i, j) for i, j in pairwise(sorted(placements)) if j - i <= _NEAR_IN_ORDER]
    steps = [(i, j) for i, j in near if (i, j) in links or all(pair in links for pair in pairwise(range(i, j + 1)))]
    if not steps or np.mean([pair in links for pair in pairwise(range(count))]) < _IN_ORDER:
        return []
    angles = np.arccos(
        [np.clip(_rotation(placements[i])[:, 2] @ _rotation(placements[j])[:, 2], -1, 1) for i, j in steps]
    )
    limit = max(_LEAP_ANGLE, _LEAP_STEPS * np.median(angles))
    return [j for (_, j), angle in zip(steps, angles, strict=True) if angle > limit]


def agrees_with_walk(
    pair: Pair, matches: np.ndarray, features: Sequence[Features], walk: Mapping[int, Placement], tolerance: float
) -> bool:
    """Whether the turn that a pair's matches show is about the one that the walk has made between them."""
    i, j = pair
    if j - i <= _NEAR_IN_ORDER:
        return True
    if i not in walk or j not in walk:
        return False
    first, second = features[i].positions[matches[:, 0]], features[j].positions[matches[:, 1]]
    options = pycolmap.RANSACOptions(max_error=tolerance, min_num_trials=30, max_num_trials=200, random_seed=0)
    fit = pycolmap.estimate_relative_pose(_lens(walk[i]), first, _lens(walk[j]), second, options)
    expected = pycolmap.Rotation3d(_rotation(walk[j]).T @ _rotation(walk[i]))
    return bool(fit and fit["cam2_from_cam1"].rotation.angle_to(expected) < _MAX_DRIFT)


def _rotation(placement: Placement) -> np.ndarray:
    return np.array(placement.world_from_camera)[:, :3]


def _lens(placement: Placement) -> pycolmap.Camera:
    return pycolmap.Camera(model="RADIAL", params=[placement.focal, *placement.principal_point, *placement.radial])
