"""The device and the threads of the command in hand."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from rayloom.base.jit import on_first_compile
from rayloom.base.progress import log
from rayloom.base.threads import serial_blas, thread_count, using_threads
from rayloom.devices.choice import using_device


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache  # Once in a process, however many commands `make` calls.
def announce_compiling() -> None:
    log.info("Compiling kernels for this machine. That is done once, outside any budget.")


@contextmanager
def computing(device: str, threads: int | None) -> Iterator[None]:
    with (
        using_threads(threads),
        torch_threads(thread_count()),
        serial_blas,  # Once, and not at every step.
        on_first_compile(announce_compiling),
        using_device(device),
    ):
        yield
