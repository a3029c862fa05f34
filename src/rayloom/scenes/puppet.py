"""A generated scene that moves: a striped puppet that turns, sways and does jumping jacks, beside a bouncing ball.

As in D-NeRF's scenes, every picture has an instant and a place of its own, and time runs from 0 to 1.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera, look_at
from rayloom.geometry.space import triple
from rayloom.scenes.raytracer import Lamp, Material, Rod, Shape, Sphere, colour, illuminate, trace
from rayloom.scenes.scene import Scene, View

_LAMPS = (Lamp((-0.5, -0.7, 0.8), (0.5, 0.5, 0.5)), Lamp((0.6, 0.7, 0.6), (0.4, 0.4, 0.4)), Lamp((0, 0, 1), (0.3,) * 3))
_INDIGO, _TEAL, _MADDER, _SAFFRON, _CREAM = "#27407a", "#1f9a98", "#d8452f", "#f4b02e", "#f6ead0"


def puppet_scene(size: int = 200, train_views: int = 100, test_views: int = 20) -> Scene:
    """Test views lie at other places, and at instants between those of the training views."""
    rng = np.random.default_rng(0)

    def viewpoints(split: str, times: np.ndarray) -> list[tuple[str, float, np.ndarray]]:
        turns, heights = rng.uniform(0, math.tau, len(times)), rng.uniform(0.1, 0.85, len(times))
        places = np.column_stack([np.cos(turns), np.sin(turns)]) * np.sqrt(1 - heights[:, None] ** 2)
        poses = [look_at(4 * place, (0, 0, 0)) for place in np.column_stack([places, heights])]
        return [(f"{split}_{number:03}", float(times[number]), pose) for number, pose in enumerate(poses)]

    def photograph(viewpoint: tuple[str, float, np.ndarray]) -> View:
        name, time, pose = viewpoint
        camera, shapes = Camera.centred(pose, size, size, math.radians(36)), list(puppet_shapes(time))
        return View(name, camera, trace(camera, shapes, illuminate(shapes, _LAMPS, 2 * size)), time=time)

    gaps = np.linspace(0, train_views - 2, test_views).round() + 0.5
    listed = viewpoints("train", np.linspace(0, 1, train_views)) + viewpoints("test", gaps / (train_views - 1))
    views = in_parallel(photograph, listed)
    return Scene(views[:train_views], views[train_views:])


def puppet_shapes(time: float) -> Iterator[Shape]:
    jump = math.sin(math.tau * time)
    body = Rotation.from_euler("yz", [0.25 * math.sin(1.5 * math.tau * time), 1.2 * (time - 0.5)])
    hips = np.array([0.2 * math.cos(math.tau * time), 0, -0.1 + 0.1 * jump])

    def bone(start: np.ndarray, towards: tuple[float, float, float], radius: float, *dyes: str) -> list[Shape]:
        end = start + body.apply(towards)
        material = _striped(start, end - start, *dyes)
        return [Rod(triple(start), triple(end), radius, material), Sphere(triple(end), radius, material)]

    yield Sphere(triple(hips), 0.21, _striped(hips, body.apply((1, 0, 0)), _INDIGO, _TEAL))
    yield from bone(hips, (0, 0, 0.45), 0.2, _MADDER, _CREAM)
    head = hips + body.apply((0, 0, 0.8))
    yield Sphere(triple(head), 0.17, _striped(head, body.apply((1, 1, 0)), _SAFFRON, _MADDER))
    for side in (-1, 1):
        arm, leg = 1.4 + 0.7 * jump, 0.35 + 0.2 * jump
        shoulder, hip = hips + body.apply([(0.15 * side, 0, 0.45), (0.1 * side, 0, -0.05)])
        yield from bone(shoulder, (0.55 * side * math.sin(arm), 0, -0.55 * math.cos(arm)), 0.075, _TEAL, _SAFFRON)
        yield from bone(hip, (0.65 * side * math.sin(leg), 0, -0.65 * math.cos(leg)), 0.095, _INDIGO, _CREAM)
    ball = np.array([0.1, -0.75, -0.3 + 0.35 * math.cos(math.tau * time)])
    yield Sphere(triple(ball), 0.17, _striped(ball, np.array([0, 1, 1]), _MADDER, _INDIGO))


def _striped(origin: np.ndarray, axis: np.ndarray, *dyes: str) -> Material:
    """Stripes across `axis`, which move with `origin`."""
    (first, second), wave = map(colour, dyes), 36 * axis / np.linalg.norm(axis)

    def paint(points: np.ndarray) -> np.ndarray:
        return first + (second - first) * (0.5 + np.sin(wave @ (points - origin[:, None]))).clip(0, 1)

    return Material(paint, gloss=0.02, roughness=0.4)
