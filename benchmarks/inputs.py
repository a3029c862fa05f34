"""Generated inputs for every command, at any size. The tests use them too."""

from functools import cache

import numpy as np
import trimesh
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

import rayloom
from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera, look_at
from rayloom.rendering.video import video_file
from rayloom.scenes.classes import face, phantom
from rayloom.scenes.raytracer import Material, Rod, Sphere, trace
from rayloom.scenes.writers import write_blender

NOISE = gaussian_filter(np.random.default_rng(0).normal(size=(64, 64, 64)), 1, mode="wrap").astype(np.float32)
SUBJECT = (0, 0, 0.4)


def mottled(points):
    spots = sum(map_coordinates(NOISE, points * scale % 63, order=1) for scale in (5.3, 13))
    return (0.4 + 1.3 * spots).clip(0.02, 0.9) * np.array([[1], [0.8], [0.6]], np.float32)


SHAPES = [
    Rod((0, 0, -0.1), (0, 0, 0), 4.0, Material(mottled)),
    *(Sphere((x, y, r), r, Material(mottled)) for x, y, r in [(0, 0, 0.6), (1, 0.4, 0.3), (-0.6, -0.9, 0.35)]),
]


def camera_at(azimuth, elevation, size=(256, 192), focal=230):
    """Held by hand: the horizon is a degree or two off."""
    a, e = np.radians([azimuth, elevation])
    position = SUBJECT + 3 * np.array([np.cos(a) * np.cos(e), np.sin(a) * np.cos(e), np.sin(e)])
    pose = look_at(position, SUBJECT)
    pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec([0, 0, 2 * np.sin(7 * azimuth)], degrees=True).as_matrix()
    return Camera(pose, *size, focal, focal, size[0] / 2, size[1] / 2)


@cache
def photo(camera):
    """Three mottled balls on a mottled floor, which have the texture that finding poses needs."""
    return Image.fromarray(trace(camera, SHAPES)).convert("RGB")


def write_walk(path, frames, zoom=1):
    size = round(256 * zoom), round(192 * zoom)
    cameras = [camera_at(8 * step, 35 + 6 * np.sin(step / 2), size, 230 * zoom) for step in range(frames)]
    with video_file(path, *size, fps=30) as append:
        for picture in in_parallel(photo, cameras):
            append(np.asarray(picture))


def write_weights(folder, layers):
    """As `rayloom import` reads them, and as Windows would save the list."""
    for network in ("coarse", "fine"):
        (folder / network).mkdir(parents=True)
        lines = []
        for name, parts in layers.items():
            for kind, array in zip(("kernel", "bias"), parts, strict=True):
                np.asarray(array, "<f4").tofile(folder / network / f"{name}_{kind}.bin")
                lines.append(f"{name}_{kind} {' '.join(map(str, np.shape(array)))}\r\n")
        (folder / network / "shapes.txt").write_text("".join(lines), encoding="utf-8-sig", newline="")
    return folder


def octahedron():
    """The layers of a classic NeRF that is solid where |x| + |y| + |z| < 1, and striped."""
    first, through = np.zeros((27, 8)), np.eye(8 + 3, 4, -4)
    first[:3, :6] = np.hstack([np.eye(3), -np.eye(3)])
    first[21, 6] = first[23, 7] = 1
    return {
        "dense0": (first, np.zeros(8)),
        "alpha": (-1000.0 * (np.arange(8) < 6)[:, None], [1000]),
        "bottleneck": (np.eye(8), np.zeros(8)),
        "viewdirs": (through, np.zeros(4)),
        "rgb": (4 * np.eye(4, 3, -1), [-2, -2, -2]),
    }


def _picture(draw, side):
    return lambda path, times: Image.fromarray(draw(np.random.default_rng(7), round(side * times**0.5))).save(path)


def _loom(path, times):
    more = times**0.4
    write_blender(rayloom.demo_scene(round(128 * times**0.3), round(24 * more), round(4 * more)), path)


def _ring(path, times):
    sections = round(50 * times**0.5)
    trimesh.creation.torus(1, 0.4, major_sections=2 * sections, minor_sections=sections).export(path)


# Each writes a path, at so many times the usual size. Ten times the pixels are 2.5 times the views, twice as wide.
WRITERS = {
    "scene": _loom,
    "walk.mp4": lambda path, times: write_walk(path, round(16 * times**0.4), times**0.3),
    "weights": lambda path, _: write_weights(path, octahedron()),
    "photo.jpg": _picture(face, 256),
    "slice.png": _picture(phantom, 64),
    "shape.ply": _ring,
}
