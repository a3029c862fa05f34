"""Generated classes, for priors to learn: each instance is drawn at random, and varies in shape and colour.

Pictures are drawn on the square from -1 to 1, with y downwards. Chairs stand round the origin with z up, and face -y.
"""

import colorsys
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from rayloom.geometry.cameras import Camera, look_at
from rayloom.geometry.space import triple
from rayloom.scenes.demo import LAMPS, loom_camera, loom_shapes
from rayloom.scenes.raytracer import Block, Lamp, Light, Material, Rod, illuminate, trace
from rayloom.scenes.scene import Scene, View

Rng = np.random.Generator

_STUDIO = (
    Lamp((-0.5, -0.7, 0.8), (0.6, 0.58, 0.54)),
    Lamp((0.8, -0.2, 0.3), (0.3, 0.3, 0.32)),
    Lamp((-0.1, 0.9, 0.4), (0.45, 0.45, 0.47)),
)
_DISTANCE, _FOV = 2.6, math.radians(33)
_HEIGHTS = (math.sin(math.radians(5)), math.sin(math.radians(60)))  # Of the cameras, on a dome of radius 1.


class _Canvas:
    def __init__(self, size: int, ground: np.ndarray) -> None:
        self.y, self.x = (np.indices((size, size), np.float32)[..., None] + 0.5) * 2 / size - 1
        self.pixels, self._pixel = np.broadcast_to(ground, (size, size, len(ground))), 2 / size

    def oval(self, x: float, y: float, wide: float, high: float, turn: float = 0, blur: float = 0) -> np.ndarray:
        """(size, size, 1): how much of each pixel an ellipse with these half-axes covers."""
        cosine, sine, right, down = math.cos(turn), math.sin(turn), self.x - x, self.y - y
        u, v = (cosine * right + sine * down) / wide, (cosine * down - sine * right) / high
        radius = np.hypot(u, v)
        depth = (1 - radius) * (radius + 1e-6) / (np.hypot(u / wide, v / high) + 1e-6)  # To the edge, to first order.
        return (0.5 + depth / (self._pixel + blur)).clip(0, 1)

    def paint(self, cover: np.ndarray, colour: np.ndarray | float) -> None:
        self.pixels = self.pixels + cover * (colour - self.pixels)

    def developed(self) -> np.ndarray:
        return np.rint(255 * self.pixels.clip(0, 1)).astype(np.uint8)


def face(rng: Rng, size: int) -> np.ndarray:
    """A (size, size, 3) uint8 cartoon portrait."""
    draw = rng.uniform
    canvas = _Canvas(size, _dye(rng, value=(0.45, 0.95), saturation=(0.05, 0.5)))
    canvas.pixels = canvas.pixels * (1 + draw(-0.15, 0.15) * canvas.x + draw(-0.15, 0.15) * canvas.y)
    x, y, wide, high = draw(-0.08, 0.08), draw(-0.1, 0.02), draw(0.42, 0.54), draw(0.56, 0.68)
    skin = _dye(rng, hue=(0.04, 0.09), saturation=(0.25, 0.55), value=(0.42, 0.98))
    hair = _dye(rng, hue=(0.02, 0.13), saturation=(0.2, 0.8), value=(0.08, 0.75))
    lit, length = 1 + draw(-0.3, 0.3) * (canvas.x - x), draw(0, 0.3)
    canvas.paint(canvas.oval(x, y - 0.15 + length, wide + draw(0.05, 0.18), high + length, blur=0.04), 0.8 * hair * lit)
    canvas.paint(canvas.oval(x, 1.15, draw(0.75, 1), 0.45), _dye(rng) * lit)
    canvas.paint(canvas.oval(x, y + high, 0.22, 0.3), 0.8 * skin * lit)
    canvas.paint(head := canvas.oval(x, y, wide, high), skin * lit)
    canvas.paint(head * canvas.oval(x + draw(-0.2, 0.2), y - high, 0.7, draw(0.2, 0.42), draw(-0.4, 0.4)), hair * lit)
    apart, opening, gaze, frown = draw(0.18, 0.24), draw(0.04, 0.07), draw(-0.03, 0.03), draw(-0.25, 0.25)
    iris = _dye(rng, hue=(0.05, 0.6), value=(0.1, 0.45))
    for side in (-1, 1):
        canvas.paint(eye := canvas.oval(x + side * apart, y, 0.1, opening), 0.93)
        canvas.paint(eye * canvas.oval(x + side * apart + gaze, y, 0.055, 0.055), iris)
        canvas.paint(canvas.oval(x + side * apart, y - 0.14, 0.12, 0.025, side * frown), 0.7 * hair)
    canvas.paint(canvas.oval(x, y + 0.17, 0.07, draw(0.06, 0.1), blur=0.08), 0.75 * skin)
    mouth, smile = y + high * draw(0.55, 0.64), draw(0.03, 0.12)
    lips = canvas.oval(x, mouth, draw(0.12, 0.22), 0.08) * (1 - canvas.oval(x, mouth - smile, 0.25, 0.07))
    canvas.paint(lips, skin * (0.8, 0.4, 0.45))
    return canvas.developed()


def phantom(rng: Rng, size: int) -> np.ndarray:
    """A (size, size) uint8 slice of a head, after Shepp and Logan's: a skull, two ventricles and a few lesions."""
    draw, canvas = rng.uniform, _Canvas(size, np.zeros(1))
    x, y, turn = draw(-0.03, 0.03), draw(-0.03, 0.03), draw(-0.15, 0.15)
    wide, high, bone = draw(0.62, 0.76), draw(0.82, 0.93), draw(0.06, 0.1)
    canvas.paint(canvas.oval(x, y, wide, high, turn), draw(0.75, 1))
    canvas.paint(brain := canvas.oval(x, y, wide - bone, high - bone, turn), draw(0.22, 0.38))
    for side in (-1, 1):
        ventricle = x + side * draw(0.16, 0.28), y + draw(-0.08, 0.08), draw(0.08, 0.16), draw(0.24, 0.42)
        canvas.paint(canvas.oval(*ventricle, turn + side * draw(0.1, 0.45)), draw(0, 0.1))
    for _ in range(rng.integers(1, 4)):
        lesion = draw(-0.35, 0.35), draw(-0.55, 0.55), draw(0.06, 0.2), draw(0.06, 0.2), draw(0, math.pi)
        canvas.paint(brain * canvas.oval(*lesion), draw(0.4, 0.7))
    return canvas.developed()[..., 0]


def chair(rng: Rng, size: int, train_views: int, test_views: int = 0) -> Scene:
    """One chair, cut out, from random places on a dome."""
    shapes = list(chair_shapes(rng))
    lights = illuminate(shapes, _STUDIO, resolution=max(2 * size, 96))
    views, count = [], train_views + test_views
    for index, share in enumerate(rng.random() + np.arange(count) * (3 - math.sqrt(5)) / 2):  # Golden steps.
        height = rng.uniform(*_HEIGHTS)
        flat = math.sqrt(1 - height**2)
        outward = np.array([flat * math.sin(math.tau * share), -flat * math.cos(math.tau * share), height])
        camera = Camera.centred(look_at(_DISTANCE * outward, (0, 0, 0)), size, size, _FOV)
        views.append(View(f"{index:03}", camera, trace(camera, shapes, lights)))
    return Scene(views[:train_views], views[train_views:])


def chair_shapes(rng: Rng) -> Iterator[Block | Rod]:
    """Within the cube from -0.55 to 0.55."""
    draw = rng.uniform
    frame, cushion = _matte(_dye(rng, value=(0.25, 0.8))), _matte(_dye(rng, saturation=(0.4, 0.95)))
    x, y, leg = draw(0.22, 0.36), draw(0.22, 0.32), draw(0.03, 0.055)  # To the middle of a leg, and its radius.
    top, lean, splay = draw(0.38, 0.52), draw(0, 0.22), draw(1, 1.2)
    seat, thick = draw(-0.16, 0.02), draw(0.07, 0.16)

    def on_back(across: float, z: float) -> tuple[float, float, float]:
        return across, y + (z - seat) * math.tan(lean), z

    yield Block((0, 0, seat), (2 * (x + leg), 2 * (y + leg), thick), cushion)
    panel = (top - seat) * draw(0.4, 1)
    yield Block(on_back(0, top - panel / 2), (2 * x, draw(0.06, 0.11), panel), cushion, lean)
    arms = seat + draw(0.18, 0.26) if rng.random() < 0.4 else None
    for side in (-x, x):
        yield from (Rod((side, end, seat), (splay * side, splay * end, -top), leg, frame) for end in (-y, y))
        yield Rod(on_back(side, seat), on_back(side, top), leg, frame)
        if arms is not None:
            yield Rod((side, -y, seat), (side, -y, arms), leg, frame)
            yield Rod((side, -y - leg, arms), on_back(side, arms), leg, frame)


def mesh_file(shapes: Iterable[Block | Rod]) -> bytes:
    """A PLY file with a closed part for each shape."""
    import trimesh  # Slow to import.

    def part(shape: Block | Rod) -> trimesh.Trimesh:
        if isinstance(shape, Rod):
            return trimesh.creation.cylinder(shape.radius, sections=12, segment=(shape.start, shape.end))
        box = trimesh.creation.box(shape.size)
        return trimesh.Trimesh(shape.centre + box.vertices @ shape.block_from_world, box.faces, process=False)

    return trimesh.exchange.ply.export_ply(trimesh.util.concatenate(list(map(part, shapes))))


def changing_light(rng: Rng, size: int, views: int, alike: int = 1) -> Scene:
    """The built-in loom. After every `alike` photos, its lamps change in colour and strength."""
    shapes = loom_shapes()
    lights = illuminate(shapes, [replace(lamp, samples=1) for lamp in LAMPS], resolution=max(3 * size, 192))
    photos = []
    for index in range(views):
        if index % alike == 0:
            tint = _dye(rng, saturation=(0, 0.7), value=(0.5, 1.4))
            relit = [_tinted(light, rng.uniform(0.5, 1.5) * tint) for light in lights]
        camera = loom_camera(index * math.pi * (3 - math.sqrt(5)), rng.uniform(0.25, 0.9), size)
        photos.append(View(f"{index:03}", camera, trace(camera, shapes, relit)))
    return Scene(photos)


def _tinted(light: Light, tint: np.ndarray) -> Light:
    return replace(light, lamp=replace(light.lamp, colour=triple(tint * light.lamp.colour)))


def _dye(
    rng: Rng,
    hue: tuple[float, float] = (0, 1),
    saturation: tuple[float, float] = (0.2, 0.8),
    value: tuple[float, float] = (0.35, 0.95),
) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(*(rng.uniform(*ends) for ends in (hue, saturation, value))), np.float32)


def _matte(dye: np.ndarray) -> Material:
    albedo = dye[:, None] ** 2.2  # The tracer's colours are linear.
    return Material(lambda _: albedo)
