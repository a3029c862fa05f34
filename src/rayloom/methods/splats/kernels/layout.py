"""How Gaussians lie in memory, and arithmetic on triples of vectors.

chunks: (count / 16, ROWS, 16). A *chunk* is 16 neighbouring Gaussians with a row for each parameter, so that a vector
holds one parameter of them all. A *splat* is a Gaussian as one camera sees it: 16 floats, which is one cache line.
A *tile* is 8x8 pixels, which are one vector too, and a *band* is a row of tiles.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel
from rayloom.kernels.simd import Vector, halves, join, load, on_stack, prefetch, rearranger, store
from rayloom.kernels.triples import dot

Triple = Any  # Three vectors, or three scalars.

LANES, TILE = 16, 8
BLOCK = 32  # Chunks that a thread takes together.

# A chunk's rows: the mean, the logarithms of the scales, the logit of opacity, a unit quaternion (w, x, y, z), and for
# each of 16 spherical harmonics its red, green and blue.
MEAN, SCALE, OPACITY, ROTATION, HARMONIC, ROWS = 0, 3, 6, 7, 11, 59

# A splat's columns. Its alpha at (U + x, V + y) is 2 ^ (XX x^2 + XY x y + YY y^2 + LOG_OPACITY), and its disparity
# there is DISPARITY + BY_X x + BY_Y y. PAIR is an int32: with a band's number added, it is the row of their gradient.
U, V, XX, XY, YY, LOG_OPACITY, RED, DISPARITY, BY_X, BY_Y, PAIR = 0, 1, 2, 3, 4, 5, 6, 9, 10, 11, 12

# The columns of that gradient: six moments of the gradient of alpha's logarithm, the gradient of colour, and the sums
# of blending weight and of weighted error.
M_1, M_X, M_Y, M_XX, M_XY, M_YY, D_RED, WEIGHT, ERROR = 0, 1, 2, 3, 4, 5, 6, 9, 10

FAINTEST = -8.0  # As in other renderers, an alpha below 2 ^ this, one 8-bit level, counts as 0.
LOG2_E = 1.44269504


class Viewport(NamedTuple):
    """How to project, besides the lens. Variances are in square pixels."""

    dilation: np.float32  # Added to every splat's variance, as in training.
    low_pass: np.float32  # Added too, but keeping each splat's total opacity: Mip-Splatting's filter (Yu et al. 2024).
    near: np.float32
    limit: np.float32  # A Gaussian whose centre is further off the axis than this tangent is left out.
    slack: np.float32  # How far from a pixel's centre a ray may pass.
    radial: bool  # Whether to sort by distance, which unlike depth is the same for all cameras at one point.
    harmonics: int  # How many are in use.
    dropout: np.float32  # The share of the Gaussians that is left out.


@device
def row(chunks: np.ndarray, chunk: int, number: int) -> Vector:
    return load(chunks, (chunk, number, 0), LANES)


@device
def rows(chunks: np.ndarray, chunk: int, first: int) -> Triple:
    return row(chunks, chunk, first), row(chunks, chunk, first + 1), row(chunks, chunk, first + 2)


@device
def prefetch_rows(chunks: np.ndarray, chunk: int, first: int, end: int) -> None:
    """A pass over the chunks waits for memory more than it computes. The chunk need not exist."""
    for number in range(first, end):
        prefetch(chunks, (chunk, number, 0))


@device
def times(a: Triple, b: Triple) -> Triple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@device
def plus(a: Triple, b: Triple) -> Triple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@device
def scaled(factor: Any, a: Triple) -> Triple:
    return factor * a[0], factor * a[1], factor * a[2]


@device
def mix(p: Any, a: Triple, q: Any, b: Triple) -> Triple:
    return plus(scaled(p, a), scaled(q, b))


@device
def along(axes: Any, a: Triple) -> Triple:
    return dot(axes[0], a), dot(axes[1], a), dot(axes[2], a)


@device
def combined(axes: Any, a: Triple) -> Triple:
    """The inverse of `along`."""
    return plus(mix(a[0], axes[0], a[1], axes[1]), scaled(a[2], axes[2]))


@device
def fourfold(vector: Vector) -> Vector:
    return join(join(vector, vector), join(vector, vector))


@device
def folded(tile: Vector) -> Vector:
    """The sum of a tile's four quarters, each of two rows."""
    low, high = halves(tile)
    left, right = halves(low + high)
    return left + right


_interleaved = rearranger(lane + half for lane in range(LANES) for half in (0, LANES))


@device
def transpose(matrix: np.ndarray) -> None:
    """In place, of 16x16 floats. Four perfect shuffles exchange a row's number with a column's."""
    other = on_stack(LANES, LANES, np.float32)
    for _ in range(2):
        _shuffle(matrix, other)
        _shuffle(other, matrix)


@device
def _shuffle(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(LANES // 2):
        store(target, (2 * i, 0), _interleaved(join(load(source, (i, 0), LANES), load(source, (i + 8, 0), LANES))))


@kernel
def reorder(chunks: np.ndarray, sources: np.ndarray, reordered: np.ndarray) -> None:
    """Gaussian number i of `reordered` becomes number `sources[i]` of `chunks`."""
    for chunk in range(len(reordered)):
        for lane in range(LANES):
            source = np.uint64(sources[chunk * LANES + lane])
            for number in range(chunks.shape[1]):
                reordered[chunk, number, lane] = chunks[source >> np.uint64(4), number, source & np.uint64(15)]
