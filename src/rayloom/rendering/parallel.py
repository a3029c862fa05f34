"""Sharing PyTorch work among our own threads."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import fold_in_order, in_parallel, over_spans, spans, thread_count
from rayloom.devices.computing import torch_threads
from rayloom.rendering.rays import Rays, Rendered

Item = TypeVar("Item")
Result = TypeVar("Result")


def infer_in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`in_parallel` without gradients. Each piece keeps to one core, and so to that core's cache."""
    if thread_count() == 1:  # Also when nested in another such call, whose setting must stand.
        return in_parallel(torch.no_grad()(work), items)
    with torch_threads(1):
        return in_parallel(torch.no_grad()(work), items)


def rendered_by(kernel: Callable[..., None], rays: Rays, smallest: int = 1024) -> Rendered:
    """Share rays on the CPU among the threads. `kernel` takes some rows of `rays.arrays()`, and of `Rendered`'s."""
    count = len(rays.origins)
    outputs = np.empty((count, 3), np.float32), np.empty(count, np.float32), np.empty(count, np.float32)
    arrays = rays.arrays() + outputs
    over_spans(lambda at: kernel(*(array[at] for array in arrays)), count, smallest)
    return Rendered(*map(torch.from_numpy, outputs))


def backward_in_parallel(
    work: Callable[[slice], tuple[Tensor, Result]], count: int, pieces: int, parameters: Sequence[Tensor]
) -> list[Result]:
    """Cut `range(count)` into about so many pieces, and add the gradient of each one's loss to the parameters' `grad`.

    `work` returns a loss and a result. Gradients are added in the order of the pieces, so that they repeat exactly.
    """

    @torch.enable_grad()
    def learn(piece: slice) -> tuple[Sequence[Tensor | None], Result]:
        loss, result = work(piece)
        return torch.autograd.grad(loss, parameters, allow_unused=True), result

    def add(learnt: tuple[Sequence[Tensor | None], Result]) -> Result:
        for parameter, gradient in zip(parameters, learnt[0], strict=True):
            parameter.grad = _added(parameter.grad, gradient)
        return learnt[1]

    threads, parameters = thread_count(), [parameter for parameter in parameters if parameter.requires_grad]
    with torch_threads(1):  # OpenMP's threads would wait for more work by spinning, on the cores that ours need.
        return fold_in_order(learn, spans(count, threads * max(1, pieces // threads)), add)


def _added(total: Tensor | None, more: Tensor | None) -> Tensor | None:
    if more is None:
        return total
    return more.clone(memory_format=torch.contiguous_format) if total is None else total.add_(more)
