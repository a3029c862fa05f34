"""The steps from a model to a mesh, and how finely to take them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.memory import require_memory
from rayloom.base.progress import Report, progress_bar
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import transformed
from rayloom.meshing.atlas import lay_out
from rayloom.meshing.fusion import fuse
from rayloom.meshing.mesh import Mesh
from rayloom.meshing.refinement import refined
from rayloom.meshing.simplification import simplified
from rayloom.meshing.surface import Surface
from rayloom.meshing.survey import DepthView, Shot, survey, typical_haze
from rayloom.meshing.texture import fit_texture
from rayloom.rendering.boxes import Box, planes_of
from rayloom.rendering.model import Renderer
from rayloom.rendering.probes import facing, framed
from rayloom.scenes.scene import View

_PIXELS_A_VOXEL = 1.6  # Of the photos, along one side.
_TEXEL = 0.5  # In voxels: a pixel of the views' pictures.
# In the box, unless a resolution is asked for: at least the usual number, but in a hazy model as few as the fewest.
_FEWEST_VOXELS, _USUAL_VOXELS, _MOST_VOXELS = 64**3, 128**3, 340**3
_HAZY_VIEWS = 36  # Haze is slow to render, and has no crevices for more views to look into.
_GLANCES, _GLANCE_SIDE = 8, 48
_FEWEST_VIEWS, _MOST_VIEWS, _ALL_PIXELS, _LONGEST_SIDE = 32, 56, 11e6, 1536  # Of the depth maps.
_BYTES_A_VOXEL, _BYTES_A_PIXEL = 20, 100
_MARGIN = 0.04  # Round the subject, as a share of its longest side.
_BUMP = 0.25  # Of the subject's height.
_ON_A_WALL, _ANKLE = 0.05, 1.5  # In voxels.
_SPECK, _LOOSE = 0.002, 0.1  # A piece with less than this share of the largest one's faces is left out; of a solid.


@dataclass(frozen=True)
class Detail:
    faces: int
    resolution: int | None  # Voxels along the longest side.
    texture_size: int
    closed: bool = False

    def __post_init__(self) -> None:
        limits = {"faces": (100, 20_000_000), "resolution": (16, 2048), "texture_size": (64, 16384)}
        for name, (least, most) in limits.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise RayloomError(f"`{name}=` must be between {least:,} and {most:,}, not {value}.")


class Region(NamedTuple):
    subject: Box  # Tight round it. The last axis points up.
    crops: Sequence[Box]
    on_floor: bool = False


def extract_mesh(
    renderer: Renderer,
    cameras: Sequence[Camera],
    photos: Sequence[View] | None,
    region: Region,
    detail: Detail,
    *,
    soft: bool,
) -> Mesh:
    """The surfaces in a region that the capture's `cameras` can see.

    `photos` has a view for each of those. A `soft` model is one of Gaussians.
    """
    box = _bounds(region, cameras)
    nothing = NoSurfaceError(f"The model has no surface in the box {box}. Choose another, with `rayloom view`.")
    if not (chosen := facing(cameras, box, _MOST_VIEWS)):
        raise nothing
    pixel = float(np.median([max(math.dist(c.position, box.centre), box.diagonal / 4) / c.fx for c in chosen]))
    boxes = [box, *region.crops]
    glances = [view for camera in chosen[:_GLANCES] if (view := framed(camera, box, np.inf, _GLANCE_SIDE))]
    haze = typical_haze(renderer, glances, boxes, soft)
    voxel = max(box.sides) / detail.resolution if detail.resolution else _usual_voxel(box, pixel, haze)
    chosen = chosen[:_HAZY_VIEWS] if haze > 1.5 * voxel else chosen
    shots = _shots(chosen, dict(zip(cameras, photos or (), strict=False)), box, pixel / voxel)
    grid = box.grown(1.5 * voxel)
    sides, voxels_from_world = np.divide(grid.sides, voxel), grid.local_from_world(voxel)
    need = _BYTES_A_VOXEL * sides.prod() + _BYTES_A_PIXEL * sum(s.camera.width * s.camera.height for s in shots)
    require_memory("This mesh", need, f"Use a `resolution=` under {sides.max():.0f}.")
    with progress_bar("Meshing") as report:
        views = survey(renderer, shots, boxes, voxels_from_world, _between(report, 0, 0.4, "looking"), soft)
        planes = planes_of([each.moved(voxels_from_world) for each in boxes]).astype(np.float32)
        surface, hazes = fuse(views, sides, planes)
        if not len(surface.faces):
            raise nothing
        surface = _finished(surface, hazes, views, planes, detail, report, renderer.space.kind == "object")
        _stand(surface, *(transformed(voxels_from_world, each.corners[0])[2] for each in (box, region.subject)))
        if not len(surface.faces):
            raise nothing
        surface = surface.only(~_bumps(surface)) if region.on_floor else surface
        report(0.85, "texturing")
        atlas = lay_out(surface, _TEXEL, detail.texture_size)
        texture = fit_texture(surface, atlas, views)
    vertices = transformed(np.linalg.inv(voxels_from_world), surface.vertices)
    return Mesh(vertices, surface.faces, atlas.spots / np.array(atlas.size, np.float32), texture, renderer.space.up)


def _between(report: Report, start: float, end: float, title: str) -> Report:
    return lambda fraction, note="": report(start + (end - start) * fraction, title)


def _bounds(region: Region, cameras: Sequence[Camera]) -> Box:
    """What is seen only from above ends flat, at its lowest point in sight. Outlines alone would give it a keel."""
    tight, up = region.subject, region.subject.axes[2]
    box = tight.grown(_MARGIN * max(tight.sides))
    if all((camera.position - tight.corners[0]) @ up > 0 for camera in cameras):
        lift = (_MARGIN - 0.004) * max(tight.sides) * up
        box = Box.around([*box.corners[1::2], *(box.corners[::2] + lift)], box.axes)
    return reduce(lambda common, crop: common.overlap(crop) or common, region.crops, box)


def _usual_voxel(box: Box, pixel: float, haze: float) -> float:
    volume = np.prod(np.maximum(box.sides, max(box.sides) / 4))  # A flat box is no reason for tiny voxels.
    finest, usual, coarsest = np.cbrt(volume / np.array([_MOST_VOXELS, _USUAL_VOXELS, _FEWEST_VOXELS]))
    sharp = max(_PIXELS_A_VOXEL * pixel, finest)
    # Haze is noise to fine voxels. The photos still know the relief, so only a fog makes them much coarser.
    hazy = max(min(haze / 3, 1.9 * sharp), haze / 12)
    return float(max(min(sharp, usual), min(hazy, coarsest)))


def _shots(cameras: Sequence[Camera], photos: dict[Camera, View], box: Box, zoom: float) -> list[Shot]:
    shots = [Shot(c, view, photos.get(c)) for c in cameras if (view := framed(c, box, zoom, _LONGEST_SIDE))]
    affordable = np.searchsorted(np.cumsum([shot.camera.width * shot.camera.height for shot in shots]), _ALL_PIXELS)
    return shots[: max(_FEWEST_VIEWS, int(affordable))]


def _finished(
    surface: Surface,
    haze: np.ndarray,
    views: Sequence[DepthView],
    planes: np.ndarray,
    detail: Detail,
    report: Report,
    cut_out: bool,
) -> Surface:
    report(0.45, "refining")
    kept = surface.outer_skins() & surface.large_pieces(_LOOSE if detail.closed else _SPECK)
    surface, haze = surface.only(kept), haze[np.bincount(surface.faces[kept].ravel(), minlength=len(haze)) > 0]
    walled = np.logical_or.reduce([surface.vertices @ plane[:3] + plane[3] > -_ON_A_WALL for plane in planes])
    surface, seen = refined(surface, haze, walled, views, _between(report, 0.45, 0.75, "refining"), cut_out)
    for plane in planes:
        beyond = np.flatnonzero((heights := surface.vertices @ plane[:3] + plane[3]) > 0)
        surface.vertices[beyond] -= np.outer(heights[beyond], plane[:3])
    report(0.75, "simplifying")
    if detail.closed:
        return simplified(surface, np.ones(len(surface.faces), bool), detail.faces)[0]
    surface, wanted = simplified(surface, ~_guessed(surface, seen & ~walled, walled), detail.faces)
    return surface.only(wanted).only(surface.only(wanted).large_pieces(_SPECK))


def _stand(surface: Surface, cut: float, floor: float) -> None:
    """Lengthen a foot that was cut off just above its rough floor, so that it has its true height."""
    heights = surface.vertices[:, 2]
    heights -= max(cut - floor, 0) * (1 - (heights - cut) / _ANKLE).clip(0, 1)


def _bumps(surface: Surface) -> np.ndarray:
    """The faces of loose pieces that stay low beside the largest. A plain or glossy floor comes out with such bumps."""
    pieces, heights = surface.pieces(), surface.vertices[:, 2] - surface.vertices[:, 2].min()
    tops = np.zeros(pieces.max() + 1)
    np.maximum.at(tops, pieces, heights[surface.faces[:, 0]])
    return tops[pieces] < _BUMP * tops[np.bincount(pieces).argmax()]


def _guessed(surface: Surface, seen: np.ndarray, walled: np.ndarray) -> np.ndarray:
    """The faces on the crop's walls, and the unseen ones that lead there. Other gaps in what was seen stay filled."""
    for _ in range(2):  # So that no mere crack joins two patches.
        seen = (np.bincount(surface.faces[seen[surface.faces].any(1)].ravel(), minlength=len(seen)) > 0) & ~walled
    unseen = ~seen[surface.faces].any(1)
    patches = Surface(surface.vertices, faces := surface.faces[unseen]).pieces()
    unseen[unseen] = np.isin(patches, patches[walled[faces].any(1)])
    return unseen
