"""Which runs get Gaussians as their teacher, and which cannot have one."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayloom.devices.choice import current_device
from rayloom.devices.tensors import CPU
from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Kind
from rayloom.methods.splats.defaults import scarcity
from rayloom.training.budget import Budget, effort

_SHARE, _LONGEST = 0.25, 75.0  # Of the budget, and in seconds. A teacher is not saved, so a kill costs this much.
_LEAST_EFFORT, _LEAST_SCARCITY = 90, 0.75


def obstacle_to_teaching(asked: Any, *, moving: bool, processes: int) -> str | None:
    obstacles = {
        "`wild=True`": asked.wild,
        "`refine_poses=True`": asked.refine_poses,
        "a scene that moves": moving,
        "several processes": processes > 1,
        "a GPU": current_device() != CPU,
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def usual_teacher(kind: Kind, budget: Budget, cameras: Sequence[Camera]) -> float:
    """Its share of the budget. One pays where few photos from one side limit the result, and not the time."""
    seconds = effort(budget)
    pays = kind == "forward" and seconds >= _LEAST_EFFORT and scarcity(seconds, cameras) >= _LEAST_SCARCITY
    return round(min(_SHARE, _LONGEST / (budget.seconds or seconds)), 4) if pays else 0


def taught_defaults(usual: Mapping[str, Any], teacher: float) -> dict[str, Any]:
    """Pseudo-views do half the work of the `usual` smoothing."""
    return {"teacher": teacher} | {name: usual[name] / 2 for name in ("variation", "jitter") if name in usual}
