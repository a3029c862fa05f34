"""The values that a training step passes round."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rayloom.rendering.rays import Rays


class Moment(NamedTuple):
    """Where training stands."""

    step: int  # From 0.
    progress: float  # From 0 to 1 over the budget.
    rng: np.random.Generator  # Depends only on the run's seed and the step, and so does PyTorch's generator.
    # Makes these tensors the same in all processes of a run, for a choice that rounding must not tip in only one.
    agree: Callable[[Sequence[Tensor]], None] = lambda _: None


class Batch(NamedTuple):
    """Training rays, and the colours that they should get."""

    rays: Rays
    targets: Tensor  # (n, 3): the photos' pixels, laid over...
    backgrounds: Tensor  # (n, 3): ...these colours, over which the rendered rays must be laid too.

    def pick(self, which: slice | Tensor) -> "Batch":
        return Batch(self.rays.pick(which), self.targets[which], self.backgrounds[which])


class Draw(NamedTuple):
    """A batch as the ray sampler drew it."""

    batch: Batch
    tiles: Any  # Of the photos, for each ray: an array on the CPU, and a tensor on a GPU.
    new_pass: bool = False  # Whether the sampler has just begun another pass over the photos.


class Outcome(NamedTuple):
    """What was rendered for a batch. It steers the choice and the number of the next steps' rays."""

    colours: Tensor  # (n, 3), over the batch's backgrounds, without gradients.
    samples: int  # Queries of the field.
