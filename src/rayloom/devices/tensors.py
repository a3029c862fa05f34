"""Making tensors on a device, moving them, and reading them back."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

CPU = torch.device("cpu")

Value = TypeVar("Value")


def blank(shape: int | tuple[int, ...], device: torch.device, dtype: str = "float32") -> Tensor:
    """Not yet filled in. On the CPU it comes from NumPy, which gives it huge pages."""
    if device == CPU:
        return torch.from_numpy(np.empty(shape, dtype))
    return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def moved(value: Value, device: torch.device) -> Value:
    """A tensor, or a tuple with all its tensors, on `device`."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(part, device) for part in value)  # type: ignore[return-value]
    return value.to(device) if isinstance(value, Tensor) else value  # type: ignore[return-value]


def on_host(values: Tensor | np.ndarray) -> np.ndarray:
    """The same memory if it is the CPU's, else a copy."""
    return values.detach().cpu().contiguous().numpy() if isinstance(values, Tensor) else values


def generator_on(device: torch.device, rng: np.random.Generator) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


def fast_dtype(device: torch.device) -> torch.dtype:
    """What a GPU's tensor cores multiply without scaling: bfloat16 has float32's range. Cards before Ampere lack it."""
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float32


class Delayed:
    """Reads numbers from a GPU one call late, so that the host never waits for work that it has only just queued."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, Any] | None = None

    def __deepcopy__(self, _: object) -> "Delayed":
        return Delayed()  # Events cannot be copied.

    def __call__(self, numbers: Tensor) -> list[float]:
        """The numbers of the call before. The first call has to wait for its own."""
        copy, arrived = numbers.detach().to(CPU, non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(numbers.device))
        (copy, arrived), self._last = self._last or (copy, arrived), (copy, arrived)
        arrived.synchronize()
        return copy.tolist()
