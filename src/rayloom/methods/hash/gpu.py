"""The `hash` method on a GPU, where no step waits for the card.

A pre-pass renders each ray exactly, and counts its samples. Training then packs those samples into a batch whose
size was fixed beforehand, and queries the field again, with gradients and in mixed precision.
"""

from typing import Any

import torch

from rayloom.devices.tensors import Delayed
from rayloom.methods.hash.kernels.gpu import hash_pre_pass
from rayloom.methods.losses import huber_loss
from rayloom.methods.steps import Batch, Outcome
from rayloom.rendering.compositing import composite, per_ray
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import PrePass, counted, pre_pass
from rayloom.rendering.volume import Trace

_HEADROOM, _LEAST_ROOM = 1.125, 1024
_SIZES_AN_OCTAVE = 16  # PyTorch's allocator can reuse its blocks only if few sizes come up.


def render(method: Any, rays: Rays) -> Rendered:
    sums, disparity, _ = _pre_pass(method, rays)
    return method.shaded(rays, sums[:, 1:], sums[:, 0], disparity)


class Learner:
    def __init__(self) -> None:
        self._late = Delayed()

    def backward(self, method: Any, batch: Batch) -> Outcome:
        """Rays whose samples no longer fit are still rendered, but give only the shader a gradient."""
        rays, exact = batch.rays, _pre_pass(method, batch.rays)
        expected = round(self._late(exact.counts.float().mean(0, keepdim=True))[0] * len(rays.origins))
        samples = counted(rays, method.march_grid(), exact.counts, _room_for(expected))
        directions = rays.directions.index_select(0, samples.ray_indices)
        density, values = method.field(method.points_of(rays, samples), directions)
        weighty = composite(samples, density.detach(), values.detach()[:, :0])[0] > method.settings.negligible
        density, values = density.where(weighty, density.detach()), values.where(weighty[:, None], values.detach())
        weights, sums = composite(samples, density, values)
        sums = torch.cat([per_ray(samples, weights)[:, None], sums], 1)
        sums = exact.sums + (sums - sums.detach())  # The pre-pass's exact value, with this pass's gradient.
        rendered = method.shaded(rays, sums[:, 1:], sums[:, 0], exact.disparity)
        loss, outcome = huber_loss(method.settings, trace := Trace(rendered, samples, weights, density, rays), batch)
        (loss + method.penalty(trace)).backward()
        return outcome._replace(samples=expected)


def _pre_pass(method: Any, rays: Rays) -> PrePass:
    (inner, outer), window = method.decoder.weights, method.window
    field = method.grid.table, method.grid.levels, inner if window is None else inner * window[:, None], outer
    return pre_pass(hash_pre_pass(method.settings.width), field, rays, method.march_grid(), method.settings.cutoff)


def _room_for(samples: int) -> int:
    room = int(_HEADROOM * samples) + _LEAST_ROOM
    unit = 2 ** (room.bit_length() - 1) // _SIZES_AN_OCTAVE
    return -(-room // unit) * unit
