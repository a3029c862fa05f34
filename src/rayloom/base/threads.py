"""One pool of threads for all CPU work.

Kernels release the interpreter lock and run on this pool, not on Numba's threading layers: those differ between
platforms, and the only one on macOS aborts when two threads launch at once.

Laptops mix fast and slow cores, so work is cut into several pieces a thread, and each thread takes the next as it falls
free. The cuts depend only on the amount of work and the number of threads, and results are combined in the order of
the pieces, so they repeat bit for bit.
"""

import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from rayloom.base.errors import RayloomError
from rayloom.base.launch import launch

Item = TypeVar("Item")
Result = TypeVar("Result")
Folded = TypeVar("Folded")

_HALVINGS = 2  # The last pieces are then a quarter of an equal share. Each piece costs a trip through Python.


def _usable_cores() -> int:
    """Those that this process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


_CORES = max(1, _usable_cores() // launch().local_ranks)
_count = ContextVar("threads", default=_CORES)


def thread_count() -> int:
    return _count.get()


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Work with `count` threads inside the block. None keeps the present number: at first, one a core."""
    if count is not None and not 1 <= count <= 1024:
        raise RayloomError(f"`threads=` must be between 1 and 1024, not {count}.")
    token = _count.set(count or thread_count())
    try:
        yield
    finally:
        _count.reset(token)


class _SerialBlas:
    """While any thread is inside, NumPy's matrix products keep to the thread that calls them.

    OpenBLAS's own threads would compete with the pool's, and on Windows they deadlock if two threads use them at once.
    """

    def __init__(self) -> None:
        self._lock, self._inside = threading.Lock(), 0

    @cached_property
    def _libraries(self) -> ThreadpoolController:
        return ThreadpoolController().select(prefix="libscipy_openblas")

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._limit = self._libraries.limit(limits=1)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._limit.restore_original_limits()


serial_blas = _SerialBlas()


@cache
def _pool(helpers: int, process: int) -> ThreadPoolExecutor:
    """Keyed by process as well, because a forked child inherits a pool but none of its threads."""
    return ThreadPoolExecutor(helpers, "rayloom", initializer=_count.set, initargs=(1,))


def in_parallel(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[work(item) for item in items]`, each thread taking the next item as it falls free. Nested calls run in turn."""
    tasks = list(enumerate(items))
    pending, results = iter(tasks), {}

    def drain() -> None:
        try:
            for index, item in pending:
                results[index] = work(item)
        finally:
            for _ in pending:  # After a failure or Ctrl-C, leave the other threads nothing to start.
                pass

    threads = thread_count()
    with serial_blas if min(threads, len(tasks)) > 1 else nullcontext():
        helpers = [_pool(threads - 1, os.getpid()).submit(drain) for _ in range(min(threads, len(tasks)) - 1)]
        try:
            with using_threads(1):
                drain()
        finally:
            wait(helpers)
    for helper in helpers:
        helper.result()
    return [results[index] for index in range(len(tasks))]


def fold_in_order(
    work: Callable[[Item], Result], items: Iterable[Item], fold: Callable[[Result], Folded]
) -> list[Folded]:
    """`map(fold, in_parallel(work, items))`, but each result is folded and dropped as soon as those before it are."""
    waiting: dict[int, Result] = {}
    folded: list[Folded] = []
    lock = threading.Lock()

    def run(task: tuple[int, Item]) -> None:
        waiting[task[0]] = work(task[1])
        with lock:
            while len(folded) in waiting:
                folded.append(fold(waiting.pop(len(folded))))

    in_parallel(run, enumerate(items))
    return folded


def spans(count: int, parts: int, multiple: int = 1) -> list[slice]:
    """Cut `range(count)` into at most `parts` nearly equal slices, each starting at a multiple of `multiple`."""
    blocks = -(-count // multiple)
    edges = [min(count, blocks * part // parts * multiple) for part in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges) if start < stop]


def spans_up_to(count: int, most: int) -> list[slice]:
    """Cut `range(count)` into nearly equal slices of at most `most`."""
    return spans(count, -(-count // most) or 1)


def pieces(count: int, multiple: int = 1, smallest: int = 1, largest: float = math.inf) -> list[slice]:
    """Cut `range(count)` for the threads, at multiples of `multiple`: large pieces first, and smaller ones after.

    Each round gives every thread an equal part of half of what is left. Equal cores then end together, and so does a
    core of a third of the others' speed, with few pieces in all. The halving stops before pieces fall below `smallest`,
    and parts that are longer than `largest` are cut further.
    """
    threads, edges = thread_count(), [0]
    for _ in range(_HALVINGS if threads > 1 else 0):
        half = (count - edges[-1]) // (2 * multiple) * multiple
        if half >= threads * max(multiple, smallest):
            edges.append(edges[-1] + half)
    cuts: list[slice] = []
    for low, high in pairwise([*edges, count]):
        parts = threads * max(1, math.ceil((high - low) / (threads * largest)))
        cuts += [slice(low + at.start, low + at.stop) for at in spans(high - low, parts, multiple)]
    return cuts


def over_spans(work: Callable[[slice], Result], count: int, smallest: int = 1024) -> list[Result]:
    """Share `range(count)` among the threads in `pieces`. Fewer than `smallest` items are not worth a call."""
    return in_parallel(work, pieces(count, smallest))
