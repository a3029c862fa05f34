"""The life cycle of a correction. Its hooks stand in the order in which they are called, and all are optional."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from torch import Tensor, nn

from rayloom.geometry.space import Space
from rayloom.methods.steps import Batch, Draw, Moment, Outcome
from rayloom.rendering.model import Capture
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import Samples

Backward = Callable[[Batch], Outcome]
Aim = Callable[[np.ndarray], None]  # Makes training draw from cameras with these (photos, 4, 4) `field_from_camera`.

RENDERING_HOOKS = ("tie", "adjust")  # A fused kernel cannot call these, so it must know the correction that has them.


class Corrected(Protocol):
    """What corrections ask of a method."""

    space: Space
    settings: Any

    def count_channels(self) -> int: ...

    def set_frequency_window(self, opening: float) -> None: ...

    def render_rays(self, rays: Rays) -> Rendered: ...


class Correction(nn.Module):
    """Explains a flaw of single photos, so that the scene need not. `Rays.photos` count through `capture.train`."""

    Settings: ClassVar[Any]  # A frozen dataclass of its own. These become flags of every method.

    @classmethod
    def defaults(cls, asked: Any, usual: Mapping[str, Any], space: Space) -> dict[str, Any]:
        """What should differ from the method's `usual` defaults, given the settings that were `asked` for."""
        return {}

    @classmethod
    def create(cls, method: Corrected, capture: Capture) -> Self | None:
        """One for these photos, or None if the method's settings do not ask for it."""
        raise NotImplementedError

    def loaded(self, method: Corrected) -> None:
        """Stored tensors are in place."""

    def start(self, aim: Aim) -> None:
        """Training begins or resumes."""

    # Each step.

    def prepare(self, method: Corrected, moment: Moment) -> None:
        """Before the batch is drawn."""

    def correct(self, draw: Draw) -> None:
        """Change the whole batch in place, before ranks share it out."""

    def backward(self, method: Corrected, proceed: Backward, batch: Batch) -> Outcome:
        """Add a loss of its own, or change what the method learns from. `proceed` adds the method's gradient."""
        return proceed(batch)

    def tie(self, rays: Rays, samples: Samples, points: Tensor) -> Tensor:
        """The samples' `points`, with a gradient for its parameters."""
        return points

    def adjust(self, rays: Rays, sums: Tensor, alpha: Tensor) -> Tensor:
        """The composited values (n, channels) of training rays, as their photos show them."""
        return sums

    def observe(self, draw: Draw, colours: Tensor) -> None:
        """The whole batch has been rendered."""

    def learning_rate(self, moment: Moment) -> float:
        """Of its parameters, whatever suits the field's."""
        return 0.01 * (1 - 0.99 * moment.progress)

    def finish(self, aim: Aim) -> None:
        """The optimiser has stepped."""

    # Saving.

    def recorded(self, capture: Capture) -> Capture:
        """The capture that the run's record should hold."""
        return capture

    def training_state(self) -> dict[str, Tensor]:
        """What resuming needs besides its `state_dict`."""
        return {}
