"""What a method is: the parts of this package and of `rendering/`, put together.

BaseMethod    what a run holds, whether it marches rays or not: corrections, a viewing state, hooks for storing
FieldMethod   that, with a field, a marcher and the ray penalties, trained by autograd on batches of rays
Method        that, with a Huber loss and annealed steps. It lacks only `field`
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.devices.computing import torch_threads
from rayloom.geometry.space import Space
from rayloom.methods import schedules
from rayloom.methods.corrections import CORRECTIONS, CorrectionSettings
from rayloom.methods.corrections.appearance import relit
from rayloom.methods.corrections.poses import WindowSettings
from rayloom.methods.losses import (
    HuberSettings,
    PenaltySettings,
    back_propagate,
    huber_loss,
    loss_defaults,
    ray_penalties,
)
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import RayTrainable, Trainable
from rayloom.rendering.marcher import Marched, Marcher
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import Samples
from rayloom.rendering.volume import BackwardSettings, Renderable, Trace


class Viewing(NamedTuple):
    """What frames show of a scene that differs between its photos."""

    appearance: Tensor | None = None  # An embedding. None is the first photo's.
    time: float | None = None  # None is the first instant, for frames that do not choose their own.


class BaseMethod(Trainable, Renderable):
    moves: ClassVar[bool] = False  # Whether the scene depends on time. If so, `meet` sets `time_span`.
    time_span: tuple[float, float] | None = None
    viewing = Viewing()
    preview_size = 200  # The longest side of the picture that training leaves in the run folder.

    def set_up(self, capture: Capture, points: np.ndarray | None = None) -> None:
        """Follows the constructor: `meet`, and then those corrections whose settings the method has."""
        self.meet(capture, points)
        method: Any = self
        for name, kind in CORRECTIONS.items():
            if isinstance(self.settings, kind.Settings) and (correction := kind.create(method, capture)) is not None:
                self.add_module(name, correction)
        self.register_load_state_dict_post_hook(_tell_corrections)

    def meet(self, capture: Capture, points: np.ndarray | None = None) -> None:
        """Make what depends on the photos. It follows the constructor, for a new run and for one that is opened.

        `Rays.photos` count through `capture.train`. Only a new run has `points`: the scene's own, in the world.
        """

    def check_memory(self) -> None:
        """Refuse a new run that will outgrow this machine. Nothing has been written or replaced yet."""

    def make_room(self, stored: Mapping[str, np.ndarray]) -> None:
        """If training changes the shapes of tensors, take those of `stored`, or raise ValueError. It is loaded next."""

    def describe(self) -> dict[str, Any]:
        """What `rayloom info` says about the model, besides its settings."""
        return {}

    @property
    def varies(self) -> bool:
        """Whether each photo showed a scene of its own, so that the photos are no guide to what is rendered."""
        return self.moves or "appearance" in self.photo_corrections

    @property
    def period(self) -> tuple[float, float] | None:
        """The first and the last instant, unless the model is still or is held still."""
        return self.time_span if self.viewing.time is None else None

    def under(self, light: str | Tensor) -> Self:
        """The same model, with the same tensors, under another appearance embedding or that of a named photo."""
        appearance: Any = self.photo_corrections.get("appearance")
        if appearance is None:
            raise RayloomError("This model has only one light. Leave out `light=`, or train with `wild=True`.")
        return self._viewed(appearance=appearance.named(light) if isinstance(light, str) else light)

    def at(self, time: float) -> Self:
        """The same model, with the same tensors, held still at an instant. Beyond its period it stays as it ended."""
        if self.period is None:
            raise RayloomError("This model does not move. Leave out `time=`, or train with `method='deform'`.")
        if math.isnan(time):
            raise RayloomError("`time=` must be a number.")
        return self._viewed(time=min(max(time, self.period[0]), self.period[1]))

    def appearance_embeddings(self, photos: Tensor | None = None) -> Tensor | None:
        """That of each of `photos`, or without them the one that is viewed. None unless the run is wild."""
        if (appearance := self.photo_corrections.get("appearance")) is None:
            return None
        embeddings, viewed = appearance(), self.viewing.appearance
        if photos is not None:
            return embeddings.index_select(0, photos)
        return embeddings[:1] if viewed is None else viewed.to(embeddings)[None]

    def _viewed(self, **changes: Any) -> Self:
        other = copy.copy(self)
        other.viewing = self.viewing._replace(**changes)
        return other


def _tell_corrections(method: Any, _: object) -> None:
    for correction in method.photo_corrections.values():
        correction.loaded(method)


class FieldMethod(Marched, RayTrainable, BaseMethod):
    @dataclass(frozen=True)
    class Settings(CorrectionSettings, PenaltySettings, Marcher.Settings, RayTrainable.Settings):
        head_start: bool = True
        """Begin with some density round the sparse points, if the scene has any."""

    # If set, each thread trains on its own pieces of a batch, which is faster. The loss must then be a sum over rays
    # that changes no state, and draws nothing from PyTorch's shared generator.
    samples_in_a_piece: int | None = None
    penalty_ramp = 1.0

    def prepare(self, moment: Moment) -> None:
        """Called before every step."""
        self.penalty_ramp = schedules.penalty_ramp(moment)

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """The loss, summed over the rays, and what was rendered for them."""
        raise NotImplementedError

    def penalty(self, trace: Trace) -> Tensor:
        """The part of the loss that is not about colour. By default: distortion, sparsity and crowding."""
        return ray_penalties(self.settings, trace, self.penalty_ramp)

    def backward(self, batch: Batch) -> Outcome:
        pieces = self.samples_in_a_piece and self.settings.batch // self.samples_in_a_piece
        return back_propagate(self, self.loss, batch, pieces)

    def learn(self, batch: Batch) -> Outcome:
        if not (self.samples_in_a_piece and "appearance" in self.photo_corrections):
            return super().learn(batch)
        with torch_threads(1):  # After the few operations on whole rays, PyTorch's threads would spin on our cores.
            return super().learn(batch)

    # Where corrections enter rendering.

    def points_of(self, rays: Rays, samples: Samples) -> Tensor:
        points = samples.points
        for correction in self.photo_corrections.values():
            points = correction.tie(rays, samples, points)
        return points

    def shaded(self, rays: Rays, sums: Tensor, alpha: Tensor, disparity: Tensor) -> Rendered:
        if rays.photos is not None:
            for correction in self.photo_corrections.values():
                sums = correction.adjust(rays, sums, alpha)
        elif (embedding := self.appearance_embeddings()) is not None:
            sums = relit(embedding, sums, alpha)
        return super().shaded(rays, sums, alpha, disparity)

    def viewed_field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        (density, values), embedding = self.field(points, directions), self.appearance_embeddings()
        return density, values if embedding is None else relit(embedding, values, torch.ones_like(density))


class Method(FieldMethod):
    """A PyTorch module. With only `field` filled in, it is marched, composited and trained like the default method."""

    @dataclass(frozen=True)
    class Settings(BackwardSettings, schedules.AnnealSettings, HuberSettings, WindowSettings, FieldMethod.Settings):
        """Each of these is stored with a run, and is a flag of `rayloom train`."""

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """The settings that should differ for this scene and for so many seconds of training on two cores."""
        return loss_defaults(space)

    def prepare(self, moment: Moment) -> None:
        """Called before every step. It anneals the steps along rays, and refreshes the occupancy grid."""
        super().prepare(moment)
        self.marcher.coarseness = schedules.annealed_coarseness(self.settings, moment)
        self.refresh_occupancy(moment)

    def refresh_occupancy(self, moment: Moment) -> None:
        if schedules.refresh_is_due(moment.step):
            self.marcher.refresh(self.density, moment.rng)

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """The Huber loss of the colours plus `penalty`, summed over the rays, and what was rendered for them."""
        loss, outcome = huber_loss(self.settings, trace := self.trace(batch.rays), batch)
        return loss + self.penalty(trace), outcome
