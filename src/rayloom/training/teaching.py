"""Training a field with Gaussians as its teacher.

From few photos, a hash table learns each photo's pixels at depths that suit no other view. A limited number of
Gaussians cannot do that. So the field pauses early, Gaussians train on its surfaces, and the field goes on with their
pseudo-views beside its photos.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from rayloom.base.jit import working_seconds
from rayloom.base.progress import log
from rayloom.devices.tensors import CPU
from rayloom.methods.splats.method import Splats
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, Step, effort
from rayloom.training.loop import Trainer
from rayloom.training.pseudo_views import PseudoViews
from rayloom.training.ranks import Ranks
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.runs import Run
from rayloom.training.splats.loop import PhotoTrainer
from rayloom.training.splats.starting import seeded_run
from rayloom.training.starting import Plan
from rayloom.training.teacher_choice import obstacle_to_teacher

_EARLIEST, _LATEST = 0.05, 0.5  # The progress between which a teacher may begin.
_LONGEST = 75.0  # Seconds. A teacher is not saved, so a stop costs this much.


class TaughtTrainer(Trainer):
    """A run may be resumed where no teacher can train. Ranks then use the pseudo-views it has, and a GPU does not."""

    def __init__(self, run: Run, photos: Photos, sampler: RaySampler, ranks: Ranks) -> None:
        method: Any = run.method
        super().__init__(method, sampler, run.record.seed, run.record.tally, ranks)
        self._run, self._photos = run, photos
        self._is_taught = np.zeros(1, bool)  # An array, which `restore` can fill.
        self._views = PseudoViews(photos.cameras, run.space, run.record.backdrop, self.seed)

    def run(self, budget: Budget) -> Iterator[Step]:
        if not self._is_taught:
            yield from self._until_taught(budget)
        yield from super().run(budget)

    def _until_taught(self, budget: Budget) -> Iterator[Step]:
        if obstacle := obstacle_to_teacher(self.method.settings, moving=False, processes=self.ranks.count):
            log.warning("The run goes on without its teacher, which does not go with %s.", obstacle)
            return
        steps = super().run(budget)
        while budget.progress(self.counters) < _EARLIEST:
            yield next(steps)
        if budget.progress(self.counters) < _LATEST:
            yield from self._teach(budget)
        else:
            log.warning("The run goes on without its teacher, since half of its budget is spent.")

    def _teach(self, budget: Budget) -> Iterator[Step]:
        """The run pays only once the teacher has finished, since one that is stopped begins anew."""
        run, paid = self._run, self.counters.model_copy()
        share = min(self.method.settings.teacher, _LONGEST / (budget.seconds or effort(budget)))
        run.method.eval()  # As it is after a resume, without the haste of its last step.
        plan = Plan(Splats, {}, budget.share(share), self.seed)
        teacher = seeded_run(run.folder, run, run.capture, self._photos, plan, run.record.shrink)
        log.info("Training Gaussians for %s, as the field's teacher.", teacher.record.budget)
        gaussians: Any = teacher.method
        trainer = PhotoTrainer(gaussians, self._photos, run.record.backdrop, self.seed, teacher.record.tally)
        for step in trainer.run(teacher.record.budget):
            paid.seconds = self.counters.seconds + trainer.counters.seconds
            yield Step(budget.progress(paid), step.error, teacher_progress=step.progress)
        trainer.release()
        finished = working_seconds()
        self._views.render(teacher)
        self._is_taught[:] = True
        self.counters.seconds += trainer.counters.seconds + working_seconds() - finished

    def _outcome(self, batch: Batch, moment: Moment) -> Outcome:
        if not (self._is_taught and self.method.device == CPU):
            return super()._outcome(batch, moment)
        colours, samples = super()._outcome(self._views.added_to(batch, moment), moment)
        return Outcome(colours[: len(batch.targets)], samples)

    def _own_state(self) -> dict[str, np.ndarray | Tensor]:
        return super()._own_state() | {"pseudo_views": self._views.pixels, "is_taught": self._is_taught}
