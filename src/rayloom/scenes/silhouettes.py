"""The visual hull: where the photos' silhouettes allow an object to be."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.threads import in_parallel, spans, thread_count
from rayloom.geometry.space import Space, Triple, triple
from rayloom.kernels.occupancy import chessboard_distance
from rayloom.kernels.pixels import MASKED, TILE, carve, rays_through
from rayloom.scenes.photos import Photos

Box = tuple[np.ndarray, np.ndarray]  # Its lowest corner and its highest.

_MOST_VIEWS = 128  # More silhouettes would hardly tighten the hull.
_FAINT = 2  # Alpha up to this counts as transparent: it may be a rounding error.
_LEAST_CLEAR = 0.05  # Of all tiles. Undistorting a photo leaves less than this transparent.
_BACKDROP_TOLERANCE = 6
_SEARCH_CELLS = 48
_ROUGH_MARGIN = 1.1


@dataclass(frozen=True, eq=False)
class Silhouettes:
    photos: Photos
    foreground: np.ndarray  # For each tile, whether the object covers any of it.
    backdrop: Triple | None = None  # The plain colour that outlines the scene, if alpha does not.

    @classmethod
    def find(cls, photos: Photos) -> "Silhouettes | None":
        """The outlines of an object that is cut out, or stands before one plain colour. None for other photos."""
        outlines = cls._by_rims(photos)
        if outlines is None:
            return None
        # Ground under a blank sky fills a whole edge of most photos, and goes on beyond any box.
        filled = [any(map(outlines._fills, _edges(photos.image(view)))) for view in _some(len(photos), 32)]
        return outlines if np.mean(filled) < 0.6 else None

    @classmethod
    def _by_rims(cls, photos: Photos) -> "Silhouettes | None":
        rims = np.concatenate([_rim(photos.image(view)) for view in _some(len(photos), 32)], axis=1).astype(int)
        usable = (rims != MASKED).any(2)
        clear = photos.highest[:, 3] <= _FAINT
        if np.mean(clear & ~photos.masked) > _LEAST_CLEAR and np.mean(usable & (rims[..., 3] <= _FAINT)) > 0.02:
            return cls(photos, ~clear & ~photos.masked)
        if not usable.any() or photos.cameras[0].projection == "fisheye":  # An image circle is no outline.
            return None
        colour = np.median(rims[usable][:, :3], 0)
        plain = (abs(rims[..., :3] - colour).max(2) <= _BACKDROP_TOLERANCE / 2) & (rims[..., 3] == 255)
        if plain.mean() < 0.7 or np.sort(plain.mean(1))[1] < 0.5:  # One side may hold a stand. Black bars leave two.
            return None
        differs = np.maximum(photos.highest[:, :3] - colour, colour - photos.lowest[:, :3]).max(1) > _BACKDROP_TOLERANCE
        return cls(photos, differs & ~photos.masked, triple(colour / 255))

    def _fills(self, pixels: np.ndarray) -> bool:
        plain = abs(pixels[:, :3] - 255 * np.array(self.backdrop or -1.0)).max(1) <= _BACKDROP_TOLERANCE
        return bool(np.mean((pixels[:, 3] > _FAINT) & ~plain) > 0.95)

    def bounds(self, local_from_world: np.ndarray) -> Box:
        """The box round the object, in a frame where it lies within 1 of the origin."""
        lenses, box = self.photos.lenses(local_from_world), (np.full(3, -1.0), np.full(3, 1.0))
        rays = self._foreground_rays(lenses)
        for _ in range(3):  # Each pass has finer cells than the last.
            box = self._tightened(box, lenses, rays)
        margin = (0.1 if self.backdrop else 0.01) * (box[1] - box[0]).max()  # Parts may have the backdrop's colour.
        return box[0] - margin, box[1] + margin

    def rough_bounds(self, local_from_world: np.ndarray) -> Box:
        """A cube about the origin that nearly every ray through an outline meets, however wrong the poses are."""
        origins, directions = self._foreground_rays(self.photos.lenses(local_from_world))
        reach = _ROUGH_MARGIN * np.quantile(np.linalg.norm(np.cross(origins, directions), axis=1), 0.995)
        return np.full(3, -reach), np.full(3, reach)

    def sweep(self, local_from_world: np.ndarray) -> Box:
        """The cube round an object that moves, which has no visual hull: each photo shows another instant."""
        origins, directions = self._foreground_rays(self.photos.lenses(local_from_world))
        centre = np.zeros(3)
        for _ in range(4):
            closest = origins + directions * ((centre - origins) * directions).sum(1, keepdims=True)
            centre = (closest.min(0) + closest.max(0)) / 2
        radius = 1.05 * np.linalg.norm(closest - centre, axis=1).max()
        return centre - radius, centre + radius

    def view_counts(self, lenses: np.ndarray, points: np.ndarray, radius: float) -> np.ndarray:
        """How many photos (of a subset) see a ball at each point, or 0 if it lies outside a few silhouettes."""
        views = _some(len(lenses), _MOST_VIEWS)
        fewest = 1 if len(views) < 8 else 2  # One bad outline must not cut a hole.
        veto = max(fewest, round(len(views) * (0.1 if self.backdrop else 0.03)))
        return _carved(lenses[views], self.photos.album.first_tile[views], self._clearance, points, radius, 0, veto, -1)

    @cached_property
    def _clearance(self) -> np.ndarray:
        clearance, possible = np.zeros(len(self.foreground), np.uint8), self.foreground | self.photos.masked
        for view in _some(len(self.photos), _MOST_VIEWS):
            self.photos.tiles_of(view, clearance)[:] = chessboard_distance(self.photos.tiles_of(view, possible))
        return clearance

    def _tightened(self, box: Box, lenses: np.ndarray, rays: tuple[np.ndarray, np.ndarray]) -> Box:
        """The box round the hull, without parts that few photos see and so hardly carve, unless it needs them.

        It needs them if rays through the silhouettes would otherwise miss it.
        """
        cell = (box[1] - box[0]) / _SEARCH_CELLS
        points = box[0] + (np.indices((_SEARCH_CELLS,) * 3).reshape(3, -1).T + 0.5) * cell
        seen = self.view_counts(lenses, points, float(np.linalg.norm(cell)) / 2)
        if not seen.any():
            raise RayloomError("The photos' outlines share no point in space. Check that the poses belong to them.")
        kept = (points[seen >= max(1, share * seen.max())] for share in (0.9, 0.7, 0.5, 0.3, 0.15, 0))
        boxes = [(inside.min(0) - cell / 2, inside.max(0) + cell / 2) for inside in kept]
        hits = [_hit_share(candidate, *rays) for candidate in boxes]
        first = next(index for index, share in enumerate(hits) if share >= hits[-1] - 1e-3)
        return boxes[min(first + 1, len(boxes) - 1)]

    def _foreground_rays(self, lenses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Origins and directions through a subset of the foreground tiles."""
        tiles, first_tile = np.flatnonzero(self.foreground), self.photos.album.first_tile
        if not len(tiles):
            raise RayloomError("Every training image is blank, or masked wherever it is not. Check the files.")
        tiles = tiles[_some(len(tiles), 20_000)]
        views = np.searchsorted(first_tile, tiles, "right") - 1
        rows, columns = np.divmod(tiles - first_tile[views], -(-lenses["width"][views] // TILE))
        directions = np.empty((len(tiles), 3), np.float32)
        rays_through(lenses, views, ((np.column_stack([columns, rows]) + 0.5) * TILE).astype(np.float32), directions)
        return lenses["position"][views], directions


def possible_cells(photos: Photos, outlines: Silhouettes | None, space: Space, cells: int) -> np.ndarray:
    """Which cells of `space.grid(cells)` could hold something: those that two photos see, and no outline rules out."""
    shape, resolution = space.grid(cells)
    lenses, half = photos.lenses(space.field_from_world), [-(-side // 2) for side in shape]
    corner = np.array(space.extent) * 0.9999
    points = space.from_grid(np.minimum((np.indices(half).reshape(3, -1).T + 0.5) * 2 / resolution, corner))
    if outlines and not outlines.backdrop and space.kind == "object":
        possible = outlines.view_counts(lenses, points, 3**0.5 / resolution).reshape(half) > 0
    else:
        anything = np.zeros(len(photos.lowest), np.uint8)
        seen = _carved(lenses, photos.album.first_tile, anything, points, 0, 0.7 * space.near, -1, 2).reshape(half)
        possible = chessboard_distance(seen >= min(2, max(1, seen.max()))) <= 1  # A cell is wider than its centre.
    return possible.repeat(2, 0).repeat(2, 1).repeat(2, 2)[: shape[0], : shape[1], : shape[2]]


def _carved(
    lenses: np.ndarray,
    first_tile: np.ndarray,
    clearance: np.ndarray,
    points: np.ndarray,
    radius: float,
    near: float,
    *limits: int,
) -> np.ndarray:
    seen, real = np.zeros(len(points), np.int32), np.isfinite(points[:, 0])
    places, counts = points[real].astype(np.float32), seen[real]
    in_parallel(
        lambda at: carve(
            lenses, first_tile, clearance, places[at], np.float32(radius), np.float32(near), *limits, counts[at]
        ),
        spans(len(places), 8 * thread_count()),
    )
    seen[real] = counts
    return seen


def _hit_share(box: Box, origins: np.ndarray, directions: np.ndarray) -> float:
    with np.errstate(divide="ignore", invalid="ignore"):
        low, high = (box[0] - origins) / directions, (box[1] - origins) / directions
    return float(np.mean(np.minimum(low, high).max(1) < np.maximum(low, high).min(1)))


def _edges(image: np.ndarray) -> tuple[np.ndarray, ...]:
    return image[0], image[-1], image[:, 0], image[:, -1]


def _rim(image: np.ndarray) -> np.ndarray:
    """(4, 16, 4): pixels from the middle third of each edge."""
    middle = np.linspace(1 / 3, 2 / 3, 16)
    return np.array([edge[(middle * len(edge)).astype(int)] for edge in _edges(image)])


def _some(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)
