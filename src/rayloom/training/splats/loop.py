"""Training on photos: what a step of the optimisation loop is for Gaussians.

A step looks at every n-th pixel of one photo, from each corner in turn. Its pixels stay as sharp as the photo's, so
unlike a shrunken photo this is unbiased, and it makes room for many more steps.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros
from rayloom.geometry.lenses import aim_lenses
from rayloom.geometry.space import Triple
from rayloom.methods.splats.densification import densified
from rayloom.methods.splats.gaussians import ABSENT, columns
from rayloom.methods.splats.kernels import learning
from rayloom.methods.splats.kernels.descent import STATE_ROWS
from rayloom.methods.splats.kernels.layout import HARMONIC, LANES, OPACITY
from rayloom.methods.splats.method import Splats
from rayloom.methods.splats.rasteriser import Rasteriser
from rayloom.methods.steps import Moment
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, Counters, Step
from rayloom.training.loop import Resumable
from rayloom.training.optimising import optimise
from rayloom.training.ranks import ALONE
from rayloom.training.splats.sky import Sky

_DENSIFY_EVERY = 0.04  # Of the budget...
_EVIDENCE = 300  # ...but only after a pass over the photos, or so many of them.
_LOTTERY = 2**16
_RANDOM = 0.3  # The share of an object's steps that are over a random colour.


def strided(lens: np.ndarray, stride: int, left: int, top: int) -> np.ndarray:
    """The lens that sees every `stride`-th pixel, from that one on."""
    lens = lens.copy()
    for focal, centre, size, first in (("fx", "cx", "width", left), ("fy", "cy", "height", top)):
        lens[focal], lens[centre] = lens[focal][0] / stride, (lens[centre][0] - first - 0.5) / stride + 0.5
        lens[size] = -(-(lens[size][0] - first) // stride)
    return lens


def corner_of(turn: int, stride: int) -> tuple[int, int]:
    """Any `stride` squared turns in a row take each corner once, and so all of a photo's pixels."""
    return divmod(turn * (stride + 1) % stride**2, stride)


class PhotoTrainer(Resumable):
    """`optimiser` steps only the corrections. The Gaussians' Adam is part of their backward pass."""

    method: Splats

    def __init__(self, method: Splats, photos: Photos, backdrop: Triple | None, seed: int, counters: Counters) -> None:
        super().__init__(method, seed, counters, ALONE)
        self.photos, self._backdrop = photos, backdrop
        self._lenses, self._rasteriser = photos.lenses(method.space.field_from_world), Rasteriser()
        self._moments = aligned_zeros(len(method.chunks), STATE_ROWS, LANES)
        self._densified = np.zeros(2)  # The step and the progress at which that was last done.
        self._usual_error, self._sky = np.ones(1), Sky.find(photos, method.space)
        self._lottery = 1 - np.random.default_rng(seed).random(2 * _LOTTERY, np.float32)
        self._order: tuple[int, np.ndarray] = -1, np.zeros(0)
        self._exposure: Any = method.photo_corrections.get("exposure_gains")
        self._poses: Any = method.photo_corrections.get("poses")
        for correction in self._corrections:
            correction.start(self._aim)

    def run(self, budget: Budget) -> Iterator[Step]:
        return optimise(self._backward, self, self.method.rate_of, budget, self.counters, self.seed)

    def _backward(self, moment: Moment) -> float:
        method, settings, rng = self.method, self.method.settings, moment.rng
        self._densify_if_due(moment)
        for correction in self._corrections:
            correction.prepare(method, moment)
        self._moment, self._photo = moment, (photo := self._photo_of(moment.step))
        pixels = self.photos.image(photo).view(np.uint32)[..., 0]
        stride = min(max(1, round(math.sqrt(pixels.size / method.pixels_at(moment.progress)))), *pixels.shape)
        (left, top), luck = corner_of(moment.step // len(self.photos) + photo, stride), rng.integers(_LOTTERY)
        lens = strided(self._lenses[photo : photo + 1], stride, left, top)
        view = method.viewport(lens)._replace(
            harmonics=method.harmonics_at(moment.progress), dropout=np.float32(settings.dropout)
        )
        self._rasteriser.project(method.chunks.numpy(), lens, view, self._lottery[luck : luck + _LOTTERY])

        embedding = method.appearance_embeddings(torch.tensor([photo]))[0] if settings.wild else None  # type: ignore[index]
        shading = method.shading(self._background(rng), embedding)
        if exposure := self._exposure:
            gains = exposure.gains.numpy()[photo]
            shading = shading._replace(response=shading.response * gains[:, None])
        loss = method.loss_at(moment.progress, float(self._usual_error[0]))
        sums = self._rasteriser.learn(learning.Target(pixels, left, top, stride, shading), loss)

        count = max(1, int(sums[learning.COUNT]))
        if embedding is not None:
            embedding.backward(torch.tensor(sums[: learning.PHOTO_SUM] / count, dtype=torch.float32).view(3, 4))
        if exposure:
            exposure.sums.numpy()[photo] += sums[learning.PHOTO_SUM : learning.SQUARES].reshape(2, 3)
        error = sums[learning.SQUARES] / (3 * count)
        self._usual_error += 0.02 * (math.sqrt(error) + 1e-3 - self._usual_error)
        self.counters.rays += count
        return error

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        poses, rates = self._poses, self.method.rates_at(self._moment.progress, self._lenses["fx"][self._photo])
        wrench = self._rasteriser.descend(self._moments, rates, posed=poses is not None)
        if poses is not None and poses.rate:
            wrenches = torch.zeros(len(self.photos), 6)
            wrenches[self._photo] = torch.from_numpy(wrench)
            poses.back_propagate(wrenches)
        # A photo's own parameters get a gradient once in a pass, and Adam makes up for that with longer steps.
        self.optimiser.step(count, lambda name: learning_rate(name) / math.sqrt(min(len(self.photos), 100)))
        for correction in self._corrections:
            correction.finish(self._aim)

    def _photo_of(self, step: int) -> int:
        """Each pass takes the photos in an order of its own."""
        epoch, place = divmod(step, len(self.photos))
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, epoch, 1]).permutation(len(self.photos))
        if place == 0 and (exposure := self._exposure):
            exposure.estimate()
        return int(self._order[1][place])

    def _background(self, rng: np.random.Generator) -> Any:
        """Over a random colour, only the true alpha gives the right pixel. A real scene's is its mean colour."""
        space = self.method.space
        at_random = space.kind == "object" and rng.random() < _RANDOM
        return self._backdrop or (rng.random(3) if at_random else space.background)

    def _densify_if_due(self, moment: Moment) -> None:
        (step, progress), method = self._densified, self.method
        timely = abs(moment.progress - progress) > _DENSIFY_EVERY and moment.progress < method.settings.densify_until
        if timely and moment.step - step >= min(len(self.photos), _EVIDENCE):
            count = method.gaussians_at(moment.progress)
            if self._sky:
                haze = self._sky.haze_among(columns(method.chunks.numpy(), slice(HARMONIC)))
                method.chunks.numpy()[:, OPACITY][haze.reshape(-1, LANES)] = ABSENT
            chunks, self._moments = densified(method.chunks.numpy(), self._moments, count, float(method.near))
            method.chunks, self._densified[:] = torch.from_numpy(chunks), (moment.step, moment.progress)

    def _aim(self, field_from_camera: np.ndarray) -> None:
        aim_lenses(self._lenses, field_from_camera)

    def _own_state(self) -> dict[str, np.ndarray | Tensor]:
        return {"gaussians": self._moments, "densified": self._densified, "usual_error": self._usual_error}
