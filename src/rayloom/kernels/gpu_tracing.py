"""Marching on a GPU, with a thread for each ray.

A *pre-pass* follows its ray through a field of 8 channels until it is opaque. It leaves the composited channels, with
alpha in the first, and the number of samples that it took. That is a whole frame but for shading, and it tells
training which samples to evaluate with gradients, without synchronising with the host.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.kernels.compositing import absorb
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.items import PerItem, local, per_item
from rayloom.kernels.marching import MARCHER, MarchGrid, advance, coordinate, distance, launch, stay_in_grid, take

f32 = np.float32


@per_item
def take_samples(
    item: int,
    marchers: np.ndarray,
    march_grid: MarchGrid,
    rays: np.ndarray,
    most: int,
    starts: np.ndarray,
    columns: Any,
) -> None:
    """Pack the next samples of each of `rays` between its `starts`. With `most`, only count up to so many of them.

    The count goes to the end of the ray's span, to be summed. One kernel does both, so that both round alike.
    """
    ray, own = rays[item], local(1, MARCHER)
    own[0] = marchers[ray]
    if most:
        first, full = 0, most
    else:
        first, full = starts[item], starts[item + 1]
    stop = take(own[0], march_grid, ray, first, full, columns, most == 0)
    if most:
        starts[item + 1] = stop
    else:
        marchers[ray] = own[0]


def pre_pass_through(name: str, sample: Callable[..., Any]) -> PerItem:
    """`sample(field, march_grid, x, y, z, channels)` takes a place in cells, fills all but the first channel, and
    returns the optical depth of a step there."""

    def pre_pass(ray: int, field: Any, march_grid: MarchGrid, cutoff: Any, rays: Any, found: Any) -> None:
        (origins, directions, offsets), (sums, disparity, counts) = rays, found
        marcher, channels, totals = local(1, MARCHER)[0], local(CHANNELS, f32), local(CHANNELS, f32)
        for channel in range(CHANNELS):
            channels[channel], totals[channel] = f32(1), f32(0)
        transmittance, inverse_depth, count = f32(1), f32(0), 0
        launch(marcher, march_grid, origins[ray], directions[ray], offsets[ray])
        while transmittance > cutoff and _seek(marcher, march_grid):
            index = marcher.index - f32(1)
            x, y, z = coordinate(marcher, index, 0), coordinate(marcher, index, 1), coordinate(marcher, index, 2)
            weight, transmittance = absorb(transmittance, sample(field, march_grid, x, y, z, channels))
            for channel in range(CHANNELS):
                totals[channel] += weight * channels[channel]
            inverse_depth, count = inverse_depth + weight / distance(marcher, index), count + 1
        for channel in range(CHANNELS):
            sums[ray, channel] = totals[channel]
        disparity[ray], counts[ray] = inverse_depth, count

    pre_pass.__qualname__ = name
    return per_item(pre_pass)


@device
def _seek(marcher: Any, march_grid: MarchGrid) -> bool:
    """Go just past the next sample. In a loop of its own, so that a warp's threads all ask the field together."""
    while stay_in_grid(marcher, march_grid):
        if advance(marcher, march_grid.gaps):
            return True
    return False


@per_item
def expand_directions(ray: int, directions: np.ndarray, terms: np.ndarray) -> None:
    basis = harmonics(directions[ray, 0], directions[ray, 1], directions[ray, 2])
    for term in range(HARMONICS):
        terms[ray, term] = basis[term]
