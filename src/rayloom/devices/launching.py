"""The one place from which a `PerItem` kernel is launched, on the device of its tensors."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.base.threads import over_spans
from rayloom.kernels import driver
from rayloom.kernels.driver import array_words
from rayloom.kernels.items import ArrayKind, Kind, PerItem, TupleKind

_WHOLE = (int, np.integer, np.bool_)
_constants: dict[tuple[int, torch.device], Tensor] = {}


@dataclass(frozen=True)
class Records:
    """An array of NumPy's records, which PyTorch has no type for."""

    content: Tensor  # (n, itemsize) uint8.
    dtype: np.dtype

    @classmethod
    def zeros(cls, count: int, dtype: np.dtype, device: torch.device) -> "Records":
        return cls(torch.zeros(count, dtype.itemsize, dtype=torch.uint8, device=device), dtype)

    def numpy(self) -> np.ndarray:
        return self.content.numpy().reshape(-1).view(self.dtype)


def for_each(count: int, kernel: PerItem, *arguments: Any) -> None:
    """`kernel(item, *arguments)` for so many items: on all threads of the CPU, or queued on PyTorch's GPU stream.

    Arguments are tensors on one device, `Records`, numbers (int64 or float32 in the kernel), NumPy arrays, and tuples
    of those. Tensors that are written must be contiguous. For a GPU a NumPy array is a constant: it is copied there
    when first seen, and must not change while it lives.
    """
    device = _device_of(arguments)
    if device is None or device.type == "cpu":
        arrays = _for_cpu(arguments)
        over_spans(lambda span: kernel.loop(span.start, span.stop, arrays), count)
    elif count:
        call = _Call(device)
        kind = call.added((count, arguments))
        assert isinstance(kind, TupleKind)
        driver.launch(kernel, kind, call.words, device.index, torch.cuda.current_stream(device).cuda_stream)


def _device_of(values: Iterable[Any]) -> torch.device | None:
    for value in values:
        if isinstance(value, Tensor | Records):
            return (value if isinstance(value, Tensor) else value.content).device
        if isinstance(value, tuple) and (device := _device_of(value)):
            return device
    return None


def _for_cpu(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().contiguous().numpy()
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_for_cpu, value))
    if isinstance(value, np.ndarray | Records):
        return value if isinstance(value, np.ndarray) else value.numpy()
    return int(value) if isinstance(value, _WHOLE) else np.float32(value)


class _Call:
    """The words of one launch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.words: list[Any] = []
        self._held: list[Tensor] = []  # Until the launch is queued. After it, the stream keeps their memory in order.

    def added(self, value: Any) -> Kind:
        if isinstance(value, Tensor):
            return self._array(value, value.shape, _numpy_dtype(value.dtype))
        if isinstance(value, tuple):
            return TupleKind(type(value), tuple(map(self.added, value)))
        if isinstance(value, np.ndarray):
            return self._array(_constant(value, self.device), value.shape, value.dtype, constant=True)
        if isinstance(value, Records):
            return self._array(value.content, value.content.shape[:1], value.dtype)
        kind = int if isinstance(value, _WHOLE) else float
        self.words.append(kind(value))
        return kind

    def _array(self, memory: Tensor, shape: tuple[int, ...], dtype: np.dtype, constant: bool = False) -> ArrayKind:
        if memory.device != self.device:  # One wild address would end all work on the card.
            raise RuntimeError(f"Expected all tensors on {self.device}, but one is on {memory.device}.")
        self._held.append(memory := memory.contiguous())
        self.words += array_words(memory.data_ptr(), shape, dtype.itemsize)
        return ArrayKind(dtype, len(shape), constant)


def _constant(array: np.ndarray, device: torch.device) -> Tensor:
    key = id(array), device
    if key not in _constants:
        copy = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8)).to(device)
        _constants.setdefault(key, copy)  # Another thread may have launched with its own copy by now.
        weakref.finalize(array, _constants.pop, key, None)
    return _constants[key]


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return torch.empty(0, dtype=dtype).numpy().dtype
