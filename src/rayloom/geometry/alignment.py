"""Two sets of poses of the same cameras: the similarity between their frames, and what differs beyond it."""

from collections.abc import Sequence

import numpy as np

from rayloom.geometry.cameras import Camera
from rayloom.geometry.rigs import Rig
from rayloom.geometry.space import similarity

_ROUNDS = 8


def aligning(cameras: Sequence[Camera], goals: Sequence[Camera]) -> np.ndarray:
    """The 4x4 similarity that takes `cameras` nearest to `goals`.

    Positions and orientations each count by how well they agree, so that cameras in a row are aligned as surely as a
    ring, and a few that are far off count little. If either set stands at one point, the scale is kept.
    """
    ours, theirs = Rig.of(cameras), Rig.of(goals)
    scalable = not (ours.is_one_point or theirs.is_one_point)
    axes = np.einsum("kni,knj->nij", theirs[:3], ours[:3])
    weights, axis_weights = np.full(len(axes), (theirs.radius or 1) ** -2), np.ones(len(axes))
    for _ in range(_ROUNDS):
        centre, goal = (np.average(rig.positions, 0, weights) for rig in (ours, theirs))
        a, b = ours.positions - centre, theirs.positions - goal
        scale = np.sqrt(weights @ np.sum(b * b, 1) / (weights @ np.sum(a * a, 1))) if scalable else 1
        rotation = _nearest_rotation(scalable * scale * (weights * b.T) @ a + np.tensordot(axis_weights, axes, 1) / 2)
        weights = _cauchy_weights(np.linalg.norm(scale * a @ rotation.T - b, axis=1), 1e-9 * (theirs.radius or 1))
        axis_weights = _cauchy_weights(_angles(axes, rotation), 1e-9)
    return similarity(1, -goal) @ similarity(scale, centre, rotation)


def differences(cameras: Sequence[Camera], others: Sequence[Camera]) -> tuple[np.ndarray, np.ndarray]:
    """For each pair, the angle between them in degrees, and the distance."""
    ours, theirs = Rig.of(cameras), Rig.of(others)
    angles = _angles(np.einsum("kni,knj->nij", theirs[:3], ours[:3]), np.eye(3))
    return np.degrees(angles), np.linalg.norm(ours.positions - theirs.positions, axis=1)


def _angles(rotations: np.ndarray, other: np.ndarray) -> np.ndarray:
    return 2 * np.arcsin(np.minimum(1, np.linalg.norm(rotations - other, axis=(1, 2)) / 8**0.5))


def _cauchy_weights(residuals: np.ndarray, least: float) -> np.ndarray:
    """Cauchy's weights: the inverse of a variance, but less for a residual far beyond the usual."""
    return 1 / (residuals**2 + (2 * np.median(residuals)) ** 2 + least**2)


def _nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left * (1, 1, np.linalg.det(left @ right)) @ right
