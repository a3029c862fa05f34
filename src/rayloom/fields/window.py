"""BARF's coarse-to-fine window (Lin et al. 2021, equation 14), for the octaves of an encoding or a grid's levels."""

import math

import torch
from torch import Tensor

from rayloom.kernels.hashgrid import FEATURES


def window(opening: float, bands: int) -> Tensor:
    """A weight for each band, coarsest first. As `opening` goes from 0 to 1, one after the other rises from 0 to 1."""
    return (1 - torch.cos(math.pi * (opening * bands - torch.arange(bands)).clamp(0, 1))) / 2


def grid_window(opening: float, levels: int) -> Tensor:
    """A weight for each feature of a hash grid. Its coarsest level is always open, as bare coordinates would be."""
    return torch.cat([torch.ones(1), window(opening, levels - 1)]).repeat_interleave(FEATURES)
