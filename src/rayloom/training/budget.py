"""How long to train, and how much has been done."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NamedTuple

from pydantic import BaseModel, Field

from rayloom.base.errors import RayloomError
from rayloom.base.threads import thread_count

if TYPE_CHECKING:
    import torch

DEFAULT_SECONDS = {"object": 60.0, "forward": 120.0, "unbounded": 180.0}
FEWEST_RAYS, MOST_RAYS = 64, 2**17  # In a step.
_STEPS_A_SECOND = 100  # Stands in for the machine, so that a budget in steps gives the same run on all.
_GPU_EFFORT = 20  # A GPU is assumed to do so many times the work of two cores.


class Counters(BaseModel):
    """How much training has been done."""

    steps: Annotated[int, Field(ge=0)] = 0
    seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0
    search_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0  # Those of them that found rough poses.
    rays: int = 0
    samples: int = 0
    next_rays: Annotated[int, Field(ge=1, le=MOST_RAYS)] = FEWEST_RAYS


@dataclass(frozen=True)
class Budget:
    """A total of seconds or of steps."""

    seconds: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if (self.seconds is None) == (self.steps is None):
            raise RayloomError("Give `seconds=` or `steps=`, not both.")
        if not 0 < (self.steps or self.seconds or 0) < math.inf:
            raise RayloomError("`seconds=` and `steps=` must be more than 0, and finite.")
        if self.steps and self.steps != int(self.steps):
            raise RayloomError(f"`steps=` must be a whole number, not {self.steps}.")
        object.__setattr__(self, "steps", self.steps and int(self.steps))  # NumPy's numbers cannot be stored.
        object.__setattr__(self, "seconds", self.seconds and float(self.seconds))

    def __str__(self) -> str:
        return f"{self.steps:,} steps" if self.steps else f"{round(self.seconds or 0, 2):g} s"

    def share(self, share: float) -> "Budget":
        return Budget(steps=math.ceil(share * self.steps)) if self.steps else Budget(share * (self.seconds or 0))

    def progress(self, counters: Counters) -> float:
        """From 0 to 1 over what the search for rough poses has left, so that no schedule is begun halfway."""
        if self.seconds is None:
            return min(1, counters.steps / (self.steps or 1))
        searched = min(counters.search_seconds, counters.seconds)
        return 1 if counters.seconds >= self.seconds else (counters.seconds - searched) / (self.seconds - searched)


class Step(NamedTuple):
    progress: float
    error: float  # The mean squared error of the training pixels, estimated from this step's.
    teacher_progress: float | None = None  # Only in a teacher's steps, which leave the run as it was.


def effort(budget: Budget, device: "torch.device | None" = None) -> float:
    """A budget as seconds on two cores. More cores help a little less than in proportion."""
    speed = _GPU_EFFORT if device and device.type != "cpu" else (thread_count() / 2) ** 0.8
    return budget.steps / _STEPS_A_SECOND if budget.steps else (budget.seconds or 0) * speed
