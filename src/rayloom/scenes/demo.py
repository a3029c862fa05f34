"""The built-in scene: a table loom with a half-woven kilim, among spools and glass beads on an inlaid stand.

It has what a radiance field finds hard: fine texture, threads about a pixel wide, and highlights that move.
The stand's top is the plane z = 0, its radius is 1, and the cloth hangs towards -y.
"""

import math
from collections.abc import Iterator

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera, look_at
from rayloom.scenes.raytracer import Lamp, Material, Paint, Rod, Shape, Sphere, Vector, colour, illuminate, plain, trace
from rayloom.scenes.scene import Scene, View

_INDIGO, _TEAL, _MADDER, _SAFFRON, _CREAM = "#27407a", "#1f9a98", "#d8452f", "#f4b02e", "#f6ead0"
_DYES = np.hstack([colour(code) for code in (_INDIGO, _TEAL, _MADDER, _SAFFRON, _CREAM)])
_BRASS = Material(plain("#dba63e"), gloss=0.2, roughness=0.25)
LAMPS = (
    Lamp((-0.6, -0.65, 0.85), (0.92, 0.82, 0.68), spread=0.09, samples=4),
    Lamp((0.55, 0.8, 0.55), (0.46, 0.46, 0.48), spread=0.06, samples=2),
    Lamp((0.1, -0.1, 1.0), (0.42, 0.48, 0.58), spread=1.2, samples=8),
)

_LOOM_Y, _POST_X, _BEAM_Z = 0.16, 0.56, 1.06
_WARPS, _WARP_GAP = 15, 0.06
_WEFTS, _WEFT_GAP, _WOVEN_Z = 39, 0.031, 0.68

_TARGET = np.array([0.0, 0.0, 0.32])
_DISTANCE, _FOV = 4.0, math.radians(33.5)
_LOWEST, _HIGHEST = math.radians(8), math.radians(75)

Bearing = tuple[float, float]  # Azimuth and elevation.


def demo_scene(size: int = 256, train_views: int = 60, test_views: int = 8) -> Scene:
    """Square pictures of the loom from all around and above. The same arguments always give the same scene."""
    if size < 1 or train_views < 1 or test_views < 0:
        raise RayloomError("The demo scene needs a positive size, at least one training view, and 0 or more to test.")
    shapes = loom_shapes()
    lights = illuminate(shapes, LAMPS, resolution=min(max(3 * size, 192), 2048))

    def photograph(viewpoint: tuple[str, Bearing]) -> View:
        name, bearing = viewpoint
        camera = loom_camera(*bearing, size)
        return View(name, camera, trace(camera, shapes, lights))

    named = [(f"train_{index:03}", bearing) for index, bearing in enumerate(_spiral(train_views))]
    named += [(f"test_{index:03}", bearing) for index, bearing in enumerate(_ring(test_views))]
    views = in_parallel(photograph, named)
    return Scene(views[:train_views], views[train_views:])


def loom_shapes() -> list[Shape]:
    return [*_stand(), *_frame(), *_warp(), *_cloth(), *_notions()]


def loom_camera(azimuth: float, elevation: float, size: int) -> Camera:
    """Azimuth 0 faces the front of the cloth."""
    flat = math.cos(elevation)
    outward = np.array([flat * math.sin(azimuth), -flat * math.cos(azimuth), math.sin(elevation)])
    return Camera.centred(look_at(_TARGET + _DISTANCE * outward, _TARGET), size, size, _FOV)


def _spiral(count: int) -> list[Bearing]:
    """Equal steps in height and golden steps in azimuth give each camera an equal share of the dome."""
    heights = np.linspace(math.sin(_LOWEST), math.sin(_HIGHEST), count)
    return [(index * math.pi * (3 - math.sqrt(5)), math.asin(height)) for index, height in enumerate(heights)]


def _ring(count: int) -> list[Bearing]:
    """Once around, alternately low and high, starting from the three-quarter view that shows the most."""
    return [(0.45 + math.tau * index / count, math.radians(40 if index % 2 else 24)) for index in range(count)]


def _blend(first: np.ndarray, second: np.ndarray, share: np.ndarray) -> np.ndarray:
    return first + (second - first) * share


def _wood(dark: str, light: str, grain: int) -> Paint:
    """Growth rings around the axis numbered `grain`, wavering along it."""
    late, early = colour(dark), colour(light)

    def paint(points: np.ndarray) -> np.ndarray:
        along, a, b = points[grain], points[grain - 1], points[grain - 2]
        rings = 70 * (a + b) + 2.2 * np.sin(4 * along + 9 * a) + 0.8 * np.sin(11 * along - 17 * b)
        return _blend(late, early, 0.5 + 0.3 * np.sin(rings) + 0.2 * np.sin(0.37 * rings))

    return paint


def _inlaid(wood: Paint) -> Paint:
    """`wood` with a border of saw teeth between two lines."""
    dark, light = colour("#1d5560"), colour("#ecd9ae")

    def paint(points: np.ndarray) -> np.ndarray:
        x, y, _ = points
        across = (np.sqrt(x * x + y * y) - 0.86) / 0.08
        teeth = np.arctan2(y, x) * (48 / math.tau)
        pale = (across > 0) & (across < 2 * abs(teeth - np.rint(teeth)))
        return np.where(across > -0.25, np.where(pale, light, dark), wood(points))

    return paint


def _wound(code: str, axis: Vector) -> Material:
    """Yarn whose turns lie across `axis`."""
    dye = colour(code)

    def paint(points: np.ndarray) -> np.ndarray:
        along = sum(weight * side for weight, side in zip(axis, points, strict=True))
        return dye * (0.76 + 0.24 * np.sin(190 * along))

    return Material(paint, gloss=0.02, roughness=0.6)


def _glass(code: str) -> Material:
    return Material(plain(code), gloss=0.12, roughness=0.1)


def _stand() -> Iterator[Shape]:
    maple = _inlaid(_wood("#cda06a", "#e6c594", grain=0))
    yield Rod((0, 0, -0.03), (0, 0, 0), 0.97, Material(maple, gloss=0.02, roughness=0.35))
    yield Rod((0, 0, -0.04), (0, 0, -0.015), 0.985, _BRASS)
    yield Rod((0, 0, -0.12), (0, 0, -0.04), 1.0, Material(_wood("#57301c", "#86502c", grain=0), 0.03, 0.3))


def _frame() -> Iterator[Shape]:
    upright, level = (Material(_wood("#6b3a1f", "#a5622f", grain), gloss=0.05, roughness=0.25) for grain in (2, 0))
    for x in (-_POST_X, _POST_X):
        yield Rod((x, _LOOM_Y, 0), (x, _LOOM_Y, 0.05), 0.1, level)
        yield Rod((x, _LOOM_Y, 0.05), (x, _LOOM_Y, 0.09), 0.06, _BRASS)
        yield Rod((x, _LOOM_Y, 0.09), (x, _LOOM_Y, _BEAM_Z + 0.07), 0.046, upright)
        yield Sphere((x, _LOOM_Y, _BEAM_Z + 0.115), 0.06, _BRASS)
        yield Sphere((1.2 * x, _LOOM_Y, _BEAM_Z), 0.046, _BRASS)
    for z, reach, radius in ((_BEAM_Z, 1.16 * _POST_X, 0.036), (0.2, _POST_X, 0.028)):
        yield Rod((-reach, _LOOM_Y, z), (reach, _LOOM_Y, z), radius, level)


def _warp() -> Iterator[Shape]:
    """The bare threads above the cloth, strung with a wave of beads, and their ends as a fringe below it."""
    hem_y, hem_z = _drape((_WEFTS - 1) * _WEFT_GAP)
    for index in range(_WARPS):
        x = (index - _WARPS // 2) * _WARP_GAP
        dye = (_MADDER, _SAFFRON, _TEAL, _INDIGO)[min(index, _WARPS - 1 - index) % 4]
        thread = Material(plain(dye))
        yield Rod((x, _LOOM_Y, _WOVEN_Z), (x, _LOOM_Y, _BEAM_Z), 0.0075, thread)
        yield Rod((x - 0.014, _LOOM_Y, _BEAM_Z), (x + 0.014, _LOOM_Y, _BEAM_Z), 0.044, thread)
        yield Rod((x, hem_y, hem_z), (1.06 * x + 0.012 * math.sin(5 * index), hem_y - 0.12, 0.008), 0.01, thread)
        if index % 2:
            yield Sphere((x, _LOOM_Y, 0.86 + 0.07 * math.sin(7.5 * x)), 0.036, _glass(dye))


def _drape(distance: float) -> tuple[float, float]:
    """(y, z) at `distance` along the cloth, which hangs straight, turns a quarter circle and lies on the stand."""
    bend, rest = 0.42, 0.02
    drop = _WOVEN_Z - bend - rest
    angle = min(max(distance - drop, 0) / bend, math.pi / 2)
    lying = max(distance - drop - bend * math.pi / 2, 0)
    return _LOOM_Y - bend * (1 - math.cos(angle)) - lying, _WOVEN_Z - min(distance, drop) - bend * math.sin(angle)


def _kilim(row: int) -> Paint:
    """One row of stepped diamonds between striped borders. The weft darkens where it dips under a warp."""
    indigo, teal, madder, saffron, cream = range(5)
    diamond = [saffron, saffron, indigo, teal, teal, cream, madder, madder, madder, saffron]
    rings = np.array([*diamond, indigo, indigo, indigo, cream, teal, teal, indigo, indigo, saffron])
    stitches = np.arange(-14, 15)
    from_edge = min(row, _WEFTS - 1 - row)
    pattern = rings.take(abs(stitches) + abs((row + 1) % 20 - 10), mode="wrap")
    if from_edge < 2:
        pattern[:] = (madder, cream)[from_edge]
    dyes = _DYES[:, pattern]

    def paint(points: np.ndarray) -> np.ndarray:
        stitch = points[0] * (2 / _WARP_GAP)
        dye = dyes.take(np.rint(stitch).astype(int) - stitches[0], axis=1, mode="clip")
        return dye * (0.88 + 0.12 * np.cos(math.pi * (stitch + row)))

    return paint


def _cloth() -> Iterator[Shape]:
    for row in range(_WEFTS):
        y, z = _drape(row * _WEFT_GAP)
        half = 0.435 + 0.008 * (row % 2)
        yield Rod((-half, y, z), (half, y, z), 0.022, Material(_kilim(row)))


def _spool(x: float, y: float, height: float, dye: str) -> Iterator[Shape]:
    beech = Material(_wood("#9a5c2e", "#bd7f45", grain=1), gloss=0.04, roughness=0.3)
    yield Rod((x, y, 0), (x, y, height), 0.08, _wound(dye, (0, 0, 1)))
    yield Rod((x, y, 0), (x, y, 0.025), 0.105, beech)
    yield Rod((x, y, height), (x, y, height + 0.025), 0.105, beech)
    yield Sphere((x, y, height + 0.03), 0.03, _BRASS)


def _notions() -> Iterator[Shape]:
    """Spools, a ball of wool with its needles, and loose beads: something to see from every side."""
    yield from _spool(-0.66, -0.22, 0.26, _SAFFRON)
    yield from _spool(-0.36, 0.6, 0.34, _TEAL)
    yield from _spool(-0.12, 0.68, 0.2, _INDIGO)
    yield Sphere((0.3, 0.56, 0.18), 0.18, _wound(_MADDER, (0.6, 0.3, 0.6)))
    for tip in ((0.58, 0.62, 0.52), (0.42, 0.74, 0.56)):
        yield Rod((0.3, 0.56, 0.18), tip, 0.01, _BRASS)
        yield Sphere(tip, 0.026, _glass(_TEAL))
    for x, y, radius, dye in (
        (0.66, -0.16, 0.15, _TEAL),
        (0.58, -0.44, 0.085, _MADDER),
        (0.78, 0.13, 0.06, _SAFFRON),
        (-0.57, -0.48, 0.07, _INDIGO),
        (-0.66, 0.42, 0.08, _MADDER),
        (0.02, 0.42, 0.06, _SAFFRON),
    ):
        yield Sphere((x, y, radius), radius, _glass(dye))
