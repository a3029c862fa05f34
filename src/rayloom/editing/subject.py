"""Finding what a capture is of."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.progress import progress_bar
from rayloom.editing.floors import Floor, find_floor, hull_of, squared
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rigs import Rig, frame_along
from rayloom.rendering.boxes import Box
from rayloom.rendering.model import Renderer
from rayloom.rendering.probes import DepthProbe, probe_depth

_FEWEST_POINTS = 20
_MARGIN, _HULL_MARGIN = 0.04, 0.025  # Of the subject's longest side.
_SPECK = 0.004  # A piece with less than this share of the largest one's points is a floater.
_STRAY = 2e-4  # The share of the points that may stick out of a side of its box.
# These four are shares of the cameras' distance from where their axes meet.
_REACH, _ATTENTION, _FLOOR, _GAP = 0.75, 0.3, 0.012, 0.025
_AGREED = 0.15  # The share of the views that must agree on a point, unless hardly any point has so many.
_AGREED_AT_FOOT = 1 / 3  # A true base lies open to more views, and a cloud of Gaussians beside it fools a few.
_MOST_BELOW = 0.08  # With more of a subject's points below it, a plane is a seat or a lid, not a floor.
_HIGHEST_CUT = 0.03  # Of an object's longest side: what it loses of its foot, at most, to be rid of a rough floor.
_SNAP = np.cos(np.radians(0.1))  # So near to up, a floor's normal is up.


class Subject(NamedTuple):
    tight: Box  # Round its surfaces. The last axis points up, and the others lie square with it.
    crops: tuple[Box, ...]  # What to keep of the model lies in all of these.
    is_scene: bool = False  # The cameras circle nothing, so it is all that lies near them.
    stands: bool = False  # On a floor, which was found.


def find_subject(
    renderer: Renderer, cameras: Sequence[Camera], within: Box | None = None, *, alone: bool = False
) -> Subject:
    """An object less its floaters; else what the cameras circle, less the floor; else the bulk of what they see.

    `within` a box, it is all that is there. If `alone`, its crops leave out what it stands on.
    """
    rig, space = Rig.of(cameras), renderer.space
    bounds = within or (Box.of(space) if space.kind == "object" else None)
    with progress_bar("Finding the subject") as report:
        seen = probe_depth(renderer, cameras, bounds, report=report)
    if len(seen.points) < _FEWEST_POINTS and within:
        raise NoSurfaceError(f"The model shows nothing solid in the box {within}. Choose another, with `rayloom view`.")
    if len(seen.points) < _FEWEST_POINTS:
        raise NoSurfaceError("The model shows nothing solid. Train it for longer.")
    if bounds:
        return _bounded(renderer, cameras, seen, bounds, alone)
    if space.kind == "unbounded" and (circled := _circled(renderer, cameras, seen, alone)):
        return circled
    if alone:
        raise RayloomError("The cameras circle nothing, so no object stands out. Crop to a box, with `rayloom view`.")
    bulk = seen.points[seen.depths < 2.5 * np.median(seen.depths)]
    return with_margin(Box.around(bulk, frame_along(space.up, rig.right.mean(0)), 0.01))._replace(is_scene=True)


def with_margin(tight: Box, below: float = 0) -> Subject:
    roomy = tight.grown(_MARGIN * max(tight.sides))
    return Subject(tight, (Box.around([*roomy.corners, tight.corners[0] - below * tight.axes[2]], tight.axes),))


def _bounded(renderer: Renderer, cameras: Sequence[Camera], seen: DepthProbe, bounds: Box, alone: bool) -> Subject:
    pieces, up, tolerance = _pieces(seen.points, bounds.diagonal / 64), renderer.space.up, bounds.diagonal / 128
    sizes = np.bincount(pieces)
    kept = sizes[pieces] >= _SPECK * sizes.max()
    points, floor = seen.points[kept], find_floor(seen.points[kept], up, tolerance)
    if floor and np.mean(floor.heights(points) < -3 * tolerance) < _MOST_BELOW:
        body = _body(points, np.exp(-4 * seen.off_centre[kept] ** 2), floor, tolerance, bounds.diagonal / 64)
        if body and _surrounds(floor, points, body, tolerance):
            if alone:
                return _standing(renderer, cameras, body, floor, tolerance, alone)
            up = up if floor.normal @ up > _SNAP else floor.normal
    axes = frame_along(up, bounds.axes[abs(bounds.axes @ up).argmin() if abs(bounds.axes[0] @ up) > 0.7 else 0])
    return with_margin(Box.around(points, squared(points, axes), _STRAY))


def _surrounds(floor: Floor, points: np.ndarray, body: Box, tolerance: float) -> bool:
    """Whether it reaches out on all four sides of what stands on it."""
    offsets = (points[abs(floor.heights(points)) < tolerance] - body.centre) @ body.axes[:2].T
    return bool((abs(np.quantile(offsets, [0.01, 0.99], 0)) > np.divide(body.sides[:2], 2) + tolerance).all())


def _circled(renderer: Renderer, cameras: Sequence[Camera], seen: DepthProbe, alone: bool) -> Subject | None:
    rig, up = Rig.of(cameras), renderer.space.up
    if (focus := rig.focus()) is None:
        return None
    distance = float(np.median(np.linalg.norm(rig.positions - focus, axis=1)))
    near = np.linalg.norm(seen.points - focus, axis=1) < _REACH * distance
    points, central = seen.points[near], seen.off_centre[near] < 0.35
    if central.sum() < _FEWEST_POINTS:
        return None
    # Gaussians draw a plain or glossy floor as a cloud, in which each view sees another depth.
    watched, agreed = seen.votes(points)
    kept = (watched >= 0.4 * np.median(watched[central])) & (agreed >= min(_AGREED, np.quantile(agreed[central], 0.95)))
    points, central, gap, tolerance = points[kept], central[kept], _GAP * distance, _FLOOR * distance
    attention = central * np.exp(-np.sum((points - focus) ** 2, axis=1) / (_ATTENTION * distance) ** 2)
    for is_lower, floor in enumerate(_floors(points, up, tolerance)):
        if body := _body(points, attention, floor, tolerance, gap):
            below = attention[floor.heights(points) < -3 * tolerance].sum() / attention.sum()
            # Below a glossy floor lies a reflection.
            if (below < _MOST_BELOW and not is_lower) or _surrounds(floor, points, body, tolerance):
                return _standing(renderer, cameras, body, floor, tolerance, alone)
    points = points[_looked_at(points, attention, gap)]
    return with_margin(Box.around(points, squared(points, frame_along(up)), 10 * _STRAY))


def _floors(points: np.ndarray, up: np.ndarray, tolerance: float) -> Iterator[Floor]:
    """The likeliest, and then the likeliest below it, since a lid may have more points than a plain floor."""
    if floor := find_floor(points, up, tolerance):
        yield floor
        lower = points[floor.heights(points) < -3 * tolerance]
        if len(lower) >= _MOST_BELOW * len(points) and (floor := find_floor(lower, up, tolerance)):
            yield floor


def _body(points: np.ndarray, attention: np.ndarray, floor: Floor, tolerance: float, gap: float) -> Box | None:
    """Roughly round what is looked at above the floor, unless that is the floor itself."""
    heights = floor.heights(points)
    raised = heights > 2 * tolerance
    if attention[raised].sum() <= 0.08 * attention.sum():
        return None
    # A plain or glossy floor comes out bumpy, so it is sought well above that.
    clear = heights > 0.25 * np.quantile(heights[raised], 0.9, weights=attention[raised], method="inverted_cdf")
    points = points[clear][_looked_at(points[clear], attention[clear], gap)]
    return Box.around(np.vstack([points, floor.under(points)]), squared(points, frame_along(floor.normal)), 5 * _STRAY)


def _standing(
    renderer: Renderer, cameras: Sequence[Camera], body: Box, floor: Floor, tolerance: float, alone: bool
) -> Subject:
    """A closer look at the body and the floor round it, which finds its foot."""
    size, up = max(body.sides), renderer.space.up
    with progress_bar("Finding its foot") as report:
        seen = probe_depth(renderer, cameras, body.grown(0.3 * size), views=24, side=160, report=report)
    own = body.grown(0.05 * size).holds(seen.points)
    beside = ~own
    beside[~own] = seen.votes(seen.points[~own])[1] >= _AGREED_AT_FOOT
    floor = floor.fitted(seen.points[beside], tolerance)
    floor = floor._replace(normal=up) if floor.normal @ up > _SNAP else floor
    floor = floor._replace(origin=floor.origin + floor.roughness * floor.normal)  # A model's errors mostly sink it.
    pixel, heights = float(np.median(seen.footprints)), floor.heights(seen.points)
    points = seen.points[(own | beside) & (heights > min(3 * floor.roughness + 2 * pixel, 0.25 * body.sides[2]))]
    upper = body.holds(points) & (floor.heights(points) > 0.25 * body.sides[2])
    points = points[_looked_at(points, upper, size / 50, least=_SPECK)]
    feet = floor.under(points[floor.heights(points) <= np.quantile(floor.heights(points), 0.1)])
    points = np.vstack([points, feet])
    tight = Box.around(points, squared(points, frame_along(floor.normal)), 2 * _STRAY)
    if not alone:
        return with_margin(tight, below=5 * tolerance)._replace(stands=True)
    first, *others = hull_of(points, tight.axes, _HULL_MARGIN * size, _STRAY)
    cut = min(floor.roughness + pixel / 2, _HIGHEST_CUT * size)
    corners = np.vstack([first.corners[1::2], floor.under(first.corners[1::2]) + cut * floor.normal])
    return Subject(tight, (Box.around(corners, tight.axes), *others), stands=True)


def _looked_at(points: np.ndarray, attention: np.ndarray, gap: float, least: float = 0.1) -> np.ndarray:
    """Which points belong to the pieces that get much of the attention."""
    pieces = _pieces(points, gap)
    votes = np.bincount(pieces, attention)
    return votes[pieces] >= least * votes.max()


def _pieces(points: np.ndarray, gap: float) -> np.ndarray:
    """A number for each point, shared by those that hang together. A point in a nearly empty cell stays alone."""
    cells = ((points - points.min(0)) / gap).astype(int)
    counts = np.zeros(cells.max(0) + 1, int)
    np.add.at(counts, tuple(cells.T), 1)
    crowded = counts > np.median(counts[tuple(cells.T)]) / 20
    pieces = ndimage.label(crowded, np.ones((3, 3, 3)))[0][tuple(cells.T)]
    return np.where(pieces > 0, pieces, pieces.max() + 1 + np.arange(len(points)))
