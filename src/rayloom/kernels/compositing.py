"""Volume rendering: from the samples along a ray to their weights in its pixel.

optical_depth: a sample's density times the length of its step. transmittance: T in front of a sample.
weight: T (1 - exp(-optical_depth)). transmitted: T behind the sample. A ray ends once T is `cutoff` or less.
t: how far along its ray a sample lies. d_x: the gradient of the loss by x.
Samples are packed ray by ray, front to back: those of ray r are `starts[r]` to `starts[r + 1]`.
"""

import math
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.kernels.items import per_item

f32 = np.float32

HAZE = 0.15  # The sparsity loss is flat beyond this optical depth: penalising solid samples would widen surfaces.


@device
def absorb(transmittance: Any, optical_depth: Any) -> tuple[Any, Any]:
    """A sample's weight, and the transmittance behind it."""
    transmitted = transmittance * math.exp(-optical_depth)
    return transmittance - transmitted, transmitted


@device
def absorb_backward(transmitted: Any, weight: Any, d_weight: Any, behind: Any) -> tuple[Any, Any]:
    """The gradient of a sample's optical depth, taken back to front, and `behind` for the next sample.

    More density raises a sample's own weight and lowers those behind it. `behind` sums their weight * d_weight.
    """
    return transmitted * d_weight - behind, behind + weight * d_weight


@device
def separation(t: Any, alpha: Any, moment: Any, weight_behind: Any, moment_behind: Any) -> Any:
    """The sum of weight * |t - its t| over a ray's samples: half the gradient of mip-NeRF 360's distortion.

    `alpha` and `moment` sum weight and weight * t over the whole ray; the last two sum them behind this sample.
    """
    return t * (alpha - f32(2) * weight_behind) - (moment - f32(2) * moment_behind)


@device
def cauchy_gradient(optical_depth: Any, step: Any) -> Any:
    """The derivative by optical depth of SNeRG's sparsity loss, log(1 + 2 density^2)."""
    return (
        f32(4) * optical_depth / (step * step + f32(2) * optical_depth * optical_depth)
        if optical_depth < HAZE
        else f32(0)
    )


@device
def huber_gradient(error: Any, delta: Any) -> Any:
    """The derivative of the Huber loss, which is error^2 / 2 up to `delta` and linear beyond it."""
    return min(max(error, -delta), delta)


@per_item
def separations(ray: int, starts: np.ndarray, weights: np.ndarray, t: np.ndarray, result: np.ndarray) -> None:
    alpha = moment = weight_behind = moment_behind = f32(0)
    for sample in range(starts[ray], starts[ray + 1]):
        alpha += weights[sample]
        moment += weights[sample] * t[sample]
    for sample in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
        result[sample] = separation(t[sample], alpha, moment, weight_behind, moment_behind)
        weight_behind += weights[sample]
        moment_behind += weights[sample] * t[sample]


@per_item
def composite(
    ray: int,
    starts: np.ndarray,
    optical_depth: np.ndarray,
    values: np.ndarray,
    cutoff: float,
    weights: np.ndarray,
    transmitted: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill in `weights` and `transmitted`, and add the ray's weighted `values` to `sums`. All three begin as zeros."""
    transmittance = f32(1)
    for sample in range(starts[ray], starts[ray + 1]):
        if transmittance <= cutoff:
            break
        weight, transmittance = absorb(transmittance, optical_depth[sample])
        weights[sample], transmitted[sample] = weight, transmittance
        for channel in range(values.shape[1]):
            sums[ray, channel] += weight * values[sample, channel]


@per_item
def composite_backward(
    ray: int,
    starts: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    transmitted: np.ndarray,
    d_weights: np.ndarray,
    d_sums: np.ndarray,
    d_optical_depth: np.ndarray,
    d_values: np.ndarray,
) -> None:
    behind = f32(0)
    for sample in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
        d_weight = d_weights[sample]
        for channel in range(values.shape[1]):
            d_weight += d_sums[ray, channel] * values[sample, channel]
            d_values[sample, channel] = d_sums[ray, channel] * weights[sample]
        d_optical_depth[sample], behind = absorb_backward(transmitted[sample], weights[sample], d_weight, behind)


@per_item
def attenuate(
    item: int,
    rays: np.ndarray,
    starts: np.ndarray,
    optical_depth: np.ndarray,
    cutoff: float,
    most: int,
    transmittance: np.ndarray,
    counts: np.ndarray,
    ranks: np.ndarray,
    going: np.ndarray,
) -> None:
    """Carry the `transmittance` of one of `rays` through a round of at most `most` further samples.

    Those in front of the cutoff add to its count, and get their rank along the ray. The others get -1.
    """
    ray = rays[item]
    left, count = transmittance[ray], counts[ray]
    for sample in range(starts[item], starts[item + 1]):
        ranks[sample] = count if left > cutoff else -1
        count += left > cutoff
        left = absorb(left, optical_depth[sample])[1]
    transmittance[ray], counts[ray], going[item] = (
        left,
        count,
        left > cutoff and starts[item + 1] - starts[item] == most,
    )


@per_item
def line_up(sample: int, starts: np.ndarray, ray_indices: np.ndarray, ranks: np.ndarray, order: np.ndarray) -> None:
    """From samples in the order of their rounds to samples packed ray by ray."""
    if ranks[sample] >= 0:
        order[starts[ray_indices[sample]] + ranks[sample]] = sample
