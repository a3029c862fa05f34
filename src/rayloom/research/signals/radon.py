"""The forward model of computed tomography. It is linear, so it has derivatives of every order."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rayloom.base.threads import over_spans
from rayloom.research.signals.kernels import radon

_SAMPLES_FOR_A_THREAD = 2**15


@dataclass(frozen=True, eq=False)
class Projector:
    """Pictures of `shape` -> sinograms (angles, detectors), as `skimage.transform.radon(...).T` makes them."""

    shape: tuple[int, ...]
    angles: np.ndarray  # Degrees.
    detectors: int

    def __call__(self, picture: Tensor) -> Tensor:
        return _Linear.apply(picture, self._project, self._back_project)

    def filtered_back_projection(self, sinogram: Tensor) -> Tensor:
        """The classical reconstruction, for angles that are spread evenly."""
        from skimage.transform import iradon  # Slow to import.

        (height, width), side = self.shape, max(self.shape)
        square = iradon(sinogram.cpu().numpy().T, self.angles, side, circle=False)
        return sinogram.new_tensor(square[side // 2 - height // 2 :, side // 2 - width // 2 :][:height, :width])

    def _project(self, picture: Tensor) -> Tensor:
        padded, turns = functional.pad(picture.detach(), (1, 1, 1, 1)).cpu().numpy(), self._turns()
        sinogram = np.empty((len(turns), self.detectors), padded.dtype)
        over_spans(lambda at: radon.project(padded, turns[at], sinogram[at]), len(turns), self._fewest_angles())
        return torch.from_numpy(sinogram).to(picture.device)

    def _back_project(self, sinogram: Tensor) -> Tensor:
        rows, turns = sinogram.detach().contiguous().cpu().numpy(), self._turns()

        def smear(at: slice) -> np.ndarray:
            padded = np.zeros([side + 2 for side in self.shape], rows.dtype)
            radon.back_project(padded, turns[at], rows[at])
            return padded[1:-1, 1:-1]

        return torch.from_numpy(np.sum(over_spans(smear, len(turns), self._fewest_angles()), 0)).to(sinogram.device)

    def _turns(self) -> np.ndarray:
        radians = np.deg2rad(self.angles, dtype=float)
        return np.column_stack([np.cos(radians), np.sin(radians)])

    def _fewest_angles(self) -> int:
        return -(-_SAMPLES_FOR_A_THREAD // math.prod(self.shape))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, operator: Any, adjoint: Any) -> Tensor:
        ctx.backwards = adjoint, operator
        return operator(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Linear.apply(gradient, *ctx.backwards), None, None


def ramp_filtered(sinogram: Tensor) -> Tensor:
    """Each projection convolved with the band-limited ramp of filtered back-projection."""
    detectors = sinogram.shape[1]
    length = 1 << (2 * detectors - 1).bit_length()
    return torch.fft.irfft(torch.fft.rfft(sinogram, length) * _ramp(length).to(sinogram))[:, :detectors]


@lru_cache(maxsize=4)
def _ramp(length: int) -> Tensor:
    """Made from its taps, because |frequency| itself would ignore the projection's mean."""
    lags = np.minimum(np.arange(length), length - np.arange(length))
    return torch.tensor(np.fft.rfft(np.where(lags == 0, 0.25, -(lags % 2) / (np.pi * lags.clip(1)) ** 2)).real)
