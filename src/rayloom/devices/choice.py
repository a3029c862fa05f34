"""Choosing the device, and keeping to the CPU whatever cannot run on the GPU."""

import copy
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import TypeVar

import torch
from torch import nn

from rayloom.base.errors import RayloomError
from rayloom.base.launch import launch
from rayloom.base.progress import log
from rayloom.base.shell import how_to_install
from rayloom.devices.launching import for_each
from rayloom.devices.tensors import CPU
from rayloom.kernels.occupancy import spread_cell

Module = TypeVar("Module", bound=nn.Module)

GPU = "cuda"
_NO_CARD = "PyTorch finds no NVIDIA card."
# How the driver, the runtime and cuBLAS say it, which take their memory beside PyTorch's allocator.
_NO_MEMORY = ("CUDA_ERROR_OUT_OF_MEMORY", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
_chosen: ContextVar[torch.device | None] = ContextVar("device", default=None)
_insisting = ContextVar("`device='cuda'` was asked for", default=False)


def current_device() -> torch.device:
    """The one that the command in hand was told, or has chosen, to work on."""
    return _chosen.get() or CPU


@contextmanager
def using_device(name: str) -> Iterator[None]:
    """Inside another such block, "auto" keeps to that block's device, and insists on it if that does."""
    if name not in ("auto", "cpu", "cuda"):
        raise RayloomError(f"`device=` takes auto, cpu or cuda, not {name!r}.")
    device = CPU if name == "cpu" else (name == "auto" and _chosen.get()) or _card(insisting=name == "cuda")
    token = _chosen.set(device)
    insistence = _insisting.set(name == "cuda" or (name == "auto" and _insisting.get()))
    try:
        with nullcontext() if device == CPU else torch.cuda.device(device):
            yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or any(words in str(error) for words in _NO_MEMORY)):
            raise
        raise RayloomError(
            "The GPU's memory ran out. Close other programs that use it, ask for less, for example with "
            "`downscale=2`, or use `device='cpu'`."
        ) from None
    finally:
        _insisting.reset(insistence)
        _chosen.reset(token)


def _card(insisting: bool) -> torch.device:
    if not (obstacle := _obstacle()):
        device = _own_card()
        say_once(f"Computing on {torch.cuda.get_device_name(device)}. `device='cpu'` keeps to the processor.")
        return device
    if insisting:
        raise RayloomError(f"`device='cuda'` cannot be used. {obstacle}")
    if obstacle != _NO_CARD:
        say_once(f"Computing on the CPU. {obstacle}")
    return CPU


def _own_card() -> torch.device:
    return torch.device(GPU, launch().local_rank if launch().ranks > 1 else torch.cuda.current_device())


@cache
def _obstacle() -> str | None:
    if torch.version.hip or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return _NO_CARD
    if not torch.cuda.is_available():
        if torch.version.cuda is None and shutil.which("nvidia-smi"):
            return f"For the NVIDIA card, install PyTorch for CUDA 13 (see pytorch.org). Then, {how_to_install('cuda')}"
        return "PyTorch cannot reach the NVIDIA card. Update its driver." if shutil.which("nvidia-smi") else _NO_CARD
    if not find_spec("numba_cuda"):
        return f"To use the NVIDIA card, {how_to_install('cuda')}"
    if launch().local_ranks > torch.cuda.device_count():
        return "Each rank needs a card of its own. Start fewer on this machine."
    try:
        _try_out(_own_card())
    except Exception as error:  # An old card, an old driver, or libraries that do not match.
        return f"The NVIDIA card failed a first test ({_cause(error)})."
    return None


def _try_out(device: torch.device) -> None:
    gaps = torch.tensor([0, 9, 9], dtype=torch.uint8, device=device)
    spread = torch.zeros_like(gaps)
    for_each(len(gaps), spread_cell, gaps, 1, spread)
    if spread.tolist() != [0, 1, 2]:
        raise RuntimeError("a kernel gave a wrong result")


def tried_on_gpu(module: Module, trial: Callable[[Module], object]) -> Module | None:
    """A copy of `module` on the current GPU that has passed `trial`, as code for the CPU alone does not.

    A failure is an error under `device='cuda'`, and otherwise gives None.
    """
    try:
        twin = copy.deepcopy(module).to(current_device())
        trial(twin)
    except (torch.OutOfMemoryError, RayloomError):
        raise
    except Exception as error:
        name, failure = type(module).__name__, f"fails on the GPU ({_cause(error)})"
        if _insisting.get():
            raise RayloomError(f"{name} {failure}. Use `device='cpu'`.") from error
        say_once(f"{name} stays on the CPU, since it {failure}.")
        return None
    return twin


def stay_on_the_cpu(work: str) -> None:
    """For the rest of the command: `work` has no GPU code, or too little in a step to gain by it."""
    if current_device() != CPU:
        say_once(f"{work} runs on the CPU.")
        _chosen.set(CPU)


@cache
def say_once(message: str) -> None:
    log.info("%s", message)


def _cause(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).partition("\n")[0][:160].rstrip(".")
