"""Encodings that let a small network follow fine detail."""

import torch
from torch import Tensor, nn


class FourierFeatures(nn.Module):
    """v -> (v, sin(v F), cos(v F)) for a fixed (dimensions, n) matrix F, in radians, saved with the weights."""

    frequencies: Tensor

    def __init__(self, frequencies: Tensor) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies)
        self.width = frequencies.shape[0] + 2 * frequencies.shape[1]

    def forward(self, values: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """Only the result is rounded to `dtype`: an angle of 500 in bfloat16 is no angle at all."""
        angles = values @ self.frequencies
        return torch.cat([values.to(dtype), angles.sin().to(dtype), angles.cos().to(dtype)], -1)


def positional_encoding(dimensions: int, octaves: int) -> FourierFeatures:
    """The frequencies 1, 2, 4... along each axis: NeRF's equation 4, without the pi, as in its authors' code."""
    return FourierFeatures(torch.kron(2.0 ** torch.arange(octaves)[None], torch.eye(dimensions)))
