"""Between pixels and directions, as scalar functions that kernels inline.

A `lens` is a record of `LENS`: a camera in float32, in a frame where that is precise enough.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.geometry.cameras import Camera

f32 = np.float32

LENS = np.dtype(
    [
        ("right", "f4", 3),
        ("down", "f4", 3),
        ("forward", "f4", 3),
        ("position", "f4", 3),
        *[(name, "f4") for name in ("fx", "fy", "cx", "cy")],
        *[(name, "i8") for name in ("width", "height")],
    ]
)


def pack_lenses(cameras: Sequence[Camera]) -> np.ndarray:
    return np.array([(*c.world_from_camera[:3].T, c.fx, c.fy, c.cx, c.cy, c.width, c.height) for c in cameras], LENS)


@device
def direction_through(lens: Any, u: Any, v: Any) -> tuple[Any, Any, Any]:
    """The unit direction of the ray through image position (u, v)."""
    x, y = (u - lens.cx) / lens.fx, (v - lens.cy) / lens.fy
    scale = f32(1) / math.sqrt(x * x + y * y + f32(1))
    return (
        (x * lens.right[0] + y * lens.down[0] + lens.forward[0]) * scale,
        (x * lens.right[1] + y * lens.down[1] + lens.forward[1]) * scale,
        (x * lens.right[2] + y * lens.down[2] + lens.forward[2]) * scale,
    )


@device
def project(lens: Any, x: Any, y: Any, z: Any) -> tuple[Any, Any, Any]:
    """A point's image position (u, v), and its depth. The position means nothing unless the depth is positive."""
    x, y, z = x - lens.position[0], y - lens.position[1], z - lens.position[2]
    depth = x * lens.forward[0] + y * lens.forward[1] + z * lens.forward[2]
    across = x * lens.right[0] + y * lens.right[1] + z * lens.right[2]
    down = x * lens.down[0] + y * lens.down[1] + z * lens.down[2]
    return across / depth * lens.fx + lens.cx, down / depth * lens.fy + lens.cy, depth
