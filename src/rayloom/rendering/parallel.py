"""Sharing PyTorch work among our own threads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from rayloom.base.threads import in_parallel, spans, thread_count

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def infer_in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`in_parallel` without gradients. Each piece keeps to one core, and so to that core's cache."""
    if thread_count() == 1:  # Also when nested in another such call, whose setting must stand.
        return in_parallel(torch.no_grad()(work), items)
    with torch_threads(1):
        return in_parallel(torch.no_grad()(work), items)


def backward_in_parallel(
    work: Callable[[slice], tuple[Tensor, Result]], count: int, pieces: int, parameters: Sequence[Tensor]
) -> list[Result]:
    """Cut `range(count)` into about so many pieces, and add the gradient of each one's loss to the parameters' `grad`.

    `work` returns a loss and a result. Sums are taken in a fixed order, so that they repeat exactly.
    """

    @torch.enable_grad()
    def learn(share: slice) -> tuple[list[Tensor], list[Result]]:
        sums: list[Tensor] = []
        results = []
        for span in spans(share.stop - share.start, max(1, pieces // threads)):
            loss, result = work(slice(share.start + span.start, share.start + span.stop))
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            sums = list(map(Tensor.add_, sums, gradients) if sums else gradients)
            results.append(result)
        return sums, results

    threads = thread_count()
    with torch_threads(1):  # OpenMP's threads would wait for more work by spinning, on the cores that ours need.
        shares = in_parallel(learn, spans(count, threads))
        for sums, _ in shares:
            for parameter, gradient in zip(parameters, sums, strict=True):
                parameter.grad = gradient.contiguous() if parameter.grad is None else parameter.grad.add_(gradient)
    return [result for _, results in shares for result in results]
