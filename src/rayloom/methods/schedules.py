"""What changes as training goes on, as functions of the `Moment`."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from rayloom.methods.steps import Moment

_WARM_UP_STEPS = 20
_FIRST_REFRESH = 64  # Before this step the field has not yet told matter from air.


@dataclass(frozen=True)
class AnnealSettings:
    haste: Annotated[float, Field(ge=1, le=16)] = 1
    """Training ends with steps along a ray that are so many times as long as a frame's."""
    growth: Annotated[float, Field(ge=1, le=16)] = 2
    """Step annealing: training begins with steps so many times as long as its last."""
    coarse_start: bool = True
    """The very first steps along a ray are up to 8 times as long."""


def annealed_coarseness(settings: AnnealSettings, moment: Moment) -> float:
    """How many times as long a step is. A young field is blurry, so long steps lose nothing."""
    early = settings.coarse_start * 8 * 0.5 ** (moment.step / 48)
    return settings.haste * max(1, early, settings.growth ** (1 - moment.progress / 0.7))


def penalty_ramp(moment: Moment) -> float:
    """From 0 to 1. Pulling weight together too early would fix surfaces in the wrong places."""
    return min(1, moment.progress / 0.4)


def batch_ramp(moment: Moment) -> float:
    """From a quarter to 1. Early gradients agree with each other, so more steps help more than larger ones."""
    return min(1, 0.25 + 2 * moment.progress)


def linear_decay(rate: float, moment: Moment) -> float:
    """A short warm-up to `rate`, and a straight descent to a hundredth."""
    return rate * min(1, (moment.step + 1) / _WARM_UP_STEPS) * (1 - 0.99 * moment.progress)


def refresh_is_due(step: int) -> bool:
    """Four times in each doubling of the steps, as the field changes ever more slowly, but at least every 256."""
    return step >= _FIRST_REFRESH and step % min(256, 2 ** (step.bit_length() - 3)) == 0
