"""A method with the folder and the record that it came from: what runs and baked folders share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from rayloom.geometry.space import Space
from rayloom.methods.base import Method
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays, Rendered


class _Record(Protocol):
    space: Space
    capture: Capture


Record = TypeVar("Record", bound=_Record)
Module = TypeVar("Module", bound=Method)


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

    def render_rays(self, rays: Rays) -> Rendered:
        return self.method.render_rays(rays)
