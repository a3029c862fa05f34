"""What a radiance field is."""

from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayloom.devices.tensors import CPU
from rayloom.geometry.space import Space

Preset = Callable[[Space], dict[str, Any]]  # The settings that a name stands for, in a scene of this kind.


class SceneModule(nn.Module):
    """A module that is built from a scene's space and from settings. Its subclasses combine by inheritance."""

    Settings: ClassVar[Any]
    presets: ClassVar[dict[str, Preset]] = {}

    def __init__(self, space: Space, settings: Any) -> None:
        super().__init__()
        self.space, self.settings = space, settings

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """The settings that should differ for this scene and for so many seconds of training on two cores."""
        return {}

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.buffers(), self.parameters())), CPU)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Also move the tensors that are plain attributes, which `to` would leave behind."""
        for attributes in map(vars, self.modules()):
            attributes |= {name: fn(value) for name, value in attributes.items() if isinstance(value, Tensor)}
        return super()._apply(fn, recurse)


class RadianceField(SceneModule):
    """Answers queries at points of the grid. Sampling, losses and schedules are other parts' concern."""

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Density (n,) and colour (n, 3) at `points` in the box from the origin to `space.extent`."""
        raise NotImplementedError(f"{type(self).__name__} must define field(points, directions).")

    def density(self, points: Tensor) -> Tensor:
        """Density (n,) alone."""
        return self.field(points, functional.pad(points.new_full((1, 1), -1), (2, 0)).expand_as(points))[0]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        """Each ray's premultiplied colour, given the weighted sums of what `field` returned."""
        return sums

    def set_frequency_window(self, opening: float) -> None:
        """Show only the coarsest detail at 0, and all of it at 1, as in BARF."""

    def step_length(self) -> float:
        """The length of ray that a sample stands for. It sets the density at which a sample is opaque."""
        return 1 / 256

    @torch.no_grad()
    def count_channels(self) -> int:
        """How many values `field` gives beside density: colour, and any features for `shade`."""
        return self.field(torch.zeros(1, 3), torch.eye(3)[:1])[1].shape[-1]
