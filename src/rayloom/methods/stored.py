"""A volume with the folder and the record that it came from: what runs and baked folders share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import torch

from rayloom.devices.tensors import moved
from rayloom.geometry.space import Space
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.volume import Volume


class _Record(Protocol):
    space: Space
    capture: Capture


Record = TypeVar("Record", bound=_Record)
Module = TypeVar("Module", bound=Volume)


@dataclass(frozen=True, eq=False)
class StoredMethod(Generic[Record, Module]):
    folder: Path
    record: Record
    method: Module

    @property
    def space(self) -> Space:
        return self.record.space

    @property
    def capture(self) -> Capture:
        return self.record.capture

    @property
    def rays_at_once(self) -> int:
        return self.method.rays_at_once

    @property
    def device(self) -> torch.device:
        return self.method.device

    def render_rays(self, rays: Rays) -> Rendered:
        """The results lie where the rays do, wherever the method is."""
        return moved(self.method.render_rays(moved(rays, self.device)), rays.origins.device)
