"""What training asks of that which it trains: a method, or a stage of a bake."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from rayloom.base.settings import Positive, Share
from rayloom.fields.base import SceneModule
from rayloom.geometry.space import Triple
from rayloom.methods.corrections.base import Backward, Correction
from rayloom.methods.schedules import batch_ramp, linear_decay
from rayloom.methods.steps import Batch, Moment, Outcome

BatchSize = Annotated[int, Field(ge=64, le=2**24)]


class Trainable(SceneModule):
    """Parameters with a schedule. It assumes neither a field nor rays."""

    adam: tuple[float, ...] = ()  # Adam's two betas and its epsilon, if the usual ones will not do.

    @property
    def photo_corrections(self) -> dict[str, Correction]:
        return {name: part for name, part in self._modules.items() if isinstance(part, Correction)}

    def prepare(self, moment: Moment) -> None:
        """Called before every step."""

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        """For the parameter of this name."""
        raise NotImplementedError

    def rate_of(self, parameter: str, moment: Moment) -> float:
        """`learning_rate`, except that a correction has its own."""
        owner = self._modules.get(parameter.partition(".")[0])
        return owner.learning_rate(moment) if isinstance(owner, Correction) else self.learning_rate(parameter, moment)


class RayTrainable(Trainable):
    """Learns from batches of rays, which are drawn from all the photos at once."""

    @dataclass(frozen=True)
    class Settings:
        learning_rate: Positive = 0.01
        """At its highest."""
        batch: BatchSize = 2**16
        """Queries of the field in a step. The number of rays adapts."""
        focus: Share = 0.65
        """Importance sampling: the share of rays that are drawn in proportion to their last error."""

    backdrop: Triple | None = None  # A colour to train over, in place of random ones.
    photo_chances: np.ndarray | None = None  # For each photo, that a ray drawn from it is trained on in this step.

    def backward(self, batch: Batch) -> Outcome:
        """Add the gradient of the loss to every parameter's `grad`."""
        raise NotImplementedError

    def learn(self, batch: Batch) -> Outcome:
        """A step's gradient: `backward`, inside that of each correction."""
        backward: Backward = self.backward
        model: Any = self
        for correction in self.photo_corrections.values() if len(batch.targets) else ():
            backward = partial(correction.backward, model, backward)
        return backward(batch)

    def batch_samples(self, moment: Moment) -> float:
        """How many samples the next step should take."""
        return self.settings.batch * batch_ramp(moment)

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        """For the parameter of this name. By default a short warm-up, and a straight descent to a hundredth."""
        return linear_decay(self.settings.learning_rate, moment)
