"""Encodings that let a small network follow fine detail."""

import math
from typing import Literal, assert_never

import torch
from torch import Tensor, nn

FixedEncoding = Literal["none", "basic", "positional", "gaussian"]
Encoding = Literal[FixedEncoding, "hash"]


class FourierFeatures(nn.Module):
    """v -> (v, sin(v F), cos(v F)) for a fixed (dimensions, n) matrix F, in radians, saved with the weights.

    Without v itself, the dot product of two encodings depends only on the difference of their points.
    """

    frequencies: Tensor

    def __init__(self, frequencies: Tensor, *, with_input: bool = True) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies)
        self.with_input = with_input
        self.width = frequencies.shape[0] * with_input + 2 * frequencies.shape[1]

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Only the result is rounded to `dtype`: an angle of 500 in bfloat16 is no angle at all."""
        angles = values @ self.frequencies
        return torch.cat([values.to(dtype)] * self.with_input + [angles.sin().to(dtype), angles.cos().to(dtype)], -1)


def positional_encoding(dimensions: int, octaves: int) -> FourierFeatures:
    """The frequencies 1, 2, 4... along each axis: NeRF's equation 4, without the pi, as in its authors' code."""
    return FourierFeatures(_along_each_axis(2.0 ** torch.arange(octaves), dimensions))


def fourier_features(encoding: FixedEncoding, dimensions: int, scale: float, count: int) -> FourierFeatures:
    """The mappings of Tancik et al. (2020, section 6.1), with about `count` frequencies, for values from -1 to 1.

    `scale` is in cycles over that whole span: the highest positional frequency, or the Gaussian's deviation.
    """
    match encoding:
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
