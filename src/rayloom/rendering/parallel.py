"""Sharing PyTorch work among our own threads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from rayloom.base.threads import in_parallel, thread_count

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
