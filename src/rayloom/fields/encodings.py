"""Encodings that let a small network follow fine detail."""

import math
from collections.abc import Sequence
from typing import Literal, assert_never

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.window import grid_window, window

Encoding = Literal["none", "basic", "positional", "gaussian", "hash"]

_LEVELS, _COARSEST, _TABLE_SIZE = 8, 8, 2**19


class FourierFeatures(nn.Module):
    """v -> (v, sin(v F), cos(v F)) for a fixed (dimensions, n) matrix F, in radians, saved with the weights.

    Without v itself, the dot product of two encodings depends only on the difference of their points.
    """

    frequencies: Tensor

    def __init__(self, frequencies: Tensor, *, with_input: bool = True) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies)
        self.with_input = with_input
        self.window: Tensor | None = None  # A weight for each frequency, while detail is held back.
        self.width = frequencies.shape[0] * with_input + 2 * frequencies.shape[1]

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Only the result is rounded to `dtype`: bfloat16 would round an angle of 500 by a whole radian."""
        angles = values @ self.frequencies
        waves = [wave if self.window is None else wave * self.window for wave in (angles.sin(), angles.cos())]
        return torch.cat([part.to(dtype) for part in [values] * self.with_input + waves], -1)

    def set_frequency_window(self, opening: float) -> None:
        """BARF's window: the frequencies fade in from the lowest to the highest."""
        sizes, bands = self.frequencies.norm(dim=0).unique(return_inverse=True)
        self.window = window(opening, len(sizes)).to(bands.device)[bands] if opening < 1 else None


class HashFeatures(nn.Module):
    """A hash grid over the box from -`extent` to `extent`, of up to three axes, with `finest` cells in 2 units."""

    def __init__(self, extent: Sequence[float], finest: float) -> None:
        super().__init__()
        x, y, z = (*extent[::-1], 0, 0)[:3]  # Its entries lie side by side along x, and an array's along the last axis.
        self.grid = HashGrid((x, y, z), np.geomspace(min(_COARSEST, finest / 2), finest, _LEVELS).tolist(), _TABLE_SIZE)
        self.extent, self.width = extent, self.grid.width
        self.window: Tensor | None = None

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        features = self.grid(self.places(values))
        return (features if self.window is None else features * self.window).to(dtype)

    def places(self, values: Tensor) -> Tensor:
        return functional.pad((values + values.new_tensor(self.extent)).flip(1) / 2, (0, 3 - len(self.extent)))

    def set_frequency_window(self, opening: float) -> None:
        self.window = grid_window(opening, _LEVELS).to(self.grid.table.device) if opening < 1 else None


def positional_encoding(dimensions: int, octaves: int) -> FourierFeatures:
    """The frequencies 1, 2, 4... along each axis: NeRF's equation 4, without the pi, as in its authors' code."""
    return FourierFeatures(_along_each_axis(2.0 ** torch.arange(octaves), dimensions))


def encoder(encoding: Encoding, extent: Sequence[float], scale: float, count: int) -> FourierFeatures | HashFeatures:
    """The mappings of Tancik et al. (2020), with about `count` frequencies, or the hash grid.

    Values lie between -`extent` and `extent`, which is at most 1. `scale` is counted from -1 to 1: the cycles of the
    highest positional frequency or of the Gaussian's deviation, or the finest cells.
    """
    dimensions = len(extent)
    match encoding:
        case "hash":
            return HashFeatures(extent, scale)
        case "none":
            return positional_encoding(dimensions, 0)
        case "basic":
            cycles = torch.eye(dimensions)
        case "positional":
            cycles = _along_each_axis(scale ** torch.linspace(0, 1, max(2, count // dimensions)), dimensions)
        case "gaussian":
            cycles = scale * torch.randn(dimensions, count)
        case _:
            assert_never(encoding)
    return FourierFeatures(math.pi * cycles, with_input=False)


def _along_each_axis(frequencies: Tensor, dimensions: int) -> Tensor:
    return torch.kron(frequencies[None], torch.eye(dimensions))
