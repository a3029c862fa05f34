"""Turning a reconstruction upright, with its subject at the origin."""

from collections.abc import Sequence

import numpy as np

from rayloom.geometry.cameras import Camera, unit
from rayloom.geometry.rigs import Rig, frame_along
from rayloom.geometry.space import similarity

CAMERA_DISTANCE = 4.0  # Photos have no scale. This is the one that the NeRF paper's scenes and instant-ngp use.

_TYPICAL_ROLL = 0.1  # Radians. A camera that is rolled much further was not meant to be level.
_TRUST_IN_TOPS = 0.005


def upright_from_world(cameras: Sequence[Camera], depths: Sequence[float]) -> np.ndarray:
    """The similarity that makes +z up and the subject the origin, and has the first camera look towards +y.

    The subject is where the optical axes meet or, if they do not, amid the surfaces that they hit at `depths`.
    """
    rig = Rig.of(cameras)
    if (centre := rig.focus()) is None:
        centre = np.median(rig.positions + np.array(depths)[:, None] * rig.forward, axis=0)
    distance, up = np.median(np.linalg.norm(rig.positions - centre, axis=1)), up_direction(rig)
    return similarity(CAMERA_DISTANCE / distance, centre, frame_along(up, np.cross(rig.forward[0], up)))


def up_direction(rig: Rig) -> np.ndarray:
    """People tilt a camera freely but keep its horizon level, so up is square to every camera's x axis.

    When all face one way that leaves a choice, which the mean top of the pictures settles.
    Unlike `Rig.up`, this never snaps to a world axis: the axes of a fresh reconstruction mean nothing.
    """
    top = -rig.down.mean(0)
    if np.linalg.norm(top) < 0.25:  # Looking steeply down from all sides, the tops cancel. Up is behind the cameras.
        top = top - rig.forward.mean(0)
    up = top = unit(top)
    away_from_top = np.eye(3) - np.outer(top, top)
    for _ in range(10):
        weights = 1 / (1 + (rig.right @ up / _TYPICAL_ROLL) ** 2)
        tilt = (weights * rig.right.T) @ rig.right / weights.sum()
        up = np.linalg.eigh(tilt + _TRUST_IN_TOPS * away_from_top).eigenvectors[:, 0]
    return up if up @ top > 0 else -up
