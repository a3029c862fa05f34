"""Starts for pictures and CT slices: a SIREN, adapted by plain gradient descent."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, Field
from torch import Tensor
from torch.func import functional_call

from rayloom.base.errors import RayloomError, explained
from rayloom.devices.choice import current_device
from rayloom.methods.steps import Moment
from rayloom.research.priors.meta import Kind, Recipe, Rng, drawn
from rayloom.research.signals.fitting import Schedule, fitting_steps
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.tasks import Pixels, Projections, Task, extent_of
from rayloom.training.budget import Budget, Counters

SETTINGS = ("width", "depth", "scale")  # Of the network.


class NetworkStart(BaseModel):
    """All that a start for pictures or slices is, besides its tensors."""

    task: Literal["image", "ct"]
    design: Design
    brightness: Annotated[float, Field(gt=0, le=1)]  # The mean value of the instances.

    def module(self) -> CoordinateNetwork:
        return CoordinateNetwork(self.design)


def unrolled_error(network: CoordinateNetwork, seen: Task, unseen: Task, steps: int, rate: float) -> Tensor:
    """The loss on `unseen` after so many steps on `seen`, as a function of the network's own weights: MAML's loss."""
    weights: dict[str, Tensor] = dict(network.named_parameters())

    def field(points: Tensor) -> Tensor:
        return functional_call(network, weights, points)

    for _ in range(steps):
        slopes = torch.autograd.grad(seen.loss(field), list(weights.values()), create_graph=True)
        weights = {name: weights[name].sub(slope, alpha=rate) for name, slope in zip(weights, slopes, strict=True)}
    return unseen.loss(field)


@dataclass(frozen=True, eq=False)
class PictureFamily:
    instances: Sequence[Tensor]  # (height, width, channels), from 0 to 1.
    description: NetworkStart
    start: CoordinateNetwork
    recipe: Recipe

    @classmethod
    def of(
        cls,
        instances: Sequence[Tensor],
        task: Literal["image", "ct"],
        kind: Kind,
        seconds: float,
        seed: int,
        settings: Mapping[str, Any],
    ) -> "PictureFamily":
        """`seconds` is the budget on two cores. `settings` are the network's and the recipe's."""
        usual = {"channels": 3, "output": "offset", "scale": 15} if task == "image" else {"channels": 1, "scale": 10}
        siren = {"encoding": "none", "network": "siren", "output": "linear", "width": 64 if seconds < 300 else 128}
        with explained("The prior's settings"):
            design = Design.model_validate(siren | usual | {n: v for n, v in settings.items() if n in SETTINGS})
            chosen = {name: value for name, value in settings.items() if name not in SETTINGS}
            recipe = Recipe.model_validate(_usual_recipe(design, task, kind) | chosen)
        brightness = float(np.mean([instance.float().mean() for instance in instances]))
        if not brightness:
            raise RayloomError("Every picture is black. Check that the right files were exported.")
        description = NetworkStart(task=task, design=design, brightness=brightness)
        return cls(instances, description, CoordinateNetwork(design, seed).to(current_device()), recipe)

    def new_copy(self) -> CoordinateNetwork:
        return self.description.module().to(self._device)

    @property
    def _device(self) -> torch.device:
        return next(self.start.parameters()).device

    def prepare(self, moment: Moment) -> None:
        pass

    def rate_factor(self, parameter: str) -> float:
        return 1

    def adapt(self, copy: CoordinateNetwork, rng: Rng) -> float:
        recipe, instance = self.recipe, self._instance(rng)
        task = self._scanned(instance, rng) if self.description.task == "ct" else instance
        budget, seed = Budget(steps=recipe.inner_steps), int(rng.integers(2**63))
        schedule = Schedule(budget, recipe.inner_rate, recipe.inner_batch, "sgd", seed)
        return list(fitting_steps(copy, task, schedule, Counters()))[-1].error

    def differentiate(self, copy: CoordinateNetwork, rng: Rng) -> float:
        """A scan is judged by the slice itself, so the start learns to fill in what the projections leave open."""
        recipe, instance = self.recipe, self._instance(rng)
        if self.description.task == "ct":
            seen, unseen = self._scanned(instance, rng), instance
        else:
            seen, unseen = (_lattice(instance, recipe.inner_batch, rng) for _ in range(2))
        error = unrolled_error(copy, seen, unseen, recipe.inner_steps, recipe.inner_rate)
        error.backward()
        return error.item()

    def _instance(self, rng: Rng) -> Pixels:
        """Whatever its shape, it lies in the middle of the network's square."""
        instance = Pixels.of(drawn(self.instances, rng))
        return replace(instance, points=instance.points + (1 - torch.tensor(extent_of(instance.shape))) / 2).to(
            self._device
        )

    def _scanned(self, instance: Pixels, rng: Rng) -> Task:
        """From angles that are spread evenly, and turned at random."""
        count = self.recipe.inner_batch
        scan = Projections.of(
            instance.measurements.view(instance.shape), 180 * (np.arange(count) + rng.random()) / count
        )
        return replace(scan, points=instance.points)


def _lattice(picture: Pixels, count: int, rng: Rng) -> Pixels:
    """About so many pixels, evenly spaced. Their gradient is much nearer the whole picture's than random ones' is."""
    share = min(1, math.sqrt(count / len(picture.points)))
    counts = [max(1, round(side * share)) for side in picture.shape]
    rows, columns = (
        (np.arange(n) * side + rng.integers(side)) // n for n, side in zip(counts, picture.shape, strict=True)
    )
    return picture.pick(torch.from_numpy((rows[:, None] * picture.shape[1] + columns).ravel()))


def _usual_recipe(design: Design, task: str, kind: Kind) -> dict[str, Any]:
    """A SIREN's tangent kernel grows with its units, and a mean loss shares it among the channels."""
    rate = design.channels / (design.width * design.depth)
    steps, factor, batch, fit_steps = {
        ("image", "maml"): (2, 7, 512, 2),
        ("image", "reptile"): (8, 4, 512, 32),
        ("ct", "maml"): (3, 3, 4, 100),
        ("ct", "reptile"): (12, 3, 12, 100),
    }[task, kind]
    rates = {"inner_rate": factor * rate, "outer_rate": 0.05 / design.width}
    return {"inner_steps": steps, "inner_batch": batch, "fit_steps": fit_steps, **rates}
