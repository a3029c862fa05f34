"""The options that every computing function shares."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rayloom.base.errors import RayloomError
from rayloom.base.jit import on_first_compile
from rayloom.base.progress import log
from rayloom.base.threads import thread_count, using_threads
from rayloom.rendering.parallel import torch_threads

Device = Literal["auto", "cpu", "cuda"]


@contextmanager
def computing(device: Device, threads: int | None) -> Iterator[None]:
    if device not in ("auto", "cpu"):
        raise RayloomError(f"This version of Rayloom computes on the CPU only, not on {device}. Leave out --device.")
    notice = (
        "Compiling kernels for this processor. That takes up to half a minute, once, and is not part of any budget."
    )
    with using_threads(threads), torch_threads(thread_count()), on_first_compile(lambda: log.info(notice)):
        yield
