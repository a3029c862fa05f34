"""Students: baked forms that are trained. Each learns from a teacher, which is any model, and from its photos."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from rayloom.baking.sightlines import Sightlines
from rayloom.baking.teachers import RenderSampler, Source
from rayloom.base.progress import progress_bar
from rayloom.geometry.space import Space
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.corrections.exposure import Exposure
from rayloom.methods.trainable import RayTrainable
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.volume import Volume
from rayloom.training.budget import Budget, Counters
from rayloom.training.loop import Trainer
from rayloom.training.metrics import psnr_of
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.weights import Arrays


@dataclass(frozen=True, eq=False)
class DistillationContext:
    """All that a student can learn from, and the budget for it."""

    source: Source
    budget: Budget
    seed: int
    spent: Counters  # By all stages so far.

    @property
    def teacher(self) -> Volume:
        return self.source.field

    @property
    def space(self) -> Space:
        return self.teacher.space

    @cached_property
    def sightlines(self) -> Sightlines:
        return Sightlines(self.source.cameras, self.space)

    @cached_property
    def occupied_grid(self) -> MarchGrid:
        """The teacher's occupied cells. Outside them it may never have been trained, so its answers mean nothing."""
        return self.teacher.occupied_grid()

    @torch.no_grad()
    def query(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's density (n,), and the colour (n, 3) that an opaque sample there shows along each direction."""
        density, values = self.teacher.viewed_field(points, directions)
        return density, self.teacher.shade(values, torch.ones_like(density), directions)

    def confine(self, occupancy: Occupancy) -> None:
        """Rule out the cells that overlap none of the teacher's."""
        possible, ratio = self.occupied_grid.gaps == 0, float(self.occupied_grid.resolution) / occupancy.resolution
        for axis, cells in enumerate(occupancy.shape):
            edges, last = np.arange(cells + 1) * ratio, possible.shape[axis]
            first, stop = (ends.astype(int).clip(0, last) for ends in (np.floor(edges[:-1]), np.ceil(edges[1:])))
            before = np.insert(possible.cumsum(axis, np.int16), 0, 0, axis)
            possible = before.take(stop, axis) > before.take(first, axis)
        occupancy.confine(possible)

    def train(self, stage: RayTrainable, share: float, title: str, most_rays: float = math.inf) -> None:
        """Spend a `share` of the budget in the training loop, on the photos or else on the teacher's renders."""
        seconds, steps, source = self.budget.seconds, self.budget.steps, self.source
        budget = Budget(seconds and share * seconds, steps and math.ceil(share * steps))
        if source.photos:
            sampler = RaySampler(source.photos, self.space, stage.settings.focus, source.backdrop)
            if self.space.kind != "object":
                stage.exposure_gains = Exposure(len(source.photos))
        else:
            sampler = RenderSampler(self.teacher, source.cameras, stage.settings.focus)
        trainer = Trainer(stage, sampler, self.seed + self.spent.steps, Counters())
        with torch.enable_grad(), progress_bar(title) as report:
            for step in trainer.run(budget):
                report(step.progress, f"{psnr_of(step.error):.1f} dB" if step.error > 0 else "")
                if trainer.counters.rays >= most_rays:
                    break
        trainer.release()
        self.spent.steps += trainer.counters.steps
        self.spent.seconds += trainer.counters.seconds


class Student(Volume):
    """What is stored of it is its settings and its `state_dict`. What trains it is no part of it, but a stage."""

    default_seconds: ClassVar[float] = 120

    @classmethod
    def taught(cls, context: DistillationContext, settings: Any) -> Self:
        """The whole bake."""
        raise NotImplementedError

    @classmethod
    def shaped_for(cls, space: Space, settings: Any, arrays: Arrays) -> Self:
        """A blank student into which stored `arrays` should fit. Their shapes and types are checked afterwards."""
        return cls(space, settings)

    def loaded(self) -> None:
        """Called once stored arrays are in place. Raise a `ValueError` if a kernel could not trust their values."""

    def facts(self) -> dict[str, int | float | str]:
        """For `info`."""
        return {}

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Files for other programs to go into its folder: their names, and what writes each."""
        return {}
