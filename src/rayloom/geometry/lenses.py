"""Between pixels and directions, as scalar functions that kernels inline. `cameras` gives the lens model.

A `lens` is a record of `LENS`: a camera in float32, in a frame where that is precise enough.
Its `reach` is the radius in the ideal image up to which distortion is one-to-one. Beyond it the lens sees nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayloom.base.jit import device, stage
from rayloom.geometry.cameras import DISTORTION_TERMS, Camera

f32 = np.float32

LENS = np.dtype(
    [
        ("right", "f4", 3),
        ("down", "f4", 3),
        ("forward", "f4", 3),
        ("position", "f4", 3),
        *[(name, "f4") for name in ("fx", "fy", "cx", "cy")],
        *[(name, "i8") for name in ("width", "height")],
        *[(name, "i4") for name in ("pinhole", "fisheye")],
        *[(name, "f4") for name in ("reach", *DISTORTION_TERMS)],
    ]
)

_FISHEYE_RADII = np.linspace(0, math.pi, 1024, endpoint=False)
_PERSPECTIVE_RADII = np.tan(_FISHEYE_RADII / 2)
_NEWTON_STEPS = 32  # Three or four are usual. The rest are for halving steps next to the reach.
_NUDGE = f32(1 / 1024)  # For derivatives by differences: well above float32's rounding, well below any curvature.
_SETTLED = f32(1e-13)  # The square of a step that float32 can barely take.
_TINY = f32(1e-12)  # Keeps the radius on the axis from being 0, which is divided by.


def pack_lenses(cameras: Sequence[Camera]) -> np.ndarray:
    lenses = np.array([_record(camera) for camera in cameras], LENS)
    for lens in lenses.view(np.recarray):
        lens.reach = math.inf if lens.pinhole else _reach(lens)
    return lenses


def aim_lenses(lenses: np.ndarray, poses: np.ndarray) -> None:
    """Give them these (n, 4, 4) poses."""
    for column, name in enumerate(("right", "down", "forward", "position")):
        lenses[name] = poses[:, :3, column]


def _record(c: Camera) -> tuple[Any, ...]:
    terms = c.distortion + (0,) * (len(DISTORTION_TERMS) - len(c.distortion))
    kind = c.is_pinhole, c.projection == "fisheye"
    return (*c.world_from_camera[:3].T, c.fx, c.fy, c.cx, c.cy, c.width, c.height, *kind, 0, *terms)


def _reach(lens: Any) -> float:
    """Distortion is one-to-one while the radial terms stretch the image more than the others can squeeze it."""
    radii = _FISHEYE_RADII if lens.fisheye else _PERSPECTIVE_RADII
    with np.errstate(all="ignore"):  # The denominator may have a root.
        radial = _radial(lens, radii**2)
        stretch = np.minimum(np.diff(radii * radial) / np.diff(radii), radial[1:])
    squeeze = (6 * math.hypot(lens.p1, lens.p2) + 2 * math.hypot(lens.s1, lens.s2)) * radii[1:]
    fold = int(np.argmin(np.append(stretch > squeeze, False)))
    return radii[max(0, fold - 1)]


@device
def _radial(lens: Any, rr: Any) -> Any:
    above = f32(1) + rr * (lens.k1 + rr * (lens.k2 + rr * (lens.k3 + rr * lens.k4)))
    return above / (f32(1) + rr * (lens.d1 + rr * (lens.d2 + rr * lens.d3)))


@device
def distort(lens: Any, x: Any, y: Any) -> tuple[Any, Any]:
    rr = x * x + y * y
    scale = _radial(lens, rr) + f32(2) * (lens.p1 * y + lens.p2 * x)
    return x * scale + (lens.p2 + lens.s1) * rr, y * scale + (lens.p1 + lens.s2) * rr


@device
def _undistort(lens: Any, goal_x: Any, goal_y: Any) -> tuple[Any, Any]:
    """Newton's method, halving any step that leaves the reach or does not help. With no inverse, it ends at the rim."""
    x, y, step_x, step_y = f32(0), f32(0), goal_x, goal_y
    least_error = goal_x * goal_x + goal_y * goal_y
    for _ in range(_NEWTON_STEPS):
        next_x, next_y = x + step_x, y + step_y
        at_x, at_y = distort(lens, next_x, next_y)
        error_x, error_y = goal_x - at_x, goal_y - at_y
        error = error_x * error_x + error_y * error_y
        if error < least_error and next_x * next_x + next_y * next_y < lens.reach * lens.reach:
            x, y, least_error = next_x, next_y, error
            a, c = distort(lens, x + _NUDGE, y)
            b, d = distort(lens, x, y + _NUDGE)
            a, b, c, d = a - at_x, b - at_x, c - at_y, d - at_y
            scale = _NUDGE / (a * d - b * c)
            step_x, step_y = (d * error_x - b * error_y) * scale, (a * error_y - c * error_x) * scale
        else:
            step_x, step_y = step_x * f32(0.5), step_y * f32(0.5)
        if step_x * step_x + step_y * step_y < _SETTLED:
            break
    return x, y


@stage
def _ray_through_lens(lens: Any, x: Any, y: Any) -> tuple[Any, Any, Any]:
    """A direction in the camera's axes, of any length. Called, not inlined, so that pinholes do not pay for it."""
    x, y = _undistort(lens, x, y)
    if not lens.fisheye:
        return x, y, f32(1)
    angle = math.sqrt(x * x + y * y) + _TINY
    scale = math.sin(angle) / angle
    return x * scale, y * scale, math.cos(angle)


@stage
def _image_through_lens(lens: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """The inverse of `_ray_through_lens`, and the depth."""
    off_axis = math.sqrt(x * x + y * y) + _TINY
    if lens.fisheye:
        radius, depth = math.atan2(off_axis, z), math.sqrt(x * x + y * y + z * z)
    else:
        radius, depth = off_axis / z, z
    if not f32(0) <= radius <= lens.reach:
        return f32(0), f32(0), f32(-1)
    x, y = distort(lens, x * radius / off_axis, y * radius / off_axis)
    return x, y, depth


@device
def direction_through(lens: Any, u: Any, v: Any) -> tuple[Any, Any, Any]:
    """The unit direction of the ray through image position (u, v)."""
    x, y, z = (f32(u) - lens.cx) / lens.fx, (f32(v) - lens.cy) / lens.fy, f32(1)
    if not lens.pinhole:
        x, y, z = _ray_through_lens(lens, x, y)
    scale = f32(1) / math.sqrt(x * x + y * y + z * z)
    return (
        (x * lens.right[0] + y * lens.down[0] + z * lens.forward[0]) * scale,
        (x * lens.right[1] + y * lens.down[1] + z * lens.forward[1]) * scale,
        (x * lens.right[2] + y * lens.down[2] + z * lens.forward[2]) * scale,
    )


@device
def project(lens: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """A point's image position (u, v), and its depth. The position means nothing unless the depth is positive.

    A fisheye can see behind itself, so its depth is the distance. Beyond a lens's reach, the depth is negative.
    """
    x, y, z = f32(x - lens.position[0]), f32(y - lens.position[1]), f32(z - lens.position[2])
    depth = x * lens.forward[0] + y * lens.forward[1] + z * lens.forward[2]
    across = x * lens.right[0] + y * lens.right[1] + z * lens.right[2]
    down = x * lens.down[0] + y * lens.down[1] + z * lens.down[2]
    if lens.pinhole:
        across, down = across / depth, down / depth
    else:
        across, down, depth = _image_through_lens(lens, across, down, depth)
    return across * lens.fx + lens.cx, down * lens.fy + lens.cy, depth
