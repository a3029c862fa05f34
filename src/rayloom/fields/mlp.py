"""Ordinary multilayer perceptrons. Their weights are float32, and they compute in the precision of their input."""

import math
from collections.abc import Callable
from functools import cache
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayloom.devices.tensors import CPU, fast_dtype

Precision = Literal["auto", "float32", "bfloat16"]

ROWS_AT_ONCE = 2048  # Few enough for a layer's input and output to stay in one core's cache.
_ROW_MULTIPLE = 64  # PyTorch compiles a bfloat16 product anew for each shape, so the shapes have to be few.


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Glorot's uniform weights and no bias, as in Keras."""
        nn.init.xavier_uniform_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, values: Tensor) -> Tensor:
        return functional.linear(values, self.weight.to(values.dtype), self.bias.to(values.dtype))


class MLP(nn.Module):
    """`depth` ReLU layers of `width`. The layer with the index `rejoin`, if there is one, also sees the input."""

    def __init__(self, inputs: int, width: int, depth: int, rejoin: int | None = None) -> None:
        super().__init__()
        self.rejoin = rejoin
        sizes = [inputs, *(width + inputs * (index == rejoin) for index in range(1, depth))]
        self.layers = nn.ModuleList(Linear(size, width) for size in sizes)

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs
        for index, layer in enumerate(self.layers):
            values = layer(torch.cat([inputs, values], -1) if index == self.rejoin else values).relu_()
        return values


class Siren(nn.Module):
    """`depth` layers of sin(omega (W x + b)) (Sitzmann et al. 2020). The first one's omega sets the bandwidth."""

    def __init__(self, inputs: int, width: int, depth: int, first_omega: float, omega: float) -> None:
        super().__init__()
        self.omegas = [first_omega] + [omega] * (depth - 1)
        layers = [Linear(size, width) for size in [inputs] + [width] * (depth - 1)]
        self.layers = nn.ModuleList(layers)
        for layer, bound in zip(layers, [1 / inputs] + [siren_bound(width, omega)] * (depth - 1), strict=True):
            nn.init.uniform_(layer.weight, -bound, bound)
        nn.init.uniform_(layers[0].bias, -math.pi / first_omega, math.pi / first_omega)  # Waves of every phase.

    def forward(self, values: Tensor) -> Tensor:
        for layer, omega in zip(self.layers, self.omegas, strict=True):
            values = (omega * layer(values)).sin()
        return values


def siren_bound(width: int, omega: float) -> float:
    """Weights that are uniform within this give angles of variance 1."""
    return math.sqrt(6 / width) / omega


@cache
def dtype_of(precision: Precision, device: torch.device = CPU) -> torch.dtype:
    """Auto is bfloat16 where the processor multiplies that itself. Elsewhere it would be slower than float32."""
    if precision == "auto" and device != CPU:
        return fast_dtype(device)
    if precision == "auto":
        able = torch.cpu.get_capabilities()
        precision = "bfloat16" if able.get("avx512_bf16") or able.get("amx_bf16") else "float32"
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def in_blocks(network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`network(*inputs)` for a network that treats each row by itself, in blocks of rows that suit a CPU."""
    if not inputs[0].is_cpu:
        return network(*inputs)
    count = len(inputs[0])
    if spare := -count % _ROW_MULTIPLE:
        inputs = tuple(functional.pad(rows, (0, 0, 0, spare)) for rows in inputs)
    parts = max(1, round(count / ROWS_AT_ONCE))
    size = max(1, -(-count // (parts * _ROW_MULTIPLE))) * _ROW_MULTIPLE
    return torch.cat([network(*block) for block in zip(*(rows.split(size) for rows in inputs), strict=True)])[:count]
