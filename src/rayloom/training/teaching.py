"""Training a field with Gaussians as its teacher.

From few photos, a hash table learns each photo's pixels at depths that suit no other view. Gaussians are too few for
that, and are better between the cameras. So the field pauses once it has found the surfaces, Gaussians train on those,
and the field goes on with their pseudo-views beside its photos.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rayloom.base.jit import working_seconds
from rayloom.devices.tensors import CPU
from rayloom.methods.splats.method import Splats
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, Step
from rayloom.training.loop import Trainer
from rayloom.training.pseudo_views import PseudoViews
from rayloom.training.ranks import Ranks
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.runs import Run
from rayloom.training.splats.loop import PhotoTrainer
from rayloom.training.splats.starting import seeded_run
from rayloom.training.starting import Plan

_EARLIEST, _LATEST = 0.05, 0.5  # The progress between which a teacher may begin. One that was stopped begins anew.


class TaughtTrainer(Trainer):
    """Gaussians train in one process on a CPU. Several ranks use pseudo-views that exist, and a GPU only keeps them."""

    def __init__(self, run: Run, photos: Photos, sampler: RaySampler, ranks: Ranks) -> None:
        method: Any = run.method
        super().__init__(method, sampler, run.record.seed, run.record.tally, ranks)
        self._run, self._photos, self._is_taught = run, photos, np.zeros(1, bool)
        self._views = PseudoViews(photos.cameras, run.space, run.record.backdrop, self.seed)

    def run(self, budget: Budget) -> Iterator[Step]:
        if not self._is_taught and self.method.device == CPU and self.ranks.count == 1:
            steps = super().run(budget)
            while budget.progress(self.counters) < _EARLIEST:
                yield next(steps)
            if budget.progress(self.counters) < _LATEST:
                yield from self._teach(budget)
        yield from super().run(budget)

    def _teach(self, budget: Budget) -> Iterator[Step]:
        """The teacher's steps spend the run's seconds, and let its caller save, show or stop it as its own do."""
        run, began = self._run, self.counters.seconds
        plan = Plan(Splats, {}, budget.share(self.method.settings.teacher), self.seed)
        run.method.eval()  # As it is after a resume, without the haste of its last step.
        teacher = seeded_run(run.folder, run, run.capture, self._photos, plan, run.record.shrink)
        gaussians: Any = teacher.method
        trainer = PhotoTrainer(gaussians, self._photos, run.record.backdrop, self.seed, teacher.record.tally)
        for step in trainer.run(teacher.record.budget):
            self.counters.seconds = began + trainer.counters.seconds
            yield Step(budget.progress(self.counters), step.error)
        trainer.release()
        finished = working_seconds()
        self._views.render(teacher)
        self._is_taught[:] = True
        self.counters.seconds += working_seconds() - finished

    def _outcome(self, batch: Batch, moment: Moment) -> Outcome:
        if not (self._is_taught and self.method.device == CPU):
            return super()._outcome(batch, moment)
        colours, samples = super()._outcome(self._views.added_to(batch, moment), moment)
        return Outcome(colours[: len(batch.targets)], samples)

    def _own_state(self) -> dict[str, np.ndarray | Tensor]:
        return super()._own_state() | {"pseudo_views": self._views.pixels, "is_taught": self._is_taught}
