"""From a file to a run of Gaussians, whose world is the file's frame.

On the way there is a *local* frame: +z is up, and half of the Gaussians lie within 1 of their densest place, 0.
"""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.exchange.cloud import DAMAGED, Cloud
from rayloom.exchange.exporting import UNDILATED
from rayloom.exchange.formats import reader_of
from rayloom.exchange.viewpoints import LENS, Probe, round_object, within_scene
from rayloom.geometry.cameras import Camera
from rayloom.geometry.planes import large_planes
from rayloom.geometry.rigs import frame_along
from rayloom.geometry.space import Space, similarity, transformed, triple
from rayloom.geometry.up import snapped
from rayloom.methods.registry import name_of
from rayloom.methods.splats.gaussians import CONSTANT, MEANS, morton_order, moved
from rayloom.methods.splats.kernels.layout import HARMONIC
from rayloom.methods.splats.method import Splats
from rayloom.rendering.model import Capture
from rayloom.scenes.reading import about
from rayloom.training.budget import Budget, Counters
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run

_MOST_FAULTY = 0.1  # The share of the Gaussians. Trainers leave a few with NaN, and damage leaves many.
_SAMPLE = 100_000
_LARGEST, _BRIGHTEST, _STEEPEST_LOGIT = 1e12, 1e3, 15
_FURTHEST, _THINNEST = 1e5, 1e-7  # In the local frame. Beyond them, float32 would fail the rasteriser.
_COMPACT = 4  # All but the strays of an object lie within this.
_STRAYS, _MARGIN = 0.002, 0.07
_MOST_TILT = np.cos(np.radians(45))
_FLOOR = 0.04  # Its thickness.
_ONE_SIDED = 3  # How many times as much stands on a floor as lies beneath, where a polished one has its reflections.
_SHELL = 0.22
_CORE, _NEAR = 1.6, 0.05  # As multiples of the cameras' distance.


def imported_run(path: Path, folder: Path, up: np.ndarray | None) -> Run:
    """`up` overrules the file."""
    table, points, local_from_world, focal = _localised(path, up)
    probe = Probe(_holding(table, Space.around((0, 0, 0), (1, 1, 1), 1), focal, _NEAR).render_camera, points)
    space, cameras, distance = _framed(probe, table)
    del probe
    table = moved(table, space.field_from_world)
    space = replace(space, field_from_world=space.field_from_world @ local_from_world)
    method = _holding(table, space, focal, _NEAR * distance)
    named = {f"view_{n:02}": camera.moved(np.linalg.inv(local_from_world)) for n, camera in enumerate(cameras)}
    record = RunRecord(
        method=name_of(Splats),
        settings=asdict(method.settings),
        seed=0,
        budget=Budget(steps=1),
        tally=Counters(),
        space=space,
        capture=Capture(train=named, test={}, made_up=True),
    )
    return Run(folder, record, method)


def _localised(path: Path, up: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """The table and a sample of solid centres, both in the local frame; `local_from_world`; and `Splats.focal`."""
    reader = reader_of(path)
    with about(path), np.errstate(all="ignore"):  # What overflows is left out.
        cloud = _sound(reader.read(path))
    solid = np.flatnonzero(cloud.logits >= min(-1, np.median(cloud.logits)))
    sample = np.random.default_rng(0).permutation(solid)[:_SAMPLE]
    points = cloud.means[sample].astype(float)
    centre, least = _densest(points), np.exp(np.median(cloud.log_scales[sample].max(1)), dtype=float)
    radius = max(np.median(np.linalg.norm(points - centre, axis=1)), least)
    if up is None:
        up = (
            np.array(cloud.up, float) if cloud.up else _levelled((points - centre) / radius, np.array(reader.UP, float))
        )
    local_from_world = similarity(1 / radius, centre, frame_along(up))
    table = replace(  # Centred in float64, since a scene may be geo-referenced.
        cloud,
        means=((cloud.means - centre) / radius).clip(-_FURTHEST, _FURTHEST),
        log_scales=(cloud.log_scales - np.log(radius)).clip(*np.log([_THINNEST, _FURTHEST])),
    ).table()
    focal = LENS.fx * (UNDILATED if cloud.antialiased else 1)
    del cloud
    table = moved(table[morton_order(table[:, MEANS])], similarity(1, 0, frame_along(up)))
    return table, transformed(local_from_world, points), local_from_world, focal


def _sound(cloud: Cloud) -> Cloud:
    """Without the Gaussians that cannot be drawn. An infinite logit and a scale of 0 are only extremes."""
    lengths = np.linalg.norm(cloud.quaternions, axis=1)
    good = (abs(cloud.means) < _LARGEST).all(1) & (abs(cloud.harmonics) < _BRIGHTEST).all((1, 2))
    good &= (cloud.log_scales < np.log(_LARGEST)).all(1) & ~np.isnan(cloud.logits) & (lengths > 0) & (lengths < np.inf)
    if (faulty := len(cloud) - good.sum()) > _MOST_FAULTY * len(cloud):
        raise RayloomError(f"{faulty:,} of its {len(cloud):,} Gaussians have numbers that make no sense. {DAMAGED}")
    if faulty:
        log.warning("Leaving out %d of the Gaussians, whose numbers make no sense.", faulty)
    return replace(
        cloud,
        means=cloud.means[good],
        log_scales=cloud.log_scales[good].clip(-np.log(_LARGEST)),
        logits=cloud.logits[good].clip(-_STEEPEST_LOGIT, _STEEPEST_LOGIT),
        quaternions=cloud.quaternions[good] / lengths[good, None],
        harmonics=cloud.harmonics[good],
    )


def _densest(points: np.ndarray) -> np.ndarray:
    """By mean shift, with a window that narrows to a fifth of the points."""
    centre = np.median(points, 0)
    for share in np.geomspace(0.8, 0.2, 12):
        distances = np.linalg.norm(points - centre, axis=1)
        centre = points[distances <= np.quantile(distances, share)].mean(0)
    return centre


def _levelled(points: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """The floor's normal, if there is one, or else the format's `usual` up.

    Many trainers keep COLMAP's frame, which leans as the first photo did, and many converters keep a PLY's axes in an
    SPZ, which is then upside down. So the floor may lean, and if all stands on one side of it, face down or along +z.
    """
    points = points[np.linalg.norm(points, axis=1) < _COMPACT]
    for normal, _ in large_planes(points, usual[None]):
        heights = points @ normal
        counts, edges = np.histogram(heights, np.arange(-_COMPACT, _COMPACT, _FLOOR))
        level = edges[counts.argmax()] + _FLOOR / 2
        above, below = np.sum(heights > level + 2 * _FLOOR), np.sum(heights < level - 2 * _FLOOR)
        normal = normal if above > below else -normal
        one_sided, upright = max(above, below) > _ONE_SIDED * min(above, below), normal @ usual
        if one_sided and (abs(upright) > _MOST_TILT or snapped(normal)[2] == 1):
            return snapped(normal)
        if abs(upright) > _MOST_TILT:
            return snapped(np.sign(upright) * normal)
    return usual


def _framed(probe: Probe, table: np.ndarray) -> tuple[Space, list[Camera], float]:
    """A space and cameras for the local frame, and their distance from what they face, in the field's units."""
    low, high = np.quantile(probe.points, [_STRAYS, 1 - _STRAYS], axis=0)
    middle, margin = (low + high) / 2, _MARGIN * max(*(high - low), 1)
    reach = np.quantile(np.linalg.norm(probe.points - middle, axis=1), 1 - _STRAYS) + margin
    if reach < _COMPACT and (cameras := round_object(probe, middle, reach)):
        distance = float(np.linalg.norm(cameras[0].position - middle))
        space = Space.around(low - margin, high + margin, distance / LENS.fx)
    else:
        cameras = within_scene(probe)
        distance = float(np.linalg.norm(cameras[0].position))
        scale = (1 - 2 * _SHELL) / (_CORE * distance)
        space = Space(
            "unbounded",
            similarity(scale, -0.5 / scale),
            (1, 1, 1),
            pixel_size=scale * distance / LENS.fx,
            near=scale * distance * _NEAR,
            background=triple((0.5 + CONSTANT * table[:, HARMONIC : HARMONIC + 3].mean(0, dtype=float)).clip(0, 1)),
            shell=_SHELL,
        )
    return space, cameras, space.scale * distance


def _holding(table: np.ndarray, space: Space, focal: float, near: float) -> Splats:
    method = Splats(space, Splats.Settings(gaussians=max(16, len(table))))
    method.take(table, focal, near)
    return method.eval()
