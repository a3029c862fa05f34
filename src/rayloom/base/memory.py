"""Memory for kernels, and how much of it there is."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import psutil

from rayloom.base.errors import RayloomError

Scratch = TypeVar("Scratch")

_CGROUP = Path("/sys/fs/cgroup")


def aligned_zeros(*shape: int) -> np.ndarray:
    """A float32 array that begins on a cache line. NumPy also gives it huge pages, which PyTorch would not."""
    count = math.prod(shape)
    spare = np.zeros(count + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][:count].reshape(shape)


class Pool(Generic[Scratch]):
    """Lends scratch memory to one thread at a time, and makes more when all of it is out."""

    def __init__(self, make: Callable[[], Scratch]) -> None:
        self._make = make
        self._idle: list[Scratch] = []

    @contextmanager
    def borrowed(self) -> Iterator[Scratch]:
        try:
            scratch = self._idle.pop()
        except IndexError:
            scratch = self._make()
        yield scratch
        self._idle.append(scratch)


def require_memory(subject: object, need: float, remedy: str) -> None:
    """Refuse work that needs more bytes than are available, before it begins."""
    if need > (free := available_bytes()):
        raise RayloomError(f"{subject} needs {need / 1e9:.1f} GB of memory, but {free / 1e9:.1f} GB is free. {remedy}")


def available_bytes() -> int:
    """What this process can still take: free memory, or less if a container or `ulimit -v` says so."""
    process = psutil.Process()
    used, room = process.memory_info(), [psutil.virtual_memory().available]
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.exists() and (text := limit.read_text().strip()).isdigit():
            room.append(int(text) - used.rss)
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        room.append(address_space - used.vms)
    return max(0, min(room))
