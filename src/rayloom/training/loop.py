"""The one training loop."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.devices.seeding import SEEDING
from rayloom.devices.tensors import on_host
from rayloom.methods.base import Method, Moment, refresh_is_due
from rayloom.methods.corrections import Correction
from rayloom.training.budget import FEWEST_RAYS, MOST_RAYS, Budget, Step, Tally, spend
from rayloom.training.optimiser import Optimiser
from rayloom.training.picker import Picker
from rayloom.training.ranks import ALONE, Ranks
from rayloom.training.sharing import backward_together


class Trainer:
    """Several `ranks` each hold the whole state and draw the same rays, so any one of them could go on alone."""

    def __init__(self, method: Method, picker: Picker, seed: int, tally: Tally, ranks: Ranks = ALONE) -> None:
        self.method, self.picker, self.seed, self.tally, self.ranks = method, picker, seed, tally, ranks
        self.optimiser = Optimiser(method, method.adam)
        self._most_samples = math.inf  # In a step, once a GPU's memory has run out.
        self._last_samples = 0
        self._aim()

    def run(self, budget: Budget) -> Iterator[Step]:
        """Train until the budget is spent. The caller may save or stop between any two steps, on the same clock."""
        return spend(budget, self.tally, self._step_that_fits, self.ranks)

    def _step_that_fits(self, progress: float) -> float:
        """If a GPU has no room for a step, forget it and halve the batch. A rank cannot do that alone."""
        while True:
            try:
                return self._step(progress)
            except torch.OutOfMemoryError:
                if self.ranks.count > 1 or self.tally.next_rays <= FEWEST_RAYS:
                    raise
            self.method.zero_grad()
            self.tally.next_rays = max(FEWEST_RAYS, self.tally.next_rays // 2)
            self._most_samples = min(self._most_samples, self._last_samples or self.method.settings.batch) / 2
            log.warning("The GPU's memory ran out, so steps now take at most %d samples.", self._most_samples)

    def _step(self, progress: float) -> float:
        method, tally = self.method, self.tally
        moment = Moment(tally.steps, progress, np.random.default_rng([self.seed, tally.steps]), self.ranks.follow)
        with SEEDING:
            torch.default_generator.manual_seed(int(moment.rng.integers(2**63)))
        if not method.training:
            method.train()
        if method.poses is not None:
            method.poses.prepare(method, moment)
        method.prepare(moment)
        if self.ranks.count > 1 and refresh_is_due(tally.steps):  # Unlike processors round differently.
            self.ranks.follow(list(method.state_dict().values()))
        self.picker.prepare(moment)
        draw = self.picker.draw(tally.next_rays, moment.rng, method.chances)
        if self.ranks.count > 1 and not draw.batch.targets.is_cpu:  # A GPU's sums and dice need not repeat on another.
            self.ranks.follow([*(part for part in draw.batch.rays if part is not None), *draw.batch[1:], draw.tiles])
        colours, samples = backward_together(method, draw.batch, self.ranks)
        error = self.picker.learn(draw, colours)
        if not math.isfinite(error):
            raise RayloomError(f"Training diverged at step {tally.steps}. Try a lower --learning-rate.")
        self.optimiser.step(tally.steps + 1, partial(self._learning_rate, moment))
        if method.poses is not None and method.poses.rate:
            method.poses.move()
            self._aim()
        tally.steps, tally.rays, tally.samples = tally.steps + 1, tally.rays + len(colours), tally.samples + samples
        self._last_samples = samples
        growth = min(2, min(method.batch_samples(moment), self._most_samples) / max(1, samples))
        tally.next_rays = min(max(FEWEST_RAYS, round(tally.next_rays * growth)), MOST_RAYS)
        return error

    def _aim(self) -> None:
        if (poses := self.method.poses) is not None:
            self.picker.aim(poses.field_from_camera.cpu().numpy())

    def _learning_rate(self, moment: Moment, name: str) -> float:
        part = getattr(self.method, name.partition(".")[0])
        return part.learning_rate(moment) if isinstance(part, Correction) else self.method.learning_rate(name, moment)

    def release(self) -> None:
        """Leave the method as an ordinary module, ready to render."""
        self.optimiser.release()
        self.method.eval().zero_grad()

    def state(self) -> dict[str, np.ndarray]:
        """What resuming needs besides the method's own tensors and the tally."""
        return {name: on_host(value) for name, value in self._state().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, value in self._state().items():
            torch.as_tensor(value).copy_(torch.from_numpy(state[name]))

    def _state(self) -> dict[str, np.ndarray | Tensor]:
        return self.optimiser.state | {f"picker.{name}": value for name, value in self.picker.state().items()}
