"""Loading and launching GPU kernels through the CUDA driver.

Numba's own launcher would inspect every array again at every call, which takes longer than most of these kernels run.
So the caller lays out the arguments as *words*, in Numba's order, and describes their types by a *kind*.
"""

import hashlib
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import Any

import numpy as np

from rayloom.base.files import write_atomically
from rayloom.base.jit import cache_folder, compiler_lock, compiling
from rayloom.kernels.items import ArrayKind, Capability, Kind, PerItem, TupleKind

BLOCK = 128  # Threads. Few enough for any kernel's registers.


def array_words(address: int, shape: Sequence[int], itemsize: int) -> list[int]:
    """A contiguous array: two unused pointers, its size, the size of an item, its address, shape and strides."""
    strides = [itemsize]
    for side in reversed(shape):
        strides.append(strides[-1] * side)
    return [0, 0, strides.pop() // itemsize, itemsize, address, *shape, *reversed(strides)]


def launch(kernel: PerItem, kind: TupleKind, words: Sequence[Any], card: int, stream: int) -> None:
    """Queue a thread for each item. The first word is their number."""
    function, layout = _loaded(kernel, kind, card)
    packed = np.frombuffer(layout.pack(*words), np.uint64)
    addresses = np.arange(len(packed), dtype=np.uint64) * 8 + packed.ctypes.data
    with _context(card):  # The driver copies the arguments before it returns.
        _call("cuLaunchKernel", function, -(-words[0] // BLOCK), 1, 1, BLOCK, 1, 1, 0, stream, addresses.ctypes.data, 0)


@cache
def _loaded(kernel: PerItem, kind: TupleKind, card: int) -> tuple[Any, struct.Struct]:
    with compiler_lock:
        image = np.frombuffer(_cubin(kernel, kind, _capability(card)), np.uint8).copy()
        with _context(card):
            module = _call("cuModuleLoadData", image.ctypes.data)
            function = _call("cuModuleGetFunction", module, kernel.name.encode())
    return function, struct.Struct("<" + _layout(kind).replace("f", "f4x"))


def _layout(kind: Kind) -> str:
    if isinstance(kind, TupleKind):
        return "".join(map(_layout, kind.parts))
    return "q" * (5 + 2 * kind.dimensions) if isinstance(kind, ArrayKind) else "f" if kind is float else "q"


def _cubin(kernel: PerItem, kind: TupleKind, capability: Capability) -> bytes:
    facts = kernel.function.__module__, kind, capability, version("numba-cuda")
    folder, digest = cache_folder(), hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    path = folder and folder / f"{kernel.name}-{digest}.cubin"
    if path and path.exists():
        return path.read_bytes()
    from rayloom.kernels.ptx import cubin_of, ptx_of  # Slow to import.

    with compiling():
        ptx = ptx_of(kernel, kind, capability)
        # Words that the kernel read in another way would be wild addresses.
        found = re.findall(rf"\.param \.[a-z](\d+)[^\n]* {kernel.name}_param_\d+", ptx)
        if found != ["32" if word == "f" else "64" for word in _layout(kind)]:
            raise RuntimeError(f"numba-cuda {version('numba-cuda')} passes arguments in an unknown way.")
        cubin = cubin_of(ptx, capability)
    if path:
        with suppress(OSError):
            write_atomically(path, cubin)
    return cubin


def _capability(card: int) -> Capability:
    names, device = _driver().CUdevice_attribute, _call("cuDeviceGet", card)
    major = _call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    return major, _call("cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)


@contextmanager
def _context(card: int) -> Iterator[None]:
    """PyTorch's context need not be current yet in this thread, which may be ours or autograd's."""
    _call("cuCtxPushCurrent", _primary_context(card))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


@cache
def _primary_context(card: int) -> Any:
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", card))


@cache
def _driver() -> Any:
    driver = import_module("cuda.bindings.driver")
    driver.cuInit(0)  # If this fails, so does the next call.
    return driver


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(_driver(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}.")
    return results[0] if results else None
