"""Meta-learning a start (Tancik et al. 2021), with MAML (Finn et al. 2017) or Reptile (Nichol et al. 2018).

A *family* is a class of signals with a module that can hold any one of them. In a *task*, a copy of that module begins
at the start and takes a few *inner* steps on a random instance. An *outer* step moves the start by several tasks.
NeRF-VAE and ShaRF take the same outer steps. Their tasks have no inner ones, so MAML's gradient is the plain one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, Literal, Protocol, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from rayloom.base.errors import RayloomError
from rayloom.base.settings import Positive
from rayloom.base.threads import in_parallel
from rayloom.devices.computing import torch_threads
from rayloom.methods.schedules import refresh_is_due
from rayloom.methods.steps import Moment
from rayloom.training.budget import Budget, Counters, Step
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import DivergedError, optimise
from rayloom.training.ranks import ALONE, Ranks

Kind = Literal["maml", "reptile", "vae", "sharf"]
Instance = TypeVar("Instance")
Rng = np.random.Generator

_WARM_UP_STEPS = 10
_DIVERGED = 10  # Signals lie between 0 and 1, so no sound fit has such a mean squared error.
_PATIENCE = 20  # Outer steps in a row in which every task may diverge.


class Pacing(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    inner_rate: Positive
    """The learning rate at which one instance is adapted to."""
    inner_batch: Annotated[int, Field(ge=1, le=2**16)]
    """Pixels, projections or rays in an inner step."""
    outer_rate: Positive
    """Adam's learning rate for the prior itself, at its highest."""
    tasks: Annotated[int, Field(ge=1, le=256)] = 2
    """In an outer step. Threads and ranks share them."""
    fit_steps: Annotated[int, Field(ge=0)]
    """The steps that a new instance gets."""


class Recipe(Pacing):
    inner_steps: Annotated[int, Field(ge=1, le=256)]
    """The steps that a task takes on its instance."""


class Family(Protocol):
    @property
    def start(self) -> nn.Module: ...

    @property
    def recipe(self) -> Pacing: ...

    def new_copy(self) -> nn.Module:
        """A module like `start`, with tensors of its own."""

    def prepare(self, moment: Moment) -> None:
        """Called before every outer step."""

    def rate_factor(self, parameter: str) -> float:
        """That parameter's outer rate, as a multiple of the recipe's."""

    def differentiate(self, copy: Any, rng: Rng) -> float:
        """Take the inner steps on a part of a random instance, and return the error on the rest.

        Its gradient with respect to the weights that they began with is left in the copy's `grad`.
        """


class Adapting(Family, Protocol):
    def adapt(self, copy: Any, rng: Rng) -> float:
        """Take the inner steps on a random instance. Returns the last error."""


def drawn(instances: Sequence[Instance], rng: Rng) -> Instance:
    return instances[int(rng.integers(len(instances)))]


def reptile(family: Adapting, copy: nn.Module, rng: Rng) -> tuple[list[Tensor], float]:
    """The start minus the adapted weights serves as the gradient."""
    error = family.adapt(copy, rng)
    pairs = zip(family.start.parameters(), copy.parameters(), strict=True)
    return [before.detach() - after.detach() for before, after in pairs], error


def maml(family: Family, copy: nn.Module, rng: Rng) -> tuple[list[Tensor], float]:
    error = family.differentiate(copy, rng)
    return [torch.zeros_like(value) if value.grad is None else value.grad for value in copy.parameters()], error


class MetaTrainer:
    """A task depends only on the seed, the step and its number, so any threads and ranks learn the same start."""

    def __init__(self, family: Family, kind: Kind, seed: int, ranks: Ranks = ALONE) -> None:
        self.family, self.seed, self.ranks, self.counters = family, seed, ranks, Counters()
        self._gradient: Callable[..., tuple[list[Tensor], float]] = reptile if kind == "reptile" else maml
        self._failures = 0
        self._copies = {
            task: family.new_copy() for task in range(family.recipe.tasks)[ranks.share(family.recipe.tasks)]
        }
        self._names, self._weights = zip(*family.start.named_parameters(), strict=True)
        self._optimiser = Optimiser(nn.ParameterList(self._weights))  # As a plain list, a hash table gets Adam too.

    def run(self, budget: Budget) -> Iterator[Step]:
        """A step's error is NaN if all its tasks diverged."""
        steps = optimise(self._backward, self._optimiser, self._rate, budget, self.counters, self.seed, self.ranks)
        return (step._replace(error=math.nan) if self._failures else step for step in steps)

    def _rate(self, index: str, moment: Moment) -> float:
        rate = self.family.recipe.outer_rate * min(1, (moment.step + 1) / _WARM_UP_STEPS) * (1 - 0.98 * moment.progress)
        return rate * self.family.rate_factor(self._names[int(index)])

    def _backward(self, moment: Moment) -> float:
        family, step = self.family, moment.step
        family.prepare(moment)
        if step == 0 or refresh_is_due(step):  # Different processors round differently, so ranks drift.
            self.ranks.follow(list(family.start.state_dict().values()))
        with torch_threads(1):
            sums = [*map(torch.zeros_like, self._weights), self._weights[0].new_zeros(2)]
            for shares in filter(None, in_parallel(self._task, self._copies)):
                for total, share in zip(sums, shares, strict=True):
                    total += share
            self.ranks.add_up(sums)
        *gradients, (errors, sound) = sums
        self._failures = 0 if sound else self._failures + 1
        if self._failures == _PATIENCE:
            raise RayloomError(f"Adapting diverges at step {step}. Try a lower `inner_rate=` or `outer_rate=`.")
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        return float(errors / sound.clamp(min=1))

    @torch.enable_grad()
    def _task(self, number: int) -> Sequence[Tensor]:
        """Its gradients, then its error and a count of 1. Nothing if it diverged."""
        copy, rng = self._copies[number], np.random.default_rng([self.seed, self.counters.steps, 1 + number])
        copy.load_state_dict(self.family.start.state_dict())
        copy.zero_grad()
        try:
            gradients, error = self._gradient(self.family, copy, rng)
        except DivergedError:
            return []
        # Gradients are normalised, or a task that nearly diverged would stall Adam for hundreds of steps.
        length = math.hypot(*(float(gradient.norm()) for gradient in gradients))
        if not (error < _DIVERGED and length < math.inf):
            return []
        return [*(gradient.div_(length or 1) for gradient in gradients), gradients[0].new_tensor([error, 1.0])]
