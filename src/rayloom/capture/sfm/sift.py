"""SIFT (Lowe 2004) with square-rooted descriptors (Arandjelović and Zisserman 2012), as operations on whole arrays.

Blurs and histograms are matrix products, which use any processor's vectors with nothing to compile, and release the
interpreter lock.

octave: float32 (6, height, width), a picture under ever wider Gaussians. Level 3 has twice the blur of level 0.
blobs: (n, 4) of x, y, level and the difference of Gaussians there, in an octave's pixels, whose centres are at halves.
"""

import math
from collections.abc import Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rayloom.base.threads import spans_up_to
from rayloom.capture.sfm.sampling import sampled, square

_LEVELS = 3
_SIGMA = 1.2  # Of level 0. Lowe's 1.6 needs nearly twice the pixels for blobs of the same size.
_OWN_SIGMA = 0.5  # What a sharp picture has already.
_BLOCK = 16  # The rows or columns that one matrix product blurs.
_SMALLEST_OCTAVE = 16
_EDGE_RATIO = 16  # Between a blob's two curvatures. A longer one would slide along its edge.
_AT_ONCE = 200  # Patches that stay in the cache.
_ANGLES = 36
_ANGLE_SIDE, _ANGLE_SPACING, _ANGLE_WINDOW = 9, 1.0, 1.6  # Samples, and two lengths in the blob's sigmas.
_PATCH_SIDE, _PATCH_SPACING, _CELL = 14, 1.1, 3.0  # The same.
_STRONGEST_BIN = 0.2


def sift(grey: np.ndarray, contrast: float, most: int) -> tuple[np.ndarray, np.ndarray]:
    """The positions (n, 2) and uint8 descriptors (n, 128) of a uint8 picture's blobs, the most prominent first."""
    octaves = list(_octaves(grey * np.float32(1 / 255)))
    found = [_blobs(octave, contrast) for octave in octaves]
    blobs, numbers = np.concatenate(found), np.repeat(range(len(found)), list(map(len, found)))
    # Large blobs survive a change of view best, and strong ones noise.
    best = np.argsort(-abs(blobs[:, 3]) * 2 ** (numbers + blobs[:, 2] / _LEVELS), kind="stable")[:most]
    blobs, numbers = blobs[best], numbers[best]
    levels, descriptors = np.rint(blobs[:, 2]).astype(int), np.empty((len(blobs), 128), np.uint8)
    for number, level in set(zip(numbers.tolist(), levels.tolist(), strict=True)):
        rows = np.flatnonzero((numbers == number) & (levels == level))
        for some in spans_up_to(len(rows), _AT_ONCE):
            descriptors[rows[some]] = _described(octaves[number][level], blobs[rows[some]])
    return (blobs[:, :2] - 0.5) * 2.0 ** numbers[:, None] + 0.5, descriptors


def _sigma(level: np.ndarray) -> np.ndarray:
    return _SIGMA * 2 ** (level / _LEVELS)


def _octaves(picture: np.ndarray) -> Iterator[np.ndarray]:
    steps = np.sqrt(np.diff(_sigma(np.arange(_LEVELS + 3)) ** 2, prepend=_OWN_SIGMA**2)).tolist()
    picture = _blurred(picture, steps[0])
    while True:
        octave = np.empty((_LEVELS + 3, *picture.shape), np.float32)
        octave[0] = picture
        for level in range(1, len(octave)):
            octave[level] = _blurred(octave[level - 1], steps[level])
        yield octave
        if min((picture := octave[_LEVELS, ::2, ::2]).shape) < _SMALLEST_OCTAVE:
            return


def _blurred(picture: np.ndarray, sigma: float) -> np.ndarray:
    band, (height, width) = _band(sigma), picture.shape
    radius = (len(band) - _BLOCK) // 2
    padded = np.pad(picture, [(radius, radius + -side % _BLOCK) for side in picture.shape], "edge")
    down = band.T @ sliding_window_view(padded, len(band), axis=0)[::_BLOCK].mT
    windows = sliding_window_view(down.reshape(-1, padded.shape[1])[:height], len(band), axis=1)[:, ::_BLOCK]
    across = np.empty((*windows.shape[:2], _BLOCK), np.float32)
    np.matmul(windows.swapaxes(0, 1), band, out=across.swapaxes(0, 1))
    return across.reshape(height, -1)[:, :width]


@cache
def _band(sigma: float) -> np.ndarray:
    """Each column is the Gaussian round one of a block's pixels."""
    radius = math.ceil(3.3 * sigma)
    offsets = np.arange(-radius, _BLOCK + radius)[:, None] - np.arange(_BLOCK)
    weights = np.exp(-0.5 * (offsets / sigma) ** 2) * (abs(offsets) <= radius)
    return (weights / weights.sum(0)).astype(np.float32)


def _blobs(octave: np.ndarray, contrast: float) -> np.ndarray:
    """Extrema of the difference of Gaussians, each moved to the vertex of the quadratic through its neighbours."""
    differences = np.diff(octave, axis=0)
    (_, height, width), values = differences.shape, differences.ravel()
    strides = np.array([1, width, width * height])
    index = _extrema_along_axes(values, strides)
    index = index[abs(values[index]) > 0.8 * contrast]  # The vertex is a little higher.
    places = np.array(np.unravel_index(index, differences.shape)[::-1])
    inside = (places[0] > 0) & (places[0] < width - 1) & (places[1] > 0) & (places[1] < height - 1)
    cube = values[index[inside] + ((np.indices((3, 3, 3)).T - 1) @ strides).T[..., None]]
    centre = cube[1, 1, 1]
    peaks = (centre >= cube.max((0, 1, 2))) & (centre > 0) | (centre <= cube.min((0, 1, 2))) & (centre < 0)
    offsets, heights, is_round = _vertices(cube[..., peaks])
    kept = is_round & (abs(offsets).max(0, initial=0) < 1) & (abs(heights) > contrast)
    return np.vstack([places[:, inside][:, peaks] + offsets + [[0.5], [0.5], [0]], heights]).T[kept]


def _extrema_along_axes(values: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """The flat indices, in all but the outer levels, of the values that lie above all six neighbours or below them."""
    level = strides[2]
    above = np.zeros(len(values) - 2 * level, np.int8)
    for stride in strides:
        rises = (values[level : stride - level or None] > values[level - stride : -level]).view(np.int8)
        above += rises[:-stride]
        above -= rises[stride:]
    return np.flatnonzero(abs(above) == 3) + level


def _vertices(cube: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of (3, 3, 3, n) values: the vertex's offset (3, n) from the middle, its value, and whether it is no ridge."""
    middle, slope, bend = np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])

    def derivative(*axes: int) -> np.ndarray:
        x, y, level = ((middle, slope, bend)[axes.count(axis)] for axis in range(3))
        return np.outer(np.outer(x, y), level).ravel() @ values

    values = cube.reshape(27, -1).astype(float)
    gradient = np.array([derivative(i) for i in range(3)])
    hessian = np.array([[derivative(i, j) for j in range(3)] for i in range(3)])
    adjugate = np.cross(hessian[[1, 2, 0]], hessian[[2, 0, 1]], axis=1)
    offsets = -(adjugate * gradient).sum(1) / ((adjugate[0] * hessian[0]).sum(0) + 1e-30)  # A plateau has no vertex.
    is_round = (hessian[0, 0] + hessian[1, 1]) ** 2 < (_EDGE_RATIO + 1) ** 2 / _EDGE_RATIO * adjugate[2, 2]
    return offsets, cube[1, 1, 1] + (gradient * offsets).sum(0) / 2, is_round


def _described(picture: np.ndarray, blobs: np.ndarray) -> np.ndarray:
    sigmas = _sigma(blobs[:, 2])
    angles = _main_angles(_gradients(picture, blobs, _ANGLE_SPACING * sigmas + 0j, _ANGLE_SIDE))
    gradients = _gradients(picture, blobs, _PATCH_SPACING * sigmas * np.exp(1j * angles), _PATCH_SIDE)
    # The lesser of a gradient's parts along a bin's two neighbours falls to zero as it turns towards either.
    parts = _compass() @ gradients.reshape(2, -1)
    votes = np.maximum(np.minimum(parts[:-2], parts[2:]), np.float32(0)).reshape(8 * len(blobs), -1)
    bins = (votes @ _cells()).reshape(8, len(blobs), 16).swapaxes(0, 1).reshape(len(blobs), 128)
    bins = np.minimum(bins, _STRONGEST_BIN * np.linalg.norm(bins, axis=1, keepdims=True))
    return np.rint(512 * np.sqrt(bins / (bins.sum(1, keepdims=True) + 1e-12))).clip(0, 255)  # A patch may be blank.


def _gradients(picture: np.ndarray, blobs: np.ndarray, steps: np.ndarray, side: int) -> np.ndarray:
    """(2, n, side²) on grids whose x axes are the complex `steps`. They are along the diagonals, and so turned by 45°.

    Each lies amid a sample and those to its right and below. The last row and column have none: `_window` drops them.
    """
    warps = np.array([[steps.real, -steps.imag, blobs[:, 0]], [steps.imag, steps.real, blobs[:, 1]]])
    values = sampled(picture, warps.transpose(2, 0, 1), _square(side)).ravel()
    gradients = np.zeros((2, len(values)), np.float32)
    np.subtract(values[side + 1 :], values[: -side - 1], out=gradients[0, : -side - 1])
    np.subtract(values[side:-1], values[1:-side], out=gradients[1, : -side - 1])
    return gradients.reshape(2, len(blobs), -1)


_square = cache(square)


def _main_angles(gradients: np.ndarray) -> np.ndarray:
    """The peak of each patch's histogram of directions, between its bins."""
    x, y = gradients
    weights = np.sqrt(x * x + y * y) * _window(_ANGLE_SIDE, _ANGLE_WINDOW / _ANGLE_SPACING)
    bins = (np.arctan2(y, x) * np.float32(_ANGLES / (2 * np.pi)) + _ANGLES / 2).astype(np.intp).clip(0, _ANGLES - 1)
    rows = np.arange(len(bins))
    counts = np.bincount((bins + _ANGLES * rows[:, None]).ravel(), weights.ravel(), _ANGLES * len(rows))
    smooth = counts.reshape(-1, _ANGLES) @ _smoothing()
    peak = smooth.argmax(1)
    before, at, after = (smooth[rows, (peak + step) % _ANGLES] for step in (-1, 0, 1))
    shift = (after - before) / (2 * (2 * at - before - after) + 1e-12)  # A blank patch has no peak.
    return (peak + shift + 0.5) * 2 * np.pi / _ANGLES - np.pi + np.pi / 4


@cache
def _smoothing() -> np.ndarray:
    angles = np.arange(_ANGLES) * 2 * np.pi / _ANGLES
    return np.exp(8 * (np.cos(angles - angles[:, None]) - 1))  # About 20 degrees wide.


@cache
def _window(side: int, sigma: float) -> np.ndarray:
    x, y = square(side)[:2] + 0.5
    return np.exp(-(x**2 + y**2) / (2 * sigma**2)) * (np.maximum(x, y) < side / 2)


@cache
def _cells() -> np.ndarray:
    """(samples, 16): each gradient's share in each of the descriptor's cells."""
    cell = _CELL / _PATCH_SPACING
    offsets = (square(_PATCH_SIDE)[:2, :, None] + 0.5) / cell - square(4)[:2, None]
    return np.maximum(1 - abs(offsets), 0).prod(0) * _window(_PATCH_SIDE, 2 * cell)[:, None]


@cache
def _compass() -> np.ndarray:
    """(10, 2): the directions of the eight bins, with the last before them and the first after."""
    angles = np.arange(-1, 9) * np.pi / 4
    return np.array([np.cos(angles), np.sin(angles)], np.float32).T
