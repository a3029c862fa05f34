"""A small classical ray tracer: spheres, rods and blocks under soft lights.

It shares nothing but `Camera` with the volume renderer, so that its pictures can serve as that renderer's ground truth.
Arrays of points, directions and colours are float32 with their three components on the *first* axis, which keeps
NumPy's inner loops long. A ray's direction has z = 1 in its camera's frame, so its parameter t is z-depth.
Colours are linear until the last step. Cameras are assumed to stand outside every shape.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera, look_at, unit

Vector = tuple[float, float, float]
Paint = Callable[[np.ndarray], np.ndarray]
"""World points (3, n) -> albedo (3, n) or (3, 1)."""

_GAMMA = 2.2
_AMBIENT = 0.1  # Stands in for light that has bounced, so that no shadow is black.
_CUBE = np.array(list(product((-1, 1), repeat=3)), float)
_CENTRE = np.array([[0.5, 0.5]])
# No two samples share a row or a column, which smooths upright threads twice as well as a square grid does.
_ROTATED_GRID = np.array([[3, 1], [7, 3], [5, 7], [1, 5]]) / 8


def colour(code: str) -> np.ndarray:
    """'#rrggbb' as a linear colour of shape (3, 1)."""
    return (_column(list(bytes.fromhex(code.removeprefix("#")))) / 255) ** _GAMMA


def plain(code: str) -> Paint:
    albedo = colour(code)
    return lambda _: albedo


@dataclass(frozen=True)
class Material:
    paint: Paint
    gloss: float = 0.0
    """The share of light that is mirrored head-on: 0 for wool, about 0.05 for varnish, more for metal."""
    roughness: float = 0.1
    """How far highlights spread, in radians."""


@dataclass(frozen=True)
class Sphere:
    centre: Vector
    radius: float
    material: Material

    @cached_property
    def corners(self) -> np.ndarray:
        return self.centre + self.radius * _CUBE

    def hit(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """t where each ray meets the shape, and NaN where it misses."""
        to_centre = np.subtract(self.centre, origin).astype(np.float32)
        speed2 = _dot(directions, directions)
        closest = _dot(to_centre, directions) / speed2
        # Measuring the miss distance directly keeps the digits that b^2 - 4ac would cancel in float32.
        miss = (closest * directions) - to_centre.reshape(3, *[1] * closest.ndim)
        return closest - np.sqrt((float(self.radius) ** 2 - _dot(miss, miss)) / speed2)

    def normals(self, points: np.ndarray) -> np.ndarray:
        return _normalised(points - _column(self.centre))


@dataclass(frozen=True)
class Rod:
    """A cylinder with flat ends: a thread when it is thin, a disc when it is short."""

    start: Vector
    end: Vector
    radius: float
    material: Material

    @cached_property
    def length(self) -> float:
        return math.dist(self.start, self.end)

    @cached_property
    def rod_from_world(self) -> np.ndarray:
        """The rotation into a frame whose z runs along the rod."""
        return look_at(self.start, self.end)[:3, :3].T.astype(np.float32)

    @cached_property
    def corners(self) -> np.ndarray:
        local = (_CUBE + np.array([0, 0, 1])) * (self.radius, self.radius, self.length / 2)
        return self.start + local @ self.rod_from_world

    def hit(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """t where each ray is first inside both the endless tube and the slab between the ends, or NaN."""
        x, y, z = (self.rod_from_world @ (origin - self.start)).tolist()
        dx, dy, dz = _turned(self.rod_from_world, directions)
        dx += 1e-12  # A ray exactly along the axis would give 0 / 0.
        speed2 = dx * dx + dy * dy
        closest = (-x * dx - y * dy) / speed2
        half_chord = np.sqrt(float(self.radius) ** 2 * speed2 - (x * dy - y * dx) ** 2) / speed2
        at_start, at_end = -z / dz, (self.length - z) / dz
        enter = np.maximum(closest - half_chord, np.minimum(at_start, at_end))
        leave = np.minimum(closest + half_chord, np.maximum(at_start, at_end))
        return np.where(enter <= leave, enter, np.nan)

    def normals(self, points: np.ndarray) -> np.ndarray:
        axis = self.rod_from_world[2]
        offsets = points - _column(self.start)
        along = _dot(axis, offsets)
        outward = offsets - axis[:, None] * along
        from_middle = along - self.length / 2
        on_end = self.length / 2 - abs(from_middle) < float(self.radius) - np.sqrt(_dot(outward, outward))
        return _normalised(np.where(on_end, axis[:, None] * from_middle, outward))


@dataclass(frozen=True)
class Block:
    """A box, whose top leans towards +y by `lean` radians."""

    centre: Vector
    size: Vector
    material: Material
    lean: float = 0.0

    @cached_property
    def block_from_world(self) -> np.ndarray:
        cosine, sine = math.cos(self.lean), math.sin(self.lean)
        return np.array([[1, 0, 0], [0, cosine, -sine], [0, sine, cosine]], np.float32)

    @cached_property
    def corners(self) -> np.ndarray:
        return self.centre + (_CUBE * self.size / 2) @ self.block_from_world

    def hit(self, origin: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """t where each ray is first between all three pairs of faces, or NaN."""
        to_centre = _column(self.block_from_world @ (self.centre - origin))[..., None]
        paces = 1 / (_turned(self.block_from_world, directions) + np.float32(1e-12))  # None is parallel to a face.
        middle, half = to_centre * paces, _column(self.size)[..., None] / 2 * abs(paces)
        enter, leave = (middle - half).max(0), (middle + half).min(0)
        return np.where(enter <= leave, enter, np.nan)

    def normals(self, points: np.ndarray) -> np.ndarray:
        local = _turned(self.block_from_world, points - _column(self.centre))
        beyond = abs(local) - _column(self.size) / 2
        return _normalised(_turned(self.block_from_world.T, np.sign(local) * (beyond == beyond.max(0))))


Shape = Sphere | Rod | Block


@dataclass(frozen=True)
class Lamp:
    """A distant disc of light that covers `spread` radians around `towards`, sampled at `samples` places."""

    towards: Vector
    colour: Vector
    spread: float = 0.1
    samples: int = 1


@dataclass(frozen=True, eq=False)
class _ShadowMap:
    """The scene's depth as seen from one place on a lamp."""

    camera: Camera
    depth: np.ndarray
    texel: float

    def light_on(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """The cosine of the light's incidence, or 0 in shadow."""
        camera, last = self.camera, self.camera.width - 1
        # Lifted off the surface, a point is not shadowed by its own texel.
        lifted = points + self.texel * normals - _column(camera.position)
        x, y, z = _turned(camera.world_from_camera[:3, :3].T, lifted)
        scale = camera.fx / z
        column, row = ((side * scale + camera.cx).clip(0, last).astype(np.int32) for side in (x, y))
        lit = z < self.depth.take(row * camera.width + column)
        return np.maximum(_dot(-camera.forward.astype(np.float32), normals), 0) * lit


@dataclass(frozen=True)
class Light:
    """A lamp with the shadows that it casts. They are the same from every camera, so they are traced only once."""

    lamp: Lamp
    shadows: Sequence[_ShadowMap]


def illuminate(shapes: Sequence[Shape], lamps: Sequence[Lamp], resolution: int = 512) -> list[Light]:
    """Trace the shadows of `shapes` on maps of `resolution` texels a side."""
    corners = np.concatenate([shape.corners for shape in shapes])
    centre = (corners.min(0) + corners.max(0)) / 2
    radius = float(np.linalg.norm(corners - centre, axis=1).max())

    def shadow_map(towards: np.ndarray) -> _ShadowMap:
        pose = look_at(centre + 20 * radius * towards, centre)
        camera = Camera.centred(pose, resolution, resolution, 2 * math.asin(1 / 20))
        return _ShadowMap(camera, z_depth(camera, shapes), 2 * radius / resolution)

    return [Light(lamp, in_parallel(shadow_map, _places_on(lamp))) for lamp in lamps]


def z_depth(camera: Camera, shapes: Sequence[Shape]) -> np.ndarray:
    """(height, width) depth along the camera's axis through each pixel's centre, infinite where nothing is hit."""
    return _cast(camera, _directions(camera, _CENTRE), shapes)[0]


def trace(camera: Camera, shapes: Sequence[Shape], lights: Sequence[Light] | None = None) -> np.ndarray:
    """A (height, width, 4) uint8 picture with straight alpha. Without `lights`, surfaces show their bare paint."""
    directions = _directions(camera, _ROTATED_GRID)
    depth, nearest = (array.ravel() for array in _cast(camera, directions, shapes))
    hits = np.flatnonzero(nearest >= 0)
    hits = hits[np.argsort(nearest[hits], kind="stable")]  # Each shape's samples become one slice.
    rays = directions.reshape(3, -1).take(hits, axis=1)
    points = _column(camera.position) + depth[hits] * rays
    radiance, normals, finish = _surfaces(shapes, np.bincount(nearest[hits], minlength=len(shapes)), points)
    if lights is not None:
        radiance = _shaded(points, normals, _normalised(rays), radiance, finish, lights)
    return _developed(camera, hits // len(_ROTATED_GRID), radiance)


def _places_on(lamp: Lamp) -> np.ndarray:
    """(samples, 3) unit directions, spread evenly over the lamp along a sunflower spiral."""
    index = np.arange(lamp.samples)
    tilt, turn = lamp.spread * np.sqrt(index / max(lamp.samples - 1, 1)), index * math.pi * (3 - math.sqrt(5))
    local = np.stack([np.sin(tilt) * np.cos(turn), np.sin(tilt) * np.sin(turn), np.cos(tilt)], axis=1)
    return local @ look_at((0, 0, 0), lamp.towards)[:3, :3].T


def _directions(camera: Camera, offsets: np.ndarray) -> np.ndarray:
    """(3, height, width * samples): the samples of a pixel lie side by side in its row."""
    x = (np.arange(camera.width)[:, None] + offsets[:, 0] - camera.cx) / camera.fx
    y = (np.arange(camera.height)[:, None] + offsets[:, 1] - camera.cy) / camera.fy
    right, down, forward = camera.world_from_camera[:3, :3].T.astype(np.float32)[..., None, None]
    return right * x.astype(np.float32).ravel() + forward + down * np.tile(y.astype(np.float32), camera.width)


def _cast(camera: Camera, directions: np.ndarray, shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
    """For each ray, the depth and index of the nearest shape, or infinity and -1."""
    depth = np.full(directions.shape[1:], np.inf, np.float32)
    nearest = np.full(depth.shape, -1, np.int16)
    samples = directions.shape[2] // camera.width
    with np.errstate(invalid="ignore", divide="ignore"):  # A miss is NaN, which loses every comparison.
        for index, (left, top, right, bottom) in enumerate(_screen_boxes(camera, shapes)):
            box = np.s_[..., top:bottom, left * samples : right * samples]
            t = shapes[index].hit(camera.position, directions[box])
            closer = (t > 0) & (t < depth[box])
            np.copyto(depth[box], t, where=closer)
            np.copyto(nearest[box], index, where=closer)
    return depth, nearest


def _screen_boxes(camera: Camera, shapes: Sequence[Shape]) -> list[list[int]]:
    """For each shape, the left, top, right and bottom of the pixels that it can touch."""
    corners = np.reshape([shape.corners for shape in shapes], (-1, 8, 3))
    local = (corners - camera.position) @ camera.world_from_camera[:3, :3]
    pixels = local[..., :2] / local[..., 2:] * (camera.fx, camera.fy) + (camera.cx, camera.cy)
    boxes = np.hstack([np.floor(pixels.min(1)), np.ceil(pixels.max(1))])
    boxes[(local[..., 2] <= 0).any(1)] = (0, 0, np.inf, np.inf)  # What reaches behind the camera can show anywhere.
    return boxes.clip(0, (camera.width, camera.height) * 2).astype(int).tolist()


def _surfaces(
    shapes: Sequence[Shape], counts: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Albedo, normals and (gloss, roughness) at `points`, which lie on each shape in turn, `counts` at a time."""
    albedo, normals, finish = np.empty_like(points), np.empty_like(points), np.empty_like(points[:2])
    for shape, stop, count in zip(shapes, counts.cumsum(), counts, strict=True):
        if count:
            own, material = np.s_[:, stop - count : stop], shape.material
            albedo[own], normals[own] = material.paint(points[own]), shape.normals(points[own])
            finish[own] = [[material.gloss], [material.roughness]]
    return albedo, normals, finish


def _shaded(
    points: np.ndarray,
    normals: np.ndarray,
    rays: np.ndarray,
    albedo: np.ndarray,
    finish: np.ndarray,
    lights: Sequence[Light],
) -> np.ndarray:
    """Lambert's diffuse term, and each lamp mirrored as a spherical Gaussian with Schlick's Fresnel factor."""
    gloss, roughness = finish
    facing = -_dot(rays, normals)
    mirrored = rays + 2 * facing * normals
    reflectance = gloss + np.minimum(4 * gloss, 1 - gloss) * np.square(np.square(1 - facing)) * (1 - facing)
    radiance = _AMBIENT * albedo
    for light in lights:
        lamp = light.lamp
        received = sum(shadow.light_on(points, normals) for shadow in light.shadows) / len(light.shadows)
        sharpness = 2 / (lamp.spread**2 + roughness**2)
        alignment = _dot(unit(np.array(lamp.towards, np.float32)), mirrored)
        # The floor keeps exp out of the denormal numbers, which are many times slower.
        highlight = sharpness * np.exp(np.maximum(sharpness * (alignment - 1), -30))
        radiance += _column(lamp.colour) * (received * (albedo + reflectance * highlight))
    return radiance


def _developed(camera: Camera, pixels: np.ndarray, radiance: np.ndarray) -> np.ndarray:
    """Average the samples that fell in each pixel. That is done after gamma, where pictures are composited too."""
    size = camera.height * camera.width
    covered = np.bincount(pixels, minlength=size)
    encoded = np.minimum(radiance, 1) ** (1 / _GAMMA)
    rgb = [np.bincount(pixels, channel, size) / np.maximum(covered, 1) for channel in encoded]
    rgba = np.stack([*rgb, covered / len(_ROTATED_GRID)], axis=-1)
    return np.rint(255 * rgba).astype(np.uint8).reshape(camera.height, camera.width, 4)


def _column(vector: ArrayLike) -> np.ndarray:
    return np.asarray(vector, np.float32)[:, None]


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("i...,i...->...", a, b)


def _turned(rotation: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Not `@`, because BLAS would start threads of its own beside the pool's."""
    return np.einsum("ij,j...->i...", rotation.astype(np.float32, order="C"), vectors)


def _normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(_dot(vectors, vectors))
