"""The outline of a subject that turns before a still background, from the photos, their cameras and the sparse points.

Each pixel gives odds of being the subject's, by the colours that either has about there and by the same pixel in other
photos. Those odds carve a visual hull, which no single photo can spoil, and its outlines give better colours in turn:
GrabCut's loop (Rother et al. 2004), with the hull in place of the graph cut.

pictures: uint8 (n, side, side, 3), squeezed to a square. odds: float32 (side, side), logarithmic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.spatial import KDTree

from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera
from rayloom.scenes.images import read_thumbnail

SIDE = 320
_MOST_VIEWS, _ROUNDS = 40, 3
_VOXELS = 80**3
_MARGIN = 0.25  # Of the points' extent. Plain parts of the subject have no points.
_LAYER = 0.02  # Of the same: how thick a table's points lie,
_CLUTTER = 0.04  # and how high the labels and rulers on it.
_FOOT = 2, 8  # The heights above a table, in layers, between which the subject's foot is taken.
_STANDS_OUT = 2  # A table has so many times the points of each layer above it.
_BARE = 0.05  # A table is plain if this share of the spots between its points has none near.
_PEERS, _PEER_ANGLE = 6, np.radians(40)
_CELLS, _LEVELS = 16, 16  # Of the histograms: along the picture, and along each channel.
_SURE = 6.0  # Nats. No pixel is surer than this.
_DISSENT = 0.12  # The share of the photos that may see background where the subject is.
_SMALLEST_PART = 0.05  # Of the largest one's volume.
_NOISE = 2.0  # Levels.


class _Labels(NamedTuple):
    """bool (n, side, side). Pixels may be in neither."""

    subject: np.ndarray
    background: np.ndarray


def read_squeezed(files: Sequence[Path], side: int = SIDE) -> np.ndarray:
    def read(file: Path) -> np.ndarray:
        picture = Image.fromarray(read_thumbnail(file, 2 * side).astype(np.uint8))
        return np.asarray(picture.resize((side, side), Image.Resampling.BILINEAR))

    return np.array(in_parallel(read, files))


def has_still_backdrop(pictures: np.ndarray, cameras: Sequence[Camera], points: np.ndarray) -> bool:
    """Whether what surrounds the points has shades of its own, and yet is the same from every side.

    This tells a turntable before a sheet of paper, in which no features are found.
    """
    around = _first_labels(cameras, _core(points), pictures.shape[1]).background
    if around.mean() < 0.25 or around[..., [0, -1]].mean() < 0.7:  # Under a blank sky, the ground reaches the sides.
        return False
    changes, contrasts = [], []
    for view, peers in enumerate(_peers(pictures, cameras, around)):
        if len(peers) and (both := around[view] & around[peers[0]]).any():
            own = pictures[view][both].astype(np.float32)
            changes.append(_spread(own - pictures[peers[0]][both]))
            contrasts.append(_spread(own))
    if not changes:
        return False
    change, contrast = np.median(changes), np.median(contrasts)
    return bool(change < 2 * _NOISE and contrast > 3 * max(change, 1))


def find_outlines(pictures: np.ndarray, cameras: Sequence[Camera], points: np.ndarray) -> list[np.ndarray]:
    """The odds for each picture, where +z is up. They cross zero at the outline, so they can be enlarged smoothly."""
    core, some = _core(points), slice(None, None, -(-len(cameras) // _MOST_VIEWS))
    floor = _table_top(points)
    core = core[core[:, 2] > floor + _CLUTTER * np.ptp(core, axis=0).max()]
    known, seeing = pictures[some], cameras[some]
    labels, grid = _first_labels(seeing, core, SIDE), _Grid.around(core, floor, seeing)
    peers = _peers(pictures, cameras, labels.background, some)
    repeated = _repeated(known, peers[some], labels.background)
    labels = _Labels(labels.subject, labels.background & repeated)
    for _ in range(_ROUNDS):
        hull = grid.carved(in_parallel(_odds_from(known, labels, pictures, peers), range(len(cameras))[some]))
        depths = np.array(in_parallel(partial(grid.depth_inside, hull), seeing))
        labels = _Labels(depths > 1.5, depths < -1)
    odds = _odds_from(known, labels, pictures, peers)

    def outline(view: int) -> np.ndarray:
        depth = grid.depth_inside(hull, cameras[view]) - 0.5  # The hull errs on the large side.
        return odds(view) + depth * abs(depth) * _SURE / 4

    return in_parallel(outline, range(len(cameras)))


def enlarged(odds: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """uint8 alpha."""
    return (np.asarray(Image.fromarray(odds).resize(size, Image.Resampling.BICUBIC)) > 0) * np.uint8(255)


def within(odds: Sequence[np.ndarray], cameras: Sequence[Camera], points: np.ndarray) -> np.ndarray:
    """Which points lie inside nearly all the outlines."""
    outside = [
        np.append(each, 0)[_pixels(camera, points, SIDE)] < 0 for each, camera in zip(odds, cameras, strict=True)
    ]
    return np.mean(outside, axis=0) < 0.25


def _core(points: np.ndarray) -> np.ndarray:
    """Without the strays that false matches leave."""
    gaps = KDTree(points).query(points, min(8, len(points)))[0][:, -1]
    return points[gaps <= 3 * np.median(gaps)]


def _table_top(points: np.ndarray) -> float:
    """The height just above a level layer of points that reaches out from under the subject, or else -inf.

    A plain table looks the same whether it turns or not, so it would get a ragged outline. It is cut away whole.
    A layer with points all over has a clear outline, and may be the subject's own base.
    """
    low, high = np.quantile(points, [0.01, 0.99], axis=0)
    heights, thickness = np.sort(points[:, 2]), _LAYER * (high - low).max()
    counts = np.searchsorted(heights, heights + thickness) - np.arange(len(heights))
    bottom = heights[(counts * (heights < low[2] + 0.25 * (high[2] - low[2]))).argmax()]
    above, (sole, ankle) = (points[:, 2] - bottom) / thickness, _FOOT
    layer, body = points[(above >= 0) & (above < 1)], points[above > sole]
    foot = points[(above > sole) & (above < ankle)]
    if min(len(layer), len(foot)) < 10 or len(body) < 0.1 * len(points):  # A flat subject is the layer itself.
        return -np.inf
    if len(layer) < _STANDS_OUT * len(foot) / (ankle - sole):  # The widest part of a round subject also reaches out.
        return -np.inf
    beyond = KDTree(foot[:, :2]).query(layer[:, :2])[0] > 3 * thickness
    between = (layer + layer[np.random.default_rng(0).permutation(len(layer))] * 2) / 3
    bare = KDTree(np.vstack([layer, foot])[:, :2]).query(between[:, :2])[0] > 2 * thickness
    return float(np.median(layer[:, 2]) + thickness / 2) if beyond.mean() > 0.3 and bare.mean() > _BARE else -np.inf


def _pixels(camera: Camera, points: np.ndarray, side: int) -> np.ndarray:
    """Flat indices into a squeezed picture, or its size for points that it does not see."""
    rotation, position = camera.world_from_camera[:3, :3].astype(np.float32), camera.position.astype(np.float32)
    x, y, z = rotation.T @ (points.astype(np.float32, copy=False) - position).T
    x, y = x / np.maximum(z, 1e-6), y / np.maximum(z, 1e-6)
    squares = np.minimum(x * x + y * y, (camera.width**2 + camera.height**2) / (2 * camera.fx) ** 2)  # No fold.
    radial = 1 + sum(term * squares**power for power, term in enumerate(camera.distortion[:2], start=1))
    u, v = (x * radial * camera.fx + camera.cx) / camera.width, (y * radial * camera.fy + camera.cy) / camera.height
    seen = (z > 0) & (u >= 0) & (u < 1) & (v >= 0) & (v < 1)
    return np.where(seen, np.floor(v * side) * side + np.floor(u * side), side * side).astype(np.int32)


def _splatted(camera: Camera, points: np.ndarray, side: int) -> np.ndarray:
    hit = np.zeros(side * side + 1, bool)
    hit[_pixels(camera, points, side)] = True
    return hit[:-1].reshape(side, side)


def _first_labels(cameras: Sequence[Camera], core: np.ndarray, side: int) -> _Labels:
    """The points are the subject's. What lies well away from the area that they span in a photo is not."""

    def spanned(axis: int) -> np.ndarray:
        return np.maximum.accumulate(hits, axis) & np.flip(np.maximum.accumulate(np.flip(hits, axis), axis), axis)

    hits = np.array([_splatted(camera, core, side) for camera in cameras])
    near = ndimage.maximum_filter(spanned(1) | spanned(2), side // 8, axes=(1, 2))
    return _Labels(hits, ~near)


def _peers(
    pictures: np.ndarray, cameras: Sequence[Camera], background: np.ndarray, some: slice = slice(None)
) -> list[np.ndarray]:
    """For each picture, those among `some` that show the subject from elsewhere before the most alike background."""
    step = max(1, pictures.shape[1] // 40)
    usual = background.mean(0)[::step, ::step] > 0.5
    rims, forwards = pictures[:, ::step, ::step][:, usual].astype(np.float32), np.array([c.forward for c in cameras])
    peers = []
    for rim, forward in zip(rims, forwards, strict=True):
        order = np.argsort(abs(rims[some] - rim).sum((1, 2)))
        peers.append(order[forwards[some][order] @ forward < np.cos(_PEER_ANGLE)][:_PEERS])
    return peers


def _repeated(pictures: np.ndarray, peers: Sequence[np.ndarray], background: np.ndarray) -> np.ndarray:
    """Where two peers have a picture's colour. Elsewhere, a part of the subject that has no points may be passing."""

    def repeated(view: int) -> np.ndarray:
        if len(peers[view]) < 2 or not background[view].any():
            return np.ones_like(background[view])
        red, green, blue = np.moveaxis(abs(pictures[peers[view]].astype(np.int16) - pictures[view]), -1, 0)
        second = np.sort(np.maximum(np.maximum(red, green), blue), axis=0)[1]
        return second <= 3 * max(_NOISE, np.median(second[background[view]]))

    return np.array(in_parallel(repeated, range(len(pictures))))


def _spread(colours: np.ndarray) -> float:
    return float(np.quantile(abs(colours - np.median(colours, axis=0)).max(1), 0.9))


def _bins(pictures: np.ndarray) -> np.ndarray:
    """Each pixel's place in a histogram of position and colour. Dark colours get finer bins."""
    red, green, blue = np.moveaxis((np.sqrt(np.arange(256) / 256) * _LEVELS).astype(np.int32)[pictures], -1, 0)
    cells = np.arange(SIDE, dtype=np.int32) * _CELLS // SIDE
    return (((cells[:, None] * _CELLS + cells) * _LEVELS + red) * _LEVELS + green) * _LEVELS + blue


def _densities(bins: np.ndarray) -> np.ndarray:
    """Of a colour at a place, per cubic level. Where few pixels are known, those further off have a say."""
    shape = (_CELLS, _CELLS, _LEVELS, _LEVELS, _LEVELS)
    counts = np.bincount(bins, minlength=np.prod(shape)).astype(np.float32).reshape(shape)
    counts = ndimage.gaussian_filter(counts, 0.5, axes=(2, 3, 4), truncate=2)
    near = ndimage.gaussian_filter(counts, 0.7, axes=(0, 1)) + 0.02 * counts.mean((0, 1))
    shares = near / np.maximum(near.sum((2, 3, 4), keepdims=True), 1e-9)
    widths = np.diff(np.linspace(0, 16, _LEVELS + 1, dtype=np.float32) ** 2)
    return (shares / (widths[:, None, None] * widths[:, None] * widths) + 1e-3 / 256**3).ravel()


def _odds_from(
    known: np.ndarray, labels: _Labels, pictures: np.ndarray, every_peer: Sequence[np.ndarray]
) -> Callable[[int], np.ndarray]:
    """A function of an index among all `pictures`. The labels and the peers are those of the `known` ones."""
    bins = _bins(known)
    of_subject, of_background = (_densities(bins[label]) for label in labels)
    planes = np.moveaxis(known, -1, 1).astype(np.int16)

    def odds(view: int) -> np.ndarray:
        picture, peers = pictures[view], every_peer[view]
        own, clear = _bins(picture), labels.background[peers]
        background = of_background[own]
        if clear.any():
            squares = np.square(planes[peers] - np.moveaxis(picture, -1, 0), dtype=np.float32).sum(1)
            variance = max(_NOISE**2, float(np.median(squares[clear][::7])) / 2)
            seen = clear.sum(0, dtype=np.float32)
            repeated = (np.exp(squares / (-2 * variance)) * clear).sum(0) / np.maximum(seen, 1)
            repeated /= np.float32((2 * np.pi * variance) ** 1.5)
            trust = 0.95 * np.minimum(seen, 1)  # The rest is for shadows, and for a camera that sways.
            background = trust * repeated + (1 - trust) * background
        return ndimage.gaussian_filter(np.log(of_subject[own] / background).clip(-_SURE, _SURE), 0.8)

    return odds


@dataclass(frozen=True)
class _Grid:
    """Voxels, and the pixels at which some cameras see them."""

    centres: np.ndarray  # (x, y, z, 3)
    spacing: float
    cameras: Sequence[Camera]
    pixels: list[np.ndarray]

    @classmethod
    def around(cls, points: np.ndarray, floor: float, cameras: Sequence[Camera]) -> "_Grid":
        margin = _MARGIN * np.ptp(points, axis=0).max()
        low, high = points.min(0) - margin, points.max(0) + margin
        low[2] = max(low[2], floor)
        spacing = float(np.cbrt(np.prod(high - low) / _VOXELS))
        axes = (np.arange(*ends, spacing, dtype=np.float32) for ends in zip(low, high, strict=True))
        centres = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        return cls(centres, spacing, cameras, in_parallel(lambda c: _pixels(c, centres.reshape(-1, 3), SIDE), cameras))

    def carved(self, odds: Sequence[np.ndarray]) -> np.ndarray:
        """The centres of the voxels that nearly all photos take for the subject's, without specks."""
        seen, against = np.zeros((2, len(self.pixels[0])), np.float32)
        for camera, pixels, values in zip(self.cameras, self.pixels, odds, strict=True):
            # A thin part may pass through a voxel and miss its centre.
            doubts = 1 / (1 + np.exp(ndimage.maximum_filter(values, max(1, round(self._footprint(camera))))))
            against += np.append(doubts, np.float32(0))[pixels]
            seen += pixels < SIDE * SIDE
        inside = (against < _DISSENT * seen) & (seen > 0.3 * len(odds))
        parts = ndimage.label(inside.reshape(self.centres.shape[:3]))[0]
        volumes = np.bincount(parts[parts > 0], minlength=1)
        return self.centres[(volumes > _SMALLEST_PART * volumes.max())[parts]]

    def depth_inside(self, hull: np.ndarray, camera: Camera) -> np.ndarray:
        """How many voxels each pixel lies inside the hull's outline. Outside, it is negative."""
        footprint = self._footprint(camera)
        reach = 2 * int(0.7 * footprint) + 3
        inside = ndimage.minimum_filter(ndimage.maximum_filter(_splatted(camera, hull, SIDE), reach), reach)
        if not inside.any():
            return np.full((SIDE, SIDE), -_SURE, np.float32)
        depths = ndimage.distance_transform_edt(inside) - ndimage.distance_transform_edt(~inside)
        return ndimage.gaussian_filter((depths / footprint).astype(np.float32), footprint / 2)

    def _footprint(self, camera: Camera) -> float:
        """A voxel's width in pixels."""
        distance = np.linalg.norm((self.centres[0, 0, 0] + self.centres[-1, -1, -1]) / 2 - camera.position)
        return float(self.spacing / distance * camera.fx / min(camera.width, camera.height) * SIDE)
