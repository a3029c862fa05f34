"""From the samples along rays to one value for each ray, with gradients."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayloom.base.threads import over_spans
from rayloom.kernels import compositing
from rayloom.rendering.samplers import Samples


def composite(samples: Samples, density: Tensor, values: Tensor, cutoff: float = 0) -> tuple[Tensor, Tensor]:
    """Each sample's weight (n,), and each ray's weighted sum of `values` (rays, channels)."""
    return _Composite.apply((density * samples.lengths).float(), values.float(), samples.starts.numpy(), cutoff)


def per_ray(samples: Samples, values: Tensor) -> Tensor:
    """Sum (n,) values over each ray."""
    return values.new_zeros(len(samples.starts) - 1).index_add(0, samples.owners, values)


def distortion(samples: Samples, weights: Tensor) -> Tensor:
    """mip-NeRF 360's loss, summed over the rays: small when each ray's weight gathers in one place."""
    fixed, apart = weights.detach(), torch.empty(len(weights))
    compositing.separations(samples.starts.numpy(), fixed.numpy(), samples.paths.numpy(), apart.numpy())
    return (2 * weights - fixed) @ apart  # The loss is quadratic: this has both its value and its gradient.


class _Composite(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, thickness: Tensor, values: Tensor, starts: np.ndarray, cutoff: float
    ) -> tuple[Tensor, Tensor]:
        thick, colours = _arrays(thickness, values)
        weights, passed = np.zeros_like(thick), np.zeros_like(thick)
        sums = np.zeros((len(starts) - 1, colours.shape[1]), np.float32)
        over_spans(
            lambda at: compositing.composite(
                starts[at.start :], thick, colours, float(cutoff), weights, passed, sums[at]
            ),
            len(sums),
        )
        ctx.saved = starts, colours, weights, passed
        return torch.from_numpy(weights), torch.from_numpy(sums)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *pulls: Tensor) -> tuple[Tensor, Tensor, None, None]:
        starts, colours, weights, passed = ctx.saved
        d_weights, d_sums = _arrays(*pulls)
        d_thickness, d_colours = np.empty_like(weights), np.empty_like(colours)
        over_spans(
            lambda at: compositing.composite_backward(
                starts[at.start :], colours, weights, passed, d_weights, d_sums[at], d_thickness, d_colours
            ),
            len(d_sums),
        )
        return torch.from_numpy(d_thickness), torch.from_numpy(d_colours), None, None


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
