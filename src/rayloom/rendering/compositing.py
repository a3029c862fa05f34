"""From the samples along rays to one value for each ray, with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayloom.devices.launching import for_each
from rayloom.kernels import compositing
from rayloom.rendering.samplers import Samples


def composite(samples: Samples, density: Tensor, values: Tensor, cutoff: float = 0) -> tuple[Tensor, Tensor]:
    """Each sample's weight (n,), and each ray's weighted sum of `values` (rays, channels)."""
    return _Composite.apply((density * samples.lengths).float(), values.float(), samples.starts, float(cutoff))


def per_ray(samples: Samples, values: Tensor) -> Tensor:
    """Sum (n,) values over each ray."""
    return values.new_zeros(len(samples.starts) - 1).index_add(0, samples.ray_indices, values)


def distortion(samples: Samples, weights: Tensor) -> Tensor:
    """mip-NeRF 360's loss, summed over the rays: small when each ray's weight gathers in one place."""
    fixed, apart = weights.detach(), torch.zeros_like(weights)
    for_each(len(samples.starts) - 1, compositing.separations, samples.starts, fixed, samples.t, apart)
    return (2 * weights - fixed) @ apart  # The loss is quadratic: this has both its value and its gradient.


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, optical_depth: Tensor, values: Tensor, starts: Tensor, cutoff: float
    ) -> tuple[Tensor, Tensor]:
        values, sums = values.detach().contiguous(), values.new_zeros(len(starts) - 1, values.shape[1])
        weights, transmittance = values.new_zeros(len(values)), values.new_zeros(len(values))
        for_each(len(sums), compositing.composite, starts, optical_depth, values, cutoff, weights, transmittance, sums)
        ctx.saved = starts, values, weights.detach(), transmittance
        return weights, sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_weights: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor, None, None]:
        _, values, weights, _ = ctx.saved
        # Zeros, since some rows may belong to no ray.
        d_optical_depth, d_values = torch.zeros_like(weights), torch.zeros_like(values)
        for_each(len(d_sums), compositing.composite_backward, *ctx.saved, d_weights, d_sums, d_optical_depth, d_values)
        return d_optical_depth, d_values, None, None
