"""Fitting a coordinate network to any task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import spans
from rayloom.devices.choice import current_device
from rayloom.devices.computing import torch_threads
from rayloom.devices.tensors import CPU
from rayloom.methods.steps import Moment
from rayloom.research.signals.fused import FusedNetwork
from rayloom.research.signals.network import CoordinateNetwork
from rayloom.research.signals.tasks import Task
from rayloom.training.budget import Budget, Counters, Step
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import Stepper, optimise

_HASH_RUN = 8  # Neighbours share the table's cache lines, which is what a lookup waits for.
_WARM_UP_STEPS = 40  # A faster start can switch off most units for good.


@dataclass(frozen=True)
class Schedule:
    budget: Budget
    learning_rate: float  # Adam's rises to this and then falls to nothing. Plain SGD's is constant.
    batch: int = 4096  # Measurements in a step, if each needs only one point. Other tasks take all of theirs.
    optimiser: Literal["adam", "sgd"] = "adam"
    seed: int = 0

    def rate_at(self, _: str, moment: Moment) -> float:
        share = min(1, (moment.step + 1) / _WARM_UP_STEPS) * min(1, 2 - 2 * moment.progress)
        return share * self.learning_rate if self.optimiser == "adam" else self.learning_rate


def fit_network(network: CoordinateNetwork, task: Task, schedule: Schedule) -> Counters:
    """Train `network` in place, from the weights that it has. On the way it visits the command's GPU, if any."""
    counters = Counters()
    for _ in fitting_steps(network, task, schedule, counters):
        pass
    return counters


def fitting_steps(network: CoordinateNetwork, task: Task, schedule: Schedule, counters: Counters) -> Iterator[Step]:
    """`fit_network` a step at a time."""
    rng, count = np.random.default_rng(schedule.seed), len(task.points)
    batches = spans(count, max(1, round(count / schedule.batch)) if task.pointwise else 1)
    if len(batches) > 1:
        task = _shuffled(task, _HASH_RUN if network.design.encoding == "hash" else 1, rng)
    if visiting := task.points.is_cpu and current_device() != CPU:
        network, task = network.to(current_device()), task.to(current_device())
    # Only Adam gets rounded arithmetic. SGD serves the tangent kernel and a few large steps, which must be exact.
    size, adam = -(-count // len(batches)), schedule.optimiser == "adam"
    fused = FusedNetwork(network, task.points, size, rounded=adam) if _is_fused(task.points) else None
    optimiser: Stepper = Optimiser(network) if adam else _Sgd(network)
    order = _epochs(batches, rng)
    steps = optimise(
        lambda _: _backward(network, fused, task, next(order)), optimiser, schedule.rate_at, schedule.budget, counters
    )
    try:
        while True:
            with torch_threads(1):  # Its idle threads would spin on the cores that the kernels need.
                if (step := next(steps, None)) is None:
                    return
            yield step
    finally:
        optimiser.release()
        network.zero_grad()
        if visiting:
            network.to(CPU)


@torch.no_grad()
def infer(network: CoordinateNetwork, points: Tensor) -> Tensor:
    """The network's values at any number of points, without gradients."""
    if _is_fused(points):
        return network.activated(FusedNetwork(network, points).forward(slice(0, len(points))))
    return torch.cat([network(part) for part in points.split(2**18)])


def _is_fused(points: Tensor) -> bool:
    return points.is_cpu and points.dtype == torch.float32


def _shuffled(task: Task, run: int, rng: np.random.Generator) -> Task:
    """Shuffled once, so that a batch is one stretch of memory. Each `run` of neighbours stays together."""
    count = len(task.measurements)
    order = (rng.permutation(-(-count // run))[:, None] * run + np.arange(run)).ravel()
    return task.pick(torch.from_numpy(order[order < count]))


def _epochs(batches: list[slice], rng: np.random.Generator) -> Iterator[slice]:
    while True:
        yield from (batches[index] for index in rng.permutation(len(batches)))


@torch.enable_grad()
def _backward(network: CoordinateNetwork, fused: FusedNetwork | None, task: Task, batch: slice) -> float:
    """Add the gradient of a batch's loss to the parameters' `grad`, and return the loss."""
    task = task.pick(batch) if task.pointwise else task
    if fused is None:
        (error := task.loss(network)).backward()
    else:  # Only the forward model and the loss are left to autograd.
        raw = fused.forward(batch).requires_grad_()
        fused.backward(batch, *torch.autograd.grad(error := task.error(network.activated(raw)), raw))
    return error.item()


@dataclass(frozen=True)
class _Sgd:
    network: CoordinateNetwork

    @torch.no_grad()
    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None:
                parameter.sub_(parameter.grad, alpha=learning_rate(name))
        self.network.zero_grad()

    def release(self) -> None:
        """It keeps no state."""
