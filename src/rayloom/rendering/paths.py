"""Cameras that were not in the capture."""

import math
from collections.abc import Sequence

import numpy as np

from rayloom.geometry.cameras import Camera, look_at
from rayloom.geometry.rigs import Rig, frame_along
from rayloom.geometry.space import Space

_HIGHEST = math.radians(60)


def orbit(space: Space, cameras: Sequence[Camera], frames: int) -> list[Camera]:
    """A loop with a typical lens, at the capture's own distance and height. It keeps to the side that was seen."""
    rig, first = Rig.of(cameras), cameras[0]
    turns = np.linspace(0, math.tau, frames, endpoint=False)
    poses = _sway(rig, space.centre, turns) if space.kind == "forward" else _circle(rig, space.centre, turns)
    return [
        Camera(pose, first.width, first.height, first.fx, first.fx, first.width / 2, first.height / 2) for pose in poses
    ]


def _circle(rig: Rig, centre: np.ndarray, turns: np.ndarray) -> list[np.ndarray]:
    focus = rig.focus()
    centre, axes = centre if focus is None else focus, frame_along(rig.up())
    x, y, z = axes @ (rig.positions - centre).T
    distance, height = np.median(np.sqrt(x * x + y * y + z * z)), np.median(np.arctan2(z, np.hypot(x, y)))
    height, bearings = np.clip(height, -_HIGHEST, _HIGHEST), np.sort(np.arctan2(y, x))
    gaps = np.diff(bearings, append=bearings[0] + math.tau)
    if gaps.max() > math.tau / 3:  # The back was never photographed: swing to and fro across the front.
        half = (math.tau - gaps.max()) / 2
        turns = bearings[gaps.argmax()] - half + 0.8 * half * np.sin(turns)
    else:
        turns = turns + math.atan2(y[0], x[0])
    ring = np.column_stack(
        [np.cos(turns) * np.cos(height), np.sin(turns) * np.cos(height), np.full_like(turns, np.sin(height))]
    )
    return [look_at(position, centre, axes[2]) for position in centre + distance * ring @ axes]


def _sway(rig: Rig, target: np.ndarray, turns: np.ndarray) -> list[np.ndarray]:
    """An ellipse within the spread of a forward-facing capture."""
    axes = frame_along(rig.forward.mean(0), rig.right.mean(0))
    reach = np.quantile(abs((rig.positions - rig.centre) @ axes[:2].T), 0.7, axis=0)
    ring = np.column_stack([np.cos(turns), np.sin(turns)]) * reach
    ahead = rig.centre + axes[2] * ((target - rig.centre) @ axes[2])
    return [look_at(position, ahead, -axes[1]) for position in rig.centre + ring @ axes[:2]]
