"""Training on rays: what a step of the optimisation loop is, for a method or a stage of a bake."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log, progress_bar
from rayloom.base.records import DAMAGED, RUN_FILE
from rayloom.devices.seeding import SEEDING
from rayloom.devices.tensors import on_host
from rayloom.methods.corrections.base import Correction
from rayloom.methods.schedules import refresh_is_due
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import RayTrainable, Trainable
from rayloom.training.budget import FEWEST_RAYS, MOST_RAYS, Budget, Counters, Step
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import optimise
from rayloom.training.ranks import ALONE, Ranks
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.sharing import backward_together
from rayloom.training.weights import Arrays, check_tensors


class Resumable:
    """What a run asks of its trainer, whether that learns from rays or from whole photos."""

    def __init__(self, method: Trainable, seed: int, counters: Counters, ranks: Ranks) -> None:
        self.method, self.seed, self.counters, self.ranks = method, seed, counters, ranks
        self.optimiser = Optimiser(method, method.adam)

    @property
    def _corrections(self) -> Iterable[Correction]:
        return self.method.photo_corrections.values()

    def run(self, budget: Budget) -> Iterator[Step]:
        """Train until the budget is spent. The caller may save or stop between any two steps, on the same clock."""
        raise NotImplementedError

    def finish(self, budget: Budget, title: str) -> None:
        """Spend all the budget, under a progress bar, and release the method."""
        with progress_bar(title) as report:
            for step in self.run(budget):
                report(step.progress)
        self.release()

    def release(self) -> None:
        """Leave the method as an ordinary module, ready to render."""
        self.optimiser.release()
        self.method.eval().zero_grad()

    def state(self) -> dict[str, np.ndarray]:
        """What resuming needs besides the method's own tensors and the counters."""
        return {name: on_host(value) for name, value in self._state().items()}

    def restore(self, state: Arrays, path: Path) -> None:
        """Take up the `state` that was found in the file `path`, if it fits."""
        check_tensors(path, state, self.state(), RUN_FILE)
        for name, value in self._state().items():
            torch.as_tensor(value).copy_(torch.from_numpy(state[name]))

    def _own_state(self) -> dict[str, np.ndarray | Tensor]:
        raise NotImplementedError

    def _state(self) -> dict[str, np.ndarray | Tensor]:
        parts = self.method.photo_corrections.items()
        named = {f"{owner}.{name}": value for owner, part in parts for name, value in part.training_state().items()}
        return self.optimiser.state | self._own_state() | named


class Trainer(Resumable):
    """Several `ranks` each hold the whole state and draw the same rays, so any one of them could go on alone."""

    method: RayTrainable

    def __init__(
        self, method: RayTrainable, sampler: RaySampler, seed: int, counters: Counters, ranks: Ranks = ALONE
    ) -> None:
        super().__init__(method, seed, counters, ranks)
        self.sampler = sampler
        self._most_samples = math.inf  # In a step, once a GPU's memory has run out.
        self._last_samples = 0
        for correction in self._corrections:
            correction.start(sampler.aim)

    def run(self, budget: Budget) -> Iterator[Step]:
        return optimise(
            self._backward_that_fits, self, self.method.rate_of, budget, self.counters, self.seed, self.ranks
        )

    def _backward_that_fits(self, moment: Moment) -> float:
        """If a GPU has no room for a step, forget it and halve the batch. A rank cannot do that alone."""
        while True:
            try:
                return self._backward(moment)
            except torch.OutOfMemoryError:
                if self.ranks.count > 1 or self.counters.next_rays <= FEWEST_RAYS:
                    raise
            self.method.zero_grad()
            self.counters.next_rays = max(FEWEST_RAYS, self.counters.next_rays // 2)
            self._most_samples = min(self._most_samples, self._last_samples or self.method.settings.batch) / 2
            log.warning("The GPU's memory ran out, so steps now take at most %d samples.", self._most_samples)

    def _backward(self, moment: Moment) -> float:
        self._prepare(moment)
        draw = self.sampler.draw(self.counters.next_rays, moment.rng, self.method.photo_chances)
        for correction in self._corrections:
            correction.correct(draw)
        if self.ranks.count > 1 and not draw.batch.targets.is_cpu:  # One GPU's draw need not repeat on another.
            self.ranks.follow([*(part for part in draw.batch.rays if part is not None), *draw.batch[1:], draw.tiles])
        colours, samples = self._outcome(draw.batch, moment)
        for correction in self._corrections:
            correction.observe(draw, colours)
        self._count(moment, len(colours), samples)
        return self.sampler.observe(draw, colours)

    def _outcome(self, batch: Batch, moment: Moment) -> Outcome:
        return backward_together(self.method, batch, self.ranks)

    def _prepare(self, moment: Moment) -> None:
        method: Any = self.method
        with SEEDING:
            torch.default_generator.manual_seed(int(moment.rng.integers(2**63)))
        if not method.training:
            method.train()
        for correction in self._corrections:
            correction.prepare(method, moment)
        method.prepare(moment)
        self.sampler.prepare(moment)
        if self.ranks.count > 1 and refresh_is_due(moment.step):  # Unlike processors round differently.
            self.ranks.follow(list(method.state_dict().values()))

    def _count(self, moment: Moment, rays: int, samples: int) -> None:
        """Also choose as many rays for the next step as will take the samples that the method asks for."""
        counters = self.counters
        counters.rays, counters.samples, self._last_samples = counters.rays + rays, counters.samples + samples, samples
        growth = min(2, min(self.method.batch_samples(moment), self._most_samples) / max(1, samples))
        counters.next_rays = min(max(FEWEST_RAYS, round(counters.next_rays * growth)), MOST_RAYS)

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        self.optimiser.step(count, learning_rate)
        for correction in self._corrections:
            correction.finish(self.sampler.aim)

    def restore(self, state: Arrays, path: Path) -> None:
        try:
            self.sampler.restore_queue(state["sampler.queue"])
        except (KeyError, ValueError):
            raise RayloomError(f"{path} does not belong to these photos. {DAMAGED}") from None
        super().restore(state, path)

    def _own_state(self) -> dict[str, np.ndarray | Tensor]:
        return {f"sampler.{name}": value for name, value in self.sampler.state().items()}
