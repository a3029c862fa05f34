"""The options that every computing function shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Literal

from rayloom.base.jit import on_first_compile
from rayloom.base.progress import log
from rayloom.base.threads import thread_count, using_threads
from rayloom.devices.choice import using_device
from rayloom.rendering.parallel import torch_threads

Device = Literal["auto", "cpu", "cuda"]


@cache  # Once in a process, however many commands `make` calls.
def _announce_compiling() -> None:
    log.info("Compiling kernels for this machine. That takes about half a minute, once, outside any budget.")


@contextmanager
def computing(device: Device, threads: int | None) -> Iterator[None]:
    with (
        using_threads(threads),
        torch_threads(thread_count()),
        on_first_compile(_announce_compiling),
        using_device(device),
    ):
        yield
