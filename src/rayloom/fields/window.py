"""BARF's coarse-to-fine window (Lin et al. 2021, equation 14), for the octaves of an encoding or a grid's levels."""

import math

import torch
from torch import Tensor


def window(opening: float, bands: int) -> Tensor:
    """A weight for each band, coarsest first. As `opening` goes from 0 to 1, one after the other rises from 0 to 1."""
    return (1 - torch.cos(math.pi * (opening * bands - torch.arange(bands)).clamp(0, 1))) / 2
