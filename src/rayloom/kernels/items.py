"""Kernels for both devices: the work on one item, which `devices.launching.for_each` runs for all of them.

The first argument is the item's number. Items run in any order and at once, so each writes only its own results.
"""

from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, kernel

Capability = tuple[int, int]  # A card's.


class ArrayKind(NamedTuple):
    dtype: np.dtype
    dimensions: int
    constant: bool


class TupleKind(NamedTuple):
    container: type
    parts: tuple["Kind", ...]


Kind = ArrayKind | TupleKind | type[int] | type[float]  # Numbers are int64 and float32.


class PerItem:
    def __init__(self, function: Any) -> None:
        self.function, self.name = device(function), function.__qualname__

    @cached_property
    def loop(self) -> Callable[[int, int, tuple[Any, ...]], None]:
        """The CPU's kernel. It takes the function's name and place, because Numba's cache knows a kernel by those."""
        own = self.function.__code__
        code = _loop.__code__.replace(co_filename=own.co_filename, co_firstlineno=own.co_firstlineno)
        loop = FunctionType(code, {"__name__": self.function.__module__, "_work": self.function})
        loop.__qualname__ = f"{self.name}_loop"
        return kernel(loop)


def per_item(function: Callable[..., None]) -> PerItem:
    """It may call any scalar `device` function. Vectors are for the CPU alone, and `local` and `add_to` for a GPU."""
    return PerItem(function)


_work: Any = None  # Each loop has globals of its own, which hold its function under this name.


def _loop(start: int, stop: int, arguments: tuple[Any, ...]) -> None:
    for item in range(start, stop):
        _work(item, *arguments)


def local(count: int, dtype: Any) -> np.ndarray:
    """An array of a constant size that belongs to one GPU thread. It begins with any values at all."""
    junk = np.full(count * np.dtype(dtype).itemsize, 0xFF, np.uint8).view(dtype)
    return junk.view(np.recarray) if junk.dtype.names else junk


def add_to(array: np.ndarray, index: Any, amount: Any) -> None:
    """`array[index] += amount`, which many GPU threads may do at once."""
    array[index] += amount
