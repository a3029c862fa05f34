"""One band's splats: sorted by depth, copied side by side, and listed in each tile that they reach.

Bands are sorted apart, so threads share all of the work, and a band's splats stay in its thread's cache.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, stage
from rayloom.kernels.simd import load, on_stack, prefetch, store, to_int32
from rayloom.methods.splats.kernels.layout import FAINTEST, LANES, LOG_OPACITY, TILE, XX, XY, YY, U, V, transpose
from rayloom.methods.splats.kernels.projection import KEY_BITS

_DIGIT_BITS = KEY_BITS // 2
_DIGITS = 2**_DIGIT_BITS
_USUAL_TILES = 3  # Most splats cross no more of a band.
_AHEAD = 32  # Splats that are being fetched.


class Bins(NamedTuple):
    """What projection leaves for the bands."""

    splats: np.ndarray  # (Gaussians, 16)
    entries: np.ndarray
    starts: np.ndarray  # (pieces, bands + 1): where each piece of the projection put its entries for each band.


class Band(NamedTuple):
    """A thread's workspace."""

    order: np.ndarray  # (2, splats) int64 entries: half sorted, and sorted.
    splats: np.ndarray  # (splats, 16), nearest first.
    gradients: np.ndarray  # (splats, 16)
    columns: np.ndarray  # (2, splats) int32: each one's first tile, and the one after its last.
    starts: np.ndarray  # (tiles + 1,): where each tile's members begin.
    members: np.ndarray  # uint32 numbers in `splats`.
    blended: np.ndarray  # (depth, 2, 64): alpha and weight of a tile's splats, for the backward pass...
    blended_members: np.ndarray  # ...and their numbers.


@device
def _digit(entry: Any, place: int) -> Any:
    return np.uint64((entry >> (32 + place * _DIGIT_BITS)) & (_DIGITS - 1))


@stage
def _sort(bins: Bins, number: int, order: np.ndarray) -> int:
    """A radix sort in two passes. Returns how many splats the band has."""
    places, count = on_stack(2, _DIGITS, np.uint32), 0
    places[:] = 0
    for starts in bins.starts:
        count += starts[number + 1] - starts[number]
        for entry in bins.entries[starts[number] : starts[number + 1]]:
            places[0, _digit(entry, 0)] += 1
            places[1, _digit(entry, 1)] += 1
    low = high = 0
    for digit in range(_DIGITS):
        places[0, digit], low = low, low + places[0, digit]
        places[1, digit], high = high, high + places[1, digit]
    for starts in bins.starts:
        for entry in bins.entries[starts[number] : starts[number + 1]]:
            order[0, places[0, _digit(entry, 0)]] = entry
            places[0, _digit(entry, 0)] += 1
    for entry in order[0, :count]:
        order[1, places[1, _digit(entry, 1)]] = entry
        places[1, _digit(entry, 1)] += 1
    return count


@device
def _find_columns(splats: np.ndarray, top: Any, slack: Any, band: Band, at: int) -> None:
    """The tiles that the ellipses of 16 transposed `splats` cross within the band: fewer than their boxes do."""
    u, v, room = load(splats, (U, 0), LANES), load(splats, (V, 0), LANES), load(splats, (LOG_OPACITY, 0), LANES)
    a, b, c = -load(splats, (XX, 0), LANES), -load(splats, (XY, 0), LANES), -load(splats, (YY, 0), LANES)
    low, high, room, roundness = (
        top + 0.5 - slack - v,
        top + (TILE - 0.5) + slack - v,
        room - FAINTEST,
        4 * a * c - b * b,
    )
    tip = b * np.sqrt(room / max(c * roundness, 1e-30))  # The ellipse's leftmost point is so far down.
    y, z = min(max(tip, low), high), min(max(-tip, low), high)
    left = u - (b * y + np.sqrt(max(4 * a * room - roundness * y * y, 0))) / (a + a)
    right = u - (b * z - np.sqrt(max(4 * a * room - roundness * z * z, 0))) / (a + a)
    tiles = len(band.starts) - 1
    first = min(max(np.floor((left + 0.5 - slack) / TILE), 0), tiles)
    store(band.columns, (0, at), to_int32(first))
    store(band.columns, (1, at), to_int32(min(max(np.floor((right - 0.5 + slack) / TILE) + 1, first), tiles)))


@device
def _list_member(band: Band, i: int, spare: int) -> None:
    """A loop of uneven length would be mispredicted, so the first turns always run, and idle ones write to `spare`."""
    starts, left, right = band.starts, i64(band.columns[0, i]), i64(band.columns[1, i])
    for turn in range(_USUAL_TILES):
        tile, inside = np.uint64(min(left + turn, len(starts) - 1)), left + turn < right
        starts[tile] -= inside
        band.members[np.uint64(starts[tile] if inside else spare)] = i
    for further in range(left + _USUAL_TILES, right):
        starts[np.uint64(further)] -= 1
        band.members[np.uint64(starts[np.uint64(further)])] = i


@stage
def fill_band(bins: Bins, number: int, slack: Any, band: Band) -> tuple[int, int, int]:
    """Returns the count of splats, the room that the tiles' members need to be listed, and the fullest tile's count."""
    count, starts, square = _sort(bins, number, band.order), band.starts, on_stack(LANES, LANES, np.float32)
    for at in range(0, count, LANES):
        for lane in range(LANES):
            prefetch(bins.splats, (np.uint32(band.order[1, min(at + lane + _AHEAD, count - 1)]), 0))
            values = load(bins.splats, (np.uint32(band.order[1, min(at + lane, count - 1)]), 0), LANES)
            store(band.splats, (at + lane, 0), values)
            store(square, (lane, 0), values)
        transpose(square)
        _find_columns(square, np.float32(TILE * number), slack, band, at)
    starts[:] = 0
    for i in range(count):
        starts[np.uint32(band.columns[0, i])] += 1
        starts[np.uint32(band.columns[1, i])] -= 1
    in_tile = end = fullest = 0
    for tile in range(len(starts)):  # From differences to counts to ends. Filling takes them down to the starts.
        in_tile += starts[tile]
        starts[tile], end, fullest = end + in_tile, end + in_tile, max(fullest, in_tile)
    if end < len(band.members):
        for i in range(count - 1, -1, -1):
            _list_member(band, i, end)
    return count, end + 1, fullest
