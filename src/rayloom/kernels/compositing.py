"""Volume rendering: from the samples along a ray to the share that each has in its pixel.

thickness: a sample's density times the length of its step. light: the transmittance in front of a sample.
weight: the light that the sample absorbs. A ray ends once its light is `cutoff` or less.
Samples are packed ray by ray, front to back: those of ray r are `starts[r]` to `starts[r + 1]`.
"""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.kernels.items import per_item

f32 = np.float32

HAZE = 0.15  # The sparsity loss is flat beyond this thickness: pressing on solid samples makes surfaces thicker.


@device
def absorb(light: Any, thickness: Any) -> tuple[Any, Any]:
    """A sample's weight, and the light that passes it."""
    passed = light * math.exp(-thickness)
    return light - passed, passed


@device
def absorb_backward(passed: Any, weight: Any, d_weight: Any, behind: Any) -> tuple[Any, Any]:
    """The gradient of a sample's thickness, taken back to front, and `behind` for the next sample.

    Thickening a sample raises its own weight and dims all those behind it. `behind` sums their weight * d_weight.
    """
    return passed * d_weight - behind, behind + weight * d_weight


@device
def separation(path: Any, alpha: Any, moment: Any, weight_behind: Any, moment_behind: Any) -> Any:
    """The sum of weight * |path - its path| over a ray's samples: half the gradient of mip-NeRF 360's distortion.

    `alpha` and `moment` sum weight and weight * path over the whole ray; the last two sum them behind this sample.
    """
    return path * (alpha - f32(2) * weight_behind) - (moment - f32(2) * moment_behind)


@device
def cauchy_slope(thickness: Any, step: Any) -> Any:
    """The derivative by thickness of SNeRG's sparsity loss, log(1 + 2 density^2)."""
    return f32(4) * thickness / (step * step + f32(2) * thickness * thickness) if thickness < HAZE else f32(0)


@per_item
def separations(ray: int, starts: np.ndarray, weights: np.ndarray, paths: np.ndarray, result: np.ndarray) -> None:
    alpha = moment = weight_behind = moment_behind = f32(0)
    for sample in range(starts[ray], starts[ray + 1]):
        alpha += weights[sample]
        moment += weights[sample] * paths[sample]
    for sample in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
        result[sample] = separation(paths[sample], alpha, moment, weight_behind, moment_behind)
        weight_behind += weights[sample]
        moment_behind += weights[sample] * paths[sample]


@per_item
def composite(
    ray: int,
    starts: np.ndarray,
    thickness: np.ndarray,
    values: np.ndarray,
    cutoff: float,
    weights: np.ndarray,
    passed: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill in `weights` and `passed`, and add the ray's weighted `values` to `sums`. All three begin as zeros."""
    light = f32(1)
    for sample in range(starts[ray], starts[ray + 1]):
        if light <= cutoff:
            break
        weight, light = absorb(light, thickness[sample])
        weights[sample], passed[sample] = weight, light
        for channel in range(values.shape[1]):
            sums[ray, channel] += weight * values[sample, channel]


@per_item
def composite_backward(
    ray: int,
    starts: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    passed: np.ndarray,
    d_weights: np.ndarray,
    d_sums: np.ndarray,
    d_thickness: np.ndarray,
    d_values: np.ndarray,
) -> None:
    behind = f32(0)
    for sample in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
        d_weight = d_weights[sample]
        for channel in range(values.shape[1]):
            d_weight += d_sums[ray, channel] * values[sample, channel]
            d_values[sample, channel] = d_sums[ray, channel] * weights[sample]
        d_thickness[sample], behind = absorb_backward(passed[sample], weights[sample], d_weight, behind)


@per_item
def dim(
    item: int,
    rays: np.ndarray,
    starts: np.ndarray,
    thickness: np.ndarray,
    cutoff: float,
    most: int,
    light: np.ndarray,
    counts: np.ndarray,
    ranks: np.ndarray,
    going: np.ndarray,
) -> None:
    """Carry the `light` of one of `rays` through a round of at most `most` further samples.

    Those that it reaches add to its count, and get their rank along the ray. The others get -1.
    """
    ray = rays[item]
    left, count = light[ray], counts[ray]
    for sample in range(starts[item], starts[item + 1]):
        ranks[sample] = count if left > cutoff else -1
        count += left > cutoff
        left = absorb(left, thickness[sample])[1]
    light[ray], counts[ray], going[item] = left, count, left > cutoff and starts[item + 1] - starts[item] == most


@per_item
def line_up(sample: int, starts: np.ndarray, owners: np.ndarray, ranks: np.ndarray, order: np.ndarray) -> None:
    """From samples in the order of their rounds to samples packed ray by ray."""
    if ranks[sample] >= 0:
        order[starts[owners[sample]] + ranks[sample]] = sample
