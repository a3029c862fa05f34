"""The files that nerfstudio and Rayloom both read: transforms.json, and the points as PLY."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from rayloom.geometry.cameras import DISTORTION_TERMS, Camera, swap_opengl_axes

_PLY_TYPES = {"x": "float", "y": "float", "z": "float", "red": "uchar", "green": "uchar", "blue": "uchar"}


def transforms_json(cameras: Mapping[str, Camera], points_file: str) -> bytes:
    """A lens is written either once or in every frame, since tools disagree on which of the two wins."""
    lenses = [_lens(camera) for camera in cameras.values()]
    shared = lenses[0] if all(lens == lenses[0] for lens in lenses) else {}
    frames = [
        {
            "file_path": file,
            **({} if shared else lens),
            "transform_matrix": swap_opengl_axes(c.world_from_camera).tolist(),
        }
        for (file, c), lens in zip(cameras.items(), lenses, strict=True)
    ]
    content = {"camera_model": "OPENCV", **shared, "ply_file_path": points_file, "frames": frames}
    return json.dumps(content, indent=1).encode()


def points_ply(points: np.ndarray, colours: np.ndarray) -> bytes:
    properties = "".join(f"property {kind} {name}\n" for name, kind in _PLY_TYPES.items())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    vertices = np.empty(len(points), [("position", "<f4", 3), ("colour", "u1", 3)])
    vertices["position"], vertices["colour"] = points, colours
    return header.encode() + vertices.tobytes()


def _lens(camera: Camera) -> dict[str, Any]:
    terms = dict(zip(DISTORTION_TERMS, camera.distortion, strict=False))
    pinhole = {
        "w": camera.width,
        "h": camera.height,
        "fl_x": camera.fx,
        "fl_y": camera.fy,
        "cx": camera.cx,
        "cy": camera.cy,
    }
    return pinhole | {name: terms.get(name, 0.0) for name in ("k1", "k2", "p1", "p2")}
