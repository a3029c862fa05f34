"""The one optimisation loop. It knows parameters, a schedule and a budget, and nothing of what is being fitted."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.methods.steps import Moment
from rayloom.training.budget import Budget, Counters, Step
from rayloom.training.ranks import ALONE, Ranks

_LONGEST_PAUSE = 5  # In seconds. A laptop's sleep costs no more of the budget than this.

Backward = Callable[[Moment], float]  # Adds one step's gradient to the parameters', and returns its error.
LearningRate = Callable[[str, Moment], float]  # By the parameter's name.


class DivergedError(RayloomError):
    """The loss is no longer finite."""


class Stepper(Protocol):
    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        """Take step number `count`, from 1, with a rate for each parameter's name, and clear the gradients."""

    def release(self) -> None:
        """Leave the parameters as ordinary tensors."""


def optimise(
    backward: Backward,
    optimiser: Stepper,
    learning_rate: LearningRate,
    budget: Budget,
    counters: Counters,
    seed: int = 0,
    ranks: Ranks = ALONE,
) -> Iterator[Step]:
    """Step until `counters` has used up the budget. The caller may save or stop between any two steps."""
    before = working_seconds()
    while (progress := budget.progress(counters)) < 1:
        moment = Moment(counters.steps, progress, np.random.default_rng([seed, counters.steps]), ranks.follow)
        if not math.isfinite(error := backward(moment)):
            raise DivergedError(f"Training diverged at step {counters.steps}. Try a lower `learning_rate=`.")
        optimiser.step(moment.step + 1, partial(_rate_at, learning_rate, moment))
        counters.steps += 1
        longest = _LONGEST_PAUSE + 10 * counters.seconds / counters.steps
        before, taken = (now := working_seconds()), now - before
        counters.seconds += ranks.least(min(taken, longest))  # The others may have waited for one to compile.
        yield Step(budget.progress(counters), error)


def _rate_at(learning_rate: LearningRate, moment: Moment, name: str) -> float:
    return learning_rate(name, moment)


def minimise(backward: Backward, optimiser: Stepper, learning_rate: LearningRate, steps: int) -> float:
    """Take so many steps, which may be none, and release the optimiser. Returns the last error."""
    try:
        taken = list(optimise(backward, optimiser, learning_rate, Budget(steps=steps), Counters())) if steps else []
    finally:
        optimiser.release()
    return taken[-1].error if taken else math.nan
