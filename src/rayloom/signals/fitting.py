"""The one loop that fits a coordinate network to any task."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.base.memory import available_bytes
from rayloom.base.threads import in_parallel, spans, thread_count
from rayloom.fields.mlp import ROWS_AT_ONCE, Precision, dtype_of
from rayloom.rendering.parallel import backward_in_parallel, infer_in_parallel, torch_threads
from rayloom.signals.network import CoordinateNetwork
from rayloom.signals.tasks import Task
from rayloom.training.loop import Budget, Step, Tally
from rayloom.training.optimiser import Optimiser

_FEWEST_ROWS = 512  # Fewer are not worth waking a thread for.
_ROW_MULTIPLE = 64
_HASH_RUN = 8  # Neighbours share the table's cache lines, which is what a lookup waits for.
_WARM_UP_STEPS = 40  # A faster start can switch off most units for good.


@dataclass(frozen=True)
class Schedule:
    budget: Budget
    learning_rate: float  # Adam's rises to this and then falls to nothing. Plain SGD's is constant.
    batch: int = 4096  # Measurements in a step, if each needs only one point. Other tasks take all of theirs.
    optimiser: Literal["adam", "sgd"] = "adam"
    precision: Precision = "auto"
    seed: int = 0


def fit_network(network: CoordinateNetwork, task: Task, schedule: Schedule) -> Tally:
    """Train `network` in place, from the weights that it has."""
    tally = Tally()
    for _ in fitting_steps(network, task, schedule, tally):
        pass
    return tally


def fitting_steps(network: CoordinateNetwork, task: Task, schedule: Schedule, tally: Tally) -> Iterator[Step]:
    """`fit_network` a step at a time. What the caller does between steps is not on the clock."""
    began, optimiser = working_seconds(), Optimiser(network) if schedule.optimiser == "adam" else None
    dtype, rng, count = dtype_of(schedule.precision), np.random.default_rng(schedule.seed), len(task.points)
    if task.pointwise:
        task = _shuffled(task, _HASH_RUN if network.design.encoding == "hash" else 1, rng)
    batches = _batches(count, schedule.batch if task.pointwise else count, rng)
    try:
        features = _feature_source(network, task.points, dtype)
        while (progress := schedule.budget.progress(tally)) < 1:
            with torch_threads(1):
                error = _backward(network, features, dtype, task, next(batches))
                if not math.isfinite(error):
                    raise RayloomError(f"Fitting diverged at step {tally.steps}. Try a lower --learning-rate.")
                tally.steps += 1
                if optimiser:
                    rate = schedule.learning_rate * min(1, tally.steps / _WARM_UP_STEPS) * min(1, 2 - 2 * progress)
                    optimiser.step(tally.steps, lambda _: rate)  # noqa: B023
                else:
                    _descend(network, schedule.learning_rate)
            tally.seconds += working_seconds() - began
            yield Step(schedule.budget.progress(tally), error)
            began = working_seconds()
    finally:
        if optimiser:
            optimiser.release()
        network.zero_grad()


def infer(network: CoordinateNetwork, points: Tensor, precision: Precision = "auto") -> Tensor:
    """The network's values at any number of points, on all threads and without gradients."""
    dtype, blocks = dtype_of(precision), _blocks(network, points)
    return torch.cat(infer_in_parallel(lambda at: network.decode(network.encode(points[at], dtype), dtype), blocks))


def _shuffled(task: Task, run: int, rng: np.random.Generator) -> Task:
    """Shuffled once, so that a batch is one stretch of memory. Each `run` of neighbours stays together."""
    count = len(task.measurements)
    order = (rng.permutation(-(-count // run))[:, None] * run + np.arange(run)).ravel()
    return task.pick(torch.from_numpy(order[order < count]))


def _batches(count: int, size: int, rng: np.random.Generator) -> Iterator[slice]:
    """Epoch after epoch, each in a new order."""
    batches = spans(count, max(1, round(count / size)), _ROW_MULTIPLE)
    while True:
        yield from (batches[index] for index in rng.permutation(len(batches)))


def _blocks(network: CoordinateNetwork, rows: Tensor) -> list[slice]:
    """As many for each thread, and small enough for a core's cache."""
    most, threads = ROWS_AT_ONCE * (1 if network.trunk else 8), thread_count()
    return spans(len(rows), threads * -(-len(rows) // (most * threads)) if rows.is_cpu else 1, _FEWEST_ROWS)


Features = Callable[[slice], Tensor]


def _feature_source(network: CoordinateNetwork, points: Tensor, dtype: torch.dtype) -> Features:
    """The points stay where they are, so a fixed encoding is computed once, if there is room for it."""
    size = len(points) * network.encoding.width * dtype.itemsize
    if network.design.encoding == "hash" or size > min(2**30, available_bytes() / 4):
        return lambda rows: network.encode(points[rows], dtype)
    stored = network.encode(points[:0], dtype).new_empty(len(points), network.encoding.width)
    infer_in_parallel(lambda at: stored[at].copy_(network.encode(points[at], dtype)), _blocks(network, points))
    return lambda rows: stored[rows]


@torch.enable_grad()
def _backward(network: CoordinateNetwork, features: Features, dtype: torch.dtype, task: Task, batch: slice) -> float:
    """Add the gradient of a batch's loss to the parameters' `grad`, and return the loss.

    A forward model may need all values at once. So the threads compute them in blocks, the loss is taken back as far as
    the values, and the threads go on from there. Blocks whose hidden layers do not fit the memory are computed twice.
    """
    task, design = task.pick(batch) if task.pointwise else task, network.design
    blocks = _blocks(network, task.points)
    room = 2**30 // (dtype.itemsize * (3 * design.width * design.depth + network.encoding.width))

    def compute(at: slice, keep: bool) -> Tensor:
        with torch.set_grad_enabled(keep):
            return network.decode(features(slice(batch.start + at.start, batch.start + at.stop)), dtype)

    parts = in_parallel(lambda at: compute(at, at.stop <= room), blocks)
    values = torch.cat([part.detach() for part in parts]).requires_grad_()
    (pull,) = torch.autograd.grad(error := task.error(values), values)

    def pulled(which: slice) -> tuple[Tensor, None]:
        pairs = zip(parts[which], blocks[which], strict=True)
        sums = [((part if part.requires_grad else compute(at, True)) * pull[at]).sum() for part, at in pairs]
        return sum(sums[1:], sums[0]), None

    backward_in_parallel(pulled, len(blocks), len(blocks), list(network.parameters()))
    return error.item()


@torch.no_grad()
def _descend(network: CoordinateNetwork, rate: float) -> None:
    for parameter in network.parameters():
        if parameter.grad is not None:
            parameter.sub_(parameter.grad, alpha=rate)
    network.zero_grad()
