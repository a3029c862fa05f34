"""Which runs get Gaussians as their teacher, and which cannot have one."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayloom.base.errors import RayloomError
from rayloom.devices.choice import current_device
from rayloom.devices.tensors import CPU
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Kind
from rayloom.methods.hash.method import Hash
from rayloom.methods.splats.defaults import scarcity
from rayloom.training.budget import Budget, effort

_SHARE = 0.25
_LEAST_EFFORT = 90  # Seconds on two cores. In fewer, the field needs the teacher's share itself.
_LEAST_SCARCITY = 0.75  # With more photos, the field has little to learn from Gaussians.


def obstacle_to_teacher(settings: Hash.Settings, *, moving: bool, processes: int) -> str | None:
    obstacles = {
        "`wild=True`": settings.wild,
        "`refine_poses=True`": settings.refine_poses,
        "a scene that moves": moving,
        "several processes": processes > 1,
        "a GPU": current_device() != CPU,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def check_teacher(settings: Hash.Settings, *, moving: bool, processes: int) -> None:
    if settings.teacher and (obstacle := obstacle_to_teacher(settings, moving=moving, processes=processes)):
        raise RayloomError(f"`teacher=` does not go with {obstacle}. Leave it out.")


def usual_teacher(kind: Kind, budget: Budget, cameras: Sequence[Camera]) -> float:
    """A teacher's share of the budget. It helps where few photos from one side limit the result, and not the time."""
    seconds = effort(budget)
    pays = kind == "forward" and seconds >= _LEAST_EFFORT and scarcity(seconds, cameras) >= _LEAST_SCARCITY
    return _SHARE if pays else 0


def taught_defaults(usual: Mapping[str, Any], teacher: float) -> dict[str, Any]:
    """Pseudo-views do half the work of the `usual` smoothing."""
    return {"teacher": teacher} | {name: usual[name] / 2 for name in ("variation", "jitter") if name in usual}
