"""Compiling a `PerItem` for a GPU. This is the one file that imports numba-cuda, and it needs no card."""

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np

from rayloom.kernels import items
from rayloom.kernels.items import ArrayKind, Capability, Kind, TupleKind

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 names this alias, which NumPy 2.5 has dropped.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)

from cuda.bindings import nvjitlink
from llvmlite import ir
from numba import cuda
from numba.cuda import cgutils, cudadecl, dispatcher, extending, types
from numba.cuda.np.numpy_support import from_dtype

cudadecl.registry.register_global(items.local, types.Function(cudadecl.Cuda_local_array))


@extending.overload(items.add_to)
def _add_atomically(array, index, amount):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    def add(array, index, amount):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202  Numba compares signatures.
        cuda.atomic.add(array, index, amount)

    return add


def _teach(function: np.ufunc) -> None:
    """numba-cuda types some of NumPy's functions without having code for them. Those of libdevice will do."""

    @extending.lower_builtin(function, types.float32)
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType()])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"__nv_{function.__name__}f"), arguments
        )


for _function in (np.floor, np.ceil, np.sqrt):
    _teach(_function)


def entry_point(function: Callable[..., None]) -> Callable[..., None]:
    """A thread for each item."""

    def run(count: int, arguments: tuple[Any, ...]) -> None:
        item = cuda.grid(1)
        if item < count:
            function(item, *arguments)

    return run


def ptx_of(kernel: items.PerItem, kind: TupleKind, capability: Capability) -> str:
    """The PTX of `entry_point` for arguments of this kind, under the kernel's own name."""
    # numba-cuda compiles the functions that a kernel calls for the current card, whatever `cc` says.
    with patch.object(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=capability)):
        ptx = cuda.compile_ptx(entry_point(kernel.function), tuple(map(_type_of, kind.parts)), cc=capability)[0]
    [name] = re.findall(r"\.entry (\w+)\(", ptx)
    return ptx.replace(name, kernel.name)


def cubin_of(ptx: str, capability: Capability) -> bytes:
    """Machine code. A driver that is older than the compiler takes that, but not its PTX."""
    linker, source = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)]), ptx.encode() + b"\0"
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


def _type_of(kind: Kind) -> Any:
    if isinstance(kind, TupleKind):
        return types.BaseTuple.from_types(list(map(_type_of, kind.parts)), kind.container)
    if isinstance(kind, ArrayKind):
        dtype = np.dtype(kind.dtype.descr, align=True) if kind.dtype.names else kind.dtype  # Else read byte by byte.
        assert dtype == kind.dtype, "The fields of a record must be aligned."
        return types.Array(from_dtype(dtype), kind.dimensions, "C", readonly=kind.constant)
    return types.float32 if kind is float else types.int64
