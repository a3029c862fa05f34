"""Deferred shading (Hedman et al. 2021): a network adds each ray's view-dependent colour after compositing.

work: a workspace with `sums` (rays, 8), which are alpha, diffuse colour and four features, and with `shader`, the
values of the network's layers.
"""

from typing import Any

import numpy as np

from rayloom.base.jit import device, i64
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.kernels import network
from rayloom.kernels.compositing import huber_gradient
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.network import Matrices
from rayloom.kernels.simd import first, load, splat, store, total, with_first

f32 = np.float32


@device
def shade(work: Any, shader: Matrices, directions: np.ndarray, rgb: np.ndarray) -> None:
    inputs, residual = work.shader[0], work.shader[-1]
    for ray in range(len(rgb)):
        sums = load(work.sums, (ray, 0), CHANNELS)
        store(inputs, (ray, 0), 4 * sums - 2 * first(sums))  # Centred on zero, where a network learns best.
        basis = harmonics(directions[ray, 0], directions[ray, 1], directions[ray, 2])
        for term in range(HARMONICS):
            inputs[ray, CHANNELS + term] = basis[term]
    network.forward(shader, work.shader, i64(0), len(rgb))
    for ray in range(len(rgb)):
        for colour in range(3):
            rgb[ray, colour] = work.sums[ray, 1 + colour] + work.sums[ray, 0] * residual[ray, colour]


@device
def shade_backward(
    work: Any, transposed: Matrices, d_shader: Matrices, huber: Any, rgb: Any, targets: Any, backgrounds: Any
) -> None:
    """Lay `rgb` over the backgrounds, and take the Huber loss's gradient back to the composited channels."""
    residual = work.shader[-1]
    for ray in range(len(rgb)):
        alpha, d_alpha = work.sums[ray, 0], f32(0)
        store(work.sums, (ray, 0), splat(0, CHANNELS))
        for colour in range(3):
            rgb[ray, colour] += (f32(1) - alpha) * backgrounds[ray, colour]
            d_colour = huber_gradient(rgb[ray, colour] - targets[ray, colour], huber)
            d_alpha += d_colour * (residual[ray, colour] - backgrounds[ray, colour])
            work.sums[ray, 1 + colour], residual[ray, colour] = d_colour, d_colour * alpha
        work.sums[ray, 0] = d_alpha
        for unused in range(3, residual.shape[1]):
            residual[ray, unused] = 0
    network.backward(transposed, work.shader, d_shader, i64(0), len(rgb))
    for ray in range(len(rgb)):
        d_inputs = load(work.shader[0], (ray, 0), CHANNELS)
        d_sums = 4 * d_inputs - with_first(splat(0, CHANNELS), 2 * total(d_inputs))
        store(work.sums, (ray, 0), load(work.sums, (ray, 0), CHANNELS) + d_sums)
