"""Tasks: measurements, and the forward model that would make them of a signal.

points: (n, dimensions), along the array's axes, in a box whose longest side is 1. values: (n, channels), the signal
at those points. A `Field` gives the one for the other.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.research.signals.network import Output
from rayloom.research.signals.radon import Projector, ramp_filtered
from rayloom.training.metrics import psnr_of

Kind = Literal["image", "shape", "ct", "mri"]
Field = Callable[[Tensor], Tensor]


def extent_of(shape: Sequence[int]) -> tuple[float, ...]:
    return tuple(side / max(shape) for side in shape)


def grid_points(shape: Sequence[int], extent: Sequence[float] | None = None) -> Tensor:
    """The centres of a grid's cells, in the order of its array."""
    sides = zip(shape, extent or extent_of(shape), strict=True)
    return torch.cartesian_prod(*((torch.arange(n) + 0.5) * (side / n) for n, side in sides)).view(-1, len(shape))


def within(points: Tensor, shape: Sequence[int], radius: float) -> Tensor:
    """(n, 1): whether points are within `radius` of a scan's axis of rotation."""
    axis = points.new_tensor([(side // 2 + 0.5) / max(shape) for side in shape])
    return (points - axis).square().sum(1, keepdim=True) <= radius**2


def decibels(error: Tensor, peak: float = 1) -> float:
    """The PSNR of these differences."""
    return psnr_of(float(error.abs().square().mean()) / peak**2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    shape: tuple[int, ...]  # The grid that the signal is naturally sampled on.
    points: Tensor  # Where the forward model needs the signal.
    measurements: Tensor  # Along the first axis lie those that can be held out one by one.
    truth: Tensor | None = None  # (*shape, channels), if it is known.
    unit: float = 1  # What a value of 1 stands for in the input.
    radius: float | None = None  # Of a scan's field of view, if the signal is taken as 0 beyond it.

    kind: ClassVar[Kind]
    pointwise: ClassVar[bool] = False  # Whether each measurement needs one point, so that a step can take a few.
    metric: ClassVar[str] = "psnr"

    def measure(self, values: Tensor) -> Tensor:
        """The forward model."""
        raise NotImplementedError

    def pick(self, which: Tensor | slice) -> Self:
        """The task of only the measurements with these indices."""
        raise NotImplementedError

    @property
    def channels(self) -> int:
        return 1

    @property
    def output(self) -> Output:
        """The activation that keeps values in their range."""
        return "softplus"

    def error(self, values: Tensor) -> Tensor:
        """The mean loss."""
        return functional.mse_loss(self.measure(values), self.measurements)

    def loss(self, field: Field) -> Tensor:
        return self.error(field(self.points))

    def score(self, values: Tensor) -> float:
        """The `metric` of the measurements. Higher is better."""
        return decibels(self.measure(values) - self.measurements, float(self.measurements.abs().max()) or 1)

    def likeness(self, signal: Tensor, truth: Tensor) -> float:
        """The `metric` of the signal itself."""
        return decibels(signal - truth)

    def spare(self, every: int) -> Tensor:
        """Which measurements to hold out, if it is one in `every`. They are the same whatever the seed."""
        return torch.from_numpy(np.random.default_rng(0).permutation(len(self.measurements)) % every == 0)

    def split(self, held: Tensor) -> tuple[Self, Self]:
        """The measurements for which `held` is False, and those for which it is True."""
        if held.all() or not held.any():
            raise RayloomError(f"There are too few measurements to hold some out: {len(held)}. Hold out another share.")
        return self.pick((~held).nonzero()[:, 0]), self.pick(held.nonzero()[:, 0])

    def to(self, where: torch.device | torch.dtype | str) -> Self:
        truth = None if self.truth is None else self.truth.to(where)
        return replace(self, points=self.points.to(where), measurements=self.measurements.to(where), truth=truth)


@dataclass(frozen=True, eq=False, kw_only=True)
class Pixels(Task):
    """A picture, some or all of whose pixels are seen."""

    kind: ClassVar[Kind] = "image"
    pointwise = True

    @classmethod
    def of(cls, picture: ArrayLike | Tensor) -> Self:
        """`picture` is (height, width) or (height, width, channels), from 0 to 1."""
        truth = torch.atleast_3d(torch.as_tensor(picture, dtype=torch.float32))
        shape = tuple(truth.shape[:-1])
        return cls(shape=shape, points=grid_points(shape), measurements=truth.flatten(0, -2), truth=truth)

    @property
    def channels(self) -> int:
        return self.measurements.shape[1]

    @property
    def output(self) -> Output:
        return "sigmoid"

    def measure(self, values: Tensor) -> Tensor:
        return values

    def pick(self, which: Tensor | slice) -> Self:
        return replace(self, points=self.points[which], measurements=self.measurements[which])

    def score(self, values: Tensor) -> float:
        return self.likeness(values, self.measurements)

    def likeness(self, signal: Tensor, truth: Tensor) -> float:
        return decibels(signal.clamp(0, 1) - truth)

    def off_lattice(self, stride: int) -> Tensor:
        """Which pixels are not in every `stride`-th row and column."""
        return ((self.points * max(self.shape)).long() % stride).any(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Occupancy(Pixels):
    """A solid: points that are inside (1) or outside (0). The signal is the logit of being inside."""

    origin: tuple[float, ...]  # A point p lies at origin + length * p in the input's frame.
    length: float

    kind, metric = "shape", "iou"

    @property
    def output(self) -> Output:
        return "linear"

    def error(self, values: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(values, self.measurements)

    def likeness(self, signal: Tensor, truth: Tensor) -> float:
        return float(((signal > 0) & (truth > 0)).sum() / ((signal > 0) | (truth > 0)).sum().clamp(min=1))


@dataclass(frozen=True, eq=False, kw_only=True)
class Projections(Task):
    """Computed tomography. A measurement is a projection: line integrals, in lengths of the picture's longest side."""

    projector: Projector

    kind = "ct"

    @classmethod
    def of(cls, picture: ArrayLike | Tensor, angles: ArrayLike) -> Self:
        """Simulate a scan of a (height, width) picture, from these angles in degrees."""
        truth = torch.as_tensor(picture, dtype=torch.float32)
        shape = tuple(truth.shape)
        projector = Projector(shape, np.asarray(angles, float), math.ceil(math.sqrt(2) * max(shape)))
        sinogram = projector(truth) / max(shape)
        return cls(
            shape=shape, points=grid_points(shape), measurements=sinogram, truth=truth[..., None], projector=projector
        )

    def measure(self, values: Tensor) -> Tensor:
        seen = values * within(self.points, self.shape, self.radius) if self.radius else values
        return self.projector(seen.reshape(self.shape)) / max(self.shape)

    def pick(self, which: Tensor | slice) -> Self:
        projector = replace(self.projector, angles=torch.tensor(self.projector.angles)[which].numpy())
        return replace(self, measurements=self.measurements[which], projector=projector)

    def error(self, values: Tensor) -> Tensor:
        """Weighed by the ramp filter, so that detail is learnt as fast as the rough form.

        If all angles were seen, it would be the picture's own mean squared error.
        """
        residual = self.measure(values) - self.measurements
        return math.pi * (residual * ramp_filtered(residual)).sum(1).mean()

    def spare(self, every: int) -> Tensor:
        ranks = np.argsort(np.argsort(self.projector.angles % 180))
        return torch.from_numpy(ranks % every == min(every, len(ranks)) // 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectrum(Task):
    """Magnetic resonance imaging. A measurement is a coefficient of the orthonormal Fourier transform, as two numbers.

    The signal has one channel if it is real and not negative, and otherwise its real and imaginary parts.
    """

    indices: Tensor  # Into the flattened transform, which starts with frequency 0.
    real: bool

    kind = "mri"

    @property
    def channels(self) -> int:
        return 1 if self.real else 2

    @property
    def output(self) -> Output:
        return "softplus" if self.real else "linear"

    def measure(self, values: Tensor) -> Tensor:
        signal = values if self.real else torch.view_as_complex(values.contiguous())
        return torch.view_as_real(torch.fft.fftn(signal.reshape(self.shape), norm="ortho")).reshape(-1, 2)[self.indices]

    def pick(self, which: Tensor | slice) -> Self:
        return replace(self, measurements=self.measurements[which], indices=self.indices[which])

    def likeness(self, signal: Tensor, truth: Tensor) -> float:
        return decibels((signal - truth).norm(dim=-1))

    def spare(self, every: int) -> Tensor:
        """Opposite frequencies say much the same, so they go together. The lowest, which no scan omits, all stay."""
        indices = self.indices.numpy()
        pairs = np.unique(np.minimum(indices, opposites(self.shape)[indices]), return_inverse=True)[1]
        radii = radial_frequencies(self.shape).ravel()[indices]
        outer = np.random.default_rng(0).permutation(np.unique(pairs[radii > np.quantile(radii, 0.1)]))
        return torch.from_numpy(np.isin(pairs, outer[: (pairs.max() + 1) // every]))

    def zero_filled(self) -> Tensor:
        """The classical reconstruction, which takes every other coefficient as 0. Complex."""
        flat = self.measurements.new_zeros(math.prod(self.shape), 2).index_put((self.indices,), self.measurements)
        if self.real:
            mirrored = torch.from_numpy(opposites(self.shape))[self.indices]
            flat[mirrored] = self.measurements * self.measurements.new_tensor([1, -1])
        return torch.fft.ifftn(torch.view_as_complex(flat).view(self.shape), norm="ortho")


def opposites(shape: Sequence[int]) -> np.ndarray:
    """For each index of a flattened Fourier transform, that of the opposite frequency."""
    return np.roll(np.flip(np.arange(math.prod(shape)).reshape(shape)), 1, tuple(range(len(shape)))).ravel()


def radial_frequencies(shape: Sequence[int]) -> np.ndarray:
    """In cycles a pixel."""
    return np.linalg.norm(np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij"), axis=0)
