"""The one training loop."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.base.progress import log
from rayloom.devices.tensors import on_host
from rayloom.methods import wild
from rayloom.methods.base import Method, Moment, refresh_is_due
from rayloom.training.optimiser import Optimiser
from rayloom.training.picker import Picker
from rayloom.training.ranks import ALONE, Ranks
from rayloom.training.sharing import backward_together

_FEWEST_RAYS, _MOST_RAYS = 64, 2**17
_LONGEST_PAUSE = 5  # A laptop's sleep costs no more of the budget than this.

SEEDING = threading.RLock()  # PyTorch has one generator for all threads. Whoever seeds it holds this while drawing.


class Tally(BaseModel):
    """How much training has been done."""

    steps: Annotated[int, Field(ge=0)] = 0
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    search_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0  # Those of them that found rough poses.
    rays: int = 0
    samples: int = 0
    next_rays: Annotated[int, Field(ge=1, le=_MOST_RAYS)] = _FEWEST_RAYS


@dataclass(frozen=True)
class Budget:
    """A total of seconds or of steps."""

    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if (self.seconds is None) == (self.steps is None):
            raise RayloomError("Give --seconds or --steps, not both.")
        if not 0 < (self.steps or self.seconds or 0) < math.inf:
            raise RayloomError("--seconds and --steps must be more than 0, and finite.")
        if self.steps and self.steps != int(self.steps):
            raise RayloomError(f"--steps must be a whole number, not {self.steps}.")
        object.__setattr__(self, "steps", self.steps and int(self.steps))  # NumPy's numbers cannot be stored.
        object.__setattr__(self, "seconds", self.seconds and float(self.seconds))

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else f"{self.seconds:g} s"

    def progress(self, tally: Tally) -> float:
        """From 0 to 1 over what the search for rough poses has left, so that no schedule is begun halfway."""
        if self.seconds is None:
            return min(1, tally.steps / (self.steps or 1))
        searched = min(tally.search_seconds, tally.seconds)
        return 1 if tally.seconds >= self.seconds else (tally.seconds - searched) / (self.seconds - searched)


class Step(NamedTuple):
    progress: float
    error: float  # The mean squared error of the training pixels, estimated from this step's.


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise RayloomError(f"--seed must be 0 or more, and under 2^63, not {seed}.")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """PyTorch draws from this seed inside the block, and afterwards goes on as if nothing had been drawn."""
    with SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def spend(budget: Budget, tally: Tally, step: Callable[[float], float], ranks: Ranks) -> Iterator[Step]:
    """Keep the clock while `step(progress)`, which counts itself in the tally and returns its error, is repeated."""
    before = working_seconds()
    while (progress := budget.progress(tally)) < 1:
        error = step(progress)
        longest = _LONGEST_PAUSE + 10 * tally.seconds / tally.steps
        before, taken = (now := working_seconds()), now - before
        tally.seconds += ranks.least(min(taken, longest))  # The others may have waited for one to compile.
        yield Step(budget.progress(tally), error)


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
                if self.ranks.count > 1 or self.tally.next_rays <= _FEWEST_RAYS:
                    raise
            self.method.zero_grad()
            self.tally.next_rays = max(_FEWEST_RAYS, self.tally.next_rays // 2)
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
        tally.next_rays = min(max(_FEWEST_RAYS, round(tally.next_rays * growth)), _MOST_RAYS)
        return error

    def _aim(self) -> None:
        if (poses := self.method.poses) is not None:
            self.picker.aim(poses.field_from_camera.cpu().numpy())

    def _learning_rate(self, moment: Moment, name: str) -> float:
        if name.startswith(("appearance.", "transients.")):
            return wild.learning_rate(moment.progress)
        poses = self.method.poses
        return poses.rate if poses is not None and name == "poses.moves" else self.method.learning_rate(name, moment)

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
