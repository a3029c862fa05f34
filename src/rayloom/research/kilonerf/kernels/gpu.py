"""KiloNeRF's networks on a GPU, for rendering. A thread takes one sample, so nothing has to be grouped.

The layout is that of `grouped.py`. Neighbouring samples mostly share a network, whose weights then stay in the cache.
"""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.kernels.items import local, per_item
from rayloom.research.kilonerf.kernels.grouped import AIR, HEADS, LEAST, TRUNK, UNIT, WIDTH, Networks

f32 = np.float32


@device
def _add_row(weights: np.ndarray, row: int, value: Any, sums: np.ndarray) -> None:
    for unit in range(WIDTH):
        sums[unit] += value * weights[row, unit]


@device
def _add_encoded(table: np.ndarray, vector: Any, weights: np.ndarray, first: int, stop: int, sums: np.ndarray) -> None:
    x, y, z = vector
    for at in range(stop - first):
        line = table[3, at] + x * table[0, at] + y * table[1, at] + z * table[2, at]
        wave = math.sin(f32(math.tau) * (line - np.floor(line + f32(0.5))))  # A GPU's quick sine holds for one turn.
        _add_row(weights, first + at, wave if table[4, at] else line, sums)


@device
def _head(weights: np.ndarray, heads: int, head: int, values: np.ndarray) -> Any:
    result = weights[heads + HEADS, head]
    for unit in range(WIDTH):
        result += values[unit] * weights[heads + head, unit]
    return result


@device
def _within(place: Any) -> Any:
    return f32(2) * (place - np.floor(place)) - f32(1)


@per_item
def ask_network(row: int, networks: Networks, points: np.ndarray, directions: np.ndarray, outputs: np.ndarray) -> None:
    """`outputs` (n, 4) get the logarithm of density, and colour before its sigmoid."""
    (width, height, depth), scale, edges = networks.numbers.shape, networks.resolution, networks.edges
    x, y, z = points[row, 0] * scale, points[row, 1] * scale, points[row, 2] * scale
    inside = f32(0) <= x < f32(width) and f32(0) <= y < f32(height) and f32(0) <= z < f32(depth)
    weights = networks.weights[networks.numbers[int(x), int(y), int(z)] if inside else AIR]
    values, sums, last = local(WIDTH, f32), local(WIDTH, f32), len(edges) - 2
    for layer in range(last + 1):
        first, stop = edges[layer], edges[layer + 1]
        for unit in range(WIDTH):
            sums[unit] = f32(0)
        if layer == 0:
            _add_encoded(networks.position, (_within(x), _within(y), _within(z)), weights, first, stop, sums)
        else:
            for unit in range(WIDTH):
                _add_row(weights, first + unit, values[unit], sums)
            if layer == last:
                along = directions[row, 0], directions[row, 1], directions[row, 2]
                _add_encoded(networks.direction, along, weights, first + WIDTH, stop, sums)
            else:
                _add_row(weights, first + WIDTH, f32(1), sums)
        for unit in range(WIDTH):
            values[unit] = sums[unit] if TRUNK <= layer < last else max(sums[unit], f32(0))
        if layer == TRUNK - 1:
            density = _head(weights, edges[-1], 0, values)
            outputs[row, 0] = math.log(max(UNIT * density, LEAST)) if networks.rectified else density
    for head in range(1, HEADS):
        outputs[row, head] = _head(weights, edges[-1], head, values)
