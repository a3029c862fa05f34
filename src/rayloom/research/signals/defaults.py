"""The network and the schedule that a task gets, where the user leaves them open."""

import math
from collections.abc import Callable
from typing import Any

from rayloom.base.errors import RayloomError, explained
from rayloom.research.signals.network import MOST_SCALE, Design
from rayloom.research.signals.tasks import Kind, Task, extent_of

STEPS: dict[Kind, int] = {"image": 1000, "shape": 1000, "ct": 300, "mri": 300}

_RATES = {"none": 0.03, "basic": 0.03, "positional": 0.015, "gaussian": 0.01, "hash": 0.025, "siren": 0.0007}
# Where the search for each scale begins, for a signal that is known at 256 places along its longest side.
_GUESSES = {"positional": 32, "gaussian": 8, "hash": 192, "none": 48}


def chosen_design(usual: Callable[[str], dict[str, Any]], **given: Any) -> Design:
    """What is `given` and not None, and otherwise what is `usual` for the encoding."""
    given = {name: value for name, value in given.items() if value is not None}
    encoding = given.setdefault("encoding", "none" if given.get("network") == "siren" else "gaussian")
    with explained("The network"):
        design = Design(**usual(encoding) | given)
    if "scale" in given and not design.has_scale:
        raise RayloomError(f"The encoding {encoding} has no scale. Leave out `scale=`.")
    return design


def design_for(task: Task, **given: Any) -> Design:
    """Without a `scale` among those `given`, the design has the first guess at one."""

    def usual(encoding: str) -> dict[str, Any]:
        chosen = {"extent": extent_of(task.shape), "channels": task.channels, "output": task.output}
        detail = min(_detail(task), 4096 if encoding == "hash" else 512)  # More than this a small network cannot hold.
        guess = max(1, round(_GUESSES.get(encoding, 1) * detail / 256, 1))
        if encoding == "hash":
            finest = min(MOST_SCALE, max(task.shape)) if _is_whole(task) else guess
            return chosen | {"scale": finest, "width": 32, "depth": 1}
        smaller = {} if task.pointwise else {"width": 64, "features": 64}  # Each step needs the whole signal.
        return chosen | {"scale": guess} | smaller

    return chosen_design(usual, **given)


def needs_search(design: Design, task: Task) -> bool:
    """A hash grid for a whole picture has no gaps to fill, so it simply gets a cell for each pixel."""
    return design.has_scale and not (design.encoding == "hash" and _is_whole(task))


def _is_whole(task: Task) -> bool:
    return task.kind == "image" and len(task.points) == math.prod(task.shape)


def learning_rate_for(design: Design) -> float:
    """Adam moves every weight as far, so a wider layer's sums move farther."""
    return _RATES["siren" if design.network == "siren" else design.encoding] * min(2, 128 / design.width)


def batch_for(design: Design, task: Task) -> int:
    """A hash table is updated as a whole, which a small batch would not repay."""
    return min(2**16, max(2048, len(task.points) // 24)) if design.encoding == "hash" else 2048


def _detail(task: Task) -> float:
    """The longest side of a grid that has about as many values as there are measurements."""
    if task.kind == "shape":
        return 96
    known = task.measurements.numel() / task.channels / math.prod(task.shape)
    return max(task.shape) * min(1, known) ** (1 / len(task.shape))
