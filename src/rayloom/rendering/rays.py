"""What goes into a renderer, and what comes out. All of it is float32, in the field's frame."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.devices.tensors import CPU
from rayloom.geometry.space import Space
from rayloom.rendering.model import Renderer


class Rays(NamedTuple):
    """Rays in the field's frame."""

    origins: Tensor  # (n, 3)
    directions: Tensor  # (n, 3), of unit length
    offsets: Tensor  # (n,) in 0..1: where in its first step a ray takes its first sample
    windows: Tensor | None = None  # (n, 2): only what lies between these two distances is rendered
    photos: Tensor | None = None  # (n,) int64: in training, the number of the view that each ray came from

    def pick(self, which: slice | Tensor) -> "Rays":
        return self._replace(**{name: part[which] for name, part in self._asdict().items() if part is not None})

    def within(self, near: Tensor, far: Tensor) -> "Rays":
        """The same rays with their windows narrowed."""
        if self.windows is not None:
            near, far = near.maximum(self.windows[:, 0]), far.minimum(self.windows[:, 1])
        return self._replace(windows=torch.stack([near, far], 1))

    def generator(self) -> torch.Generator:
        """Seeded by these rays' random offsets. Threads that shared PyTorch's own would not repeat exactly."""
        return torch.Generator(self.offsets.device).manual_seed(int(self.offsets[0] * 2**24))

    def tensors(self) -> tuple[Tensor, ...]:
        """Origins, directions and offsets, as `kernels.marching.launch` takes them: a window is behind its origin."""
        starts = self.origins if self.windows is None else torch.cat([self.origins, self.windows], 1)
        return tuple(part.detach().float().contiguous() for part in (starts, *self[1:3]))

    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(part.numpy() for part in self.tensors())


class Rendered(NamedTuple):
    """What each ray shows, before a background is put behind it."""

    rgb: Tensor  # (n, 3), premultiplied by alpha
    alpha: Tensor  # (n,)
    disparity: Tensor  # (n,): the sum of weight / distance. Unlike a mean distance, a faint sky cannot swamp it.

    def over(self, backgrounds: Tensor) -> Tensor:
        return self.rgb + (1 - self.alpha[:, None]) * backgrounds


def device_of(renderer: Renderer) -> torch.device:
    """Where it wants its rays. That is the CPU, unless it has a `device`."""
    return getattr(renderer, "device", CPU)


@dataclass(frozen=True)
class Filter:
    """The base of renderers that work through another, in its space."""

    renderer: Renderer

    @property
    def space(self) -> Space:
        return self.renderer.space

    @property
    def rays_at_once(self) -> int:
        return self.renderer.rays_at_once

    @property
    def device(self) -> torch.device:
        return device_of(self.renderer)
