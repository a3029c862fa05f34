"""The fields that are trained before a run, give it their consensus, and are thrown away."""

from collections.abc import Iterator
from typing import Any

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.devices.choice import current_device
from rayloom.devices.tensors import CPU
from rayloom.geometry.space import Space
from rayloom.methods.base import FieldMethod
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, Counters, effort
from rayloom.training.consensus import Consensus
from rayloom.training.loop import Trainer
from rayloom.training.ray_sampler_gpu import sampler_for
from rayloom.training.runs import Run, built_run
from rayloom.training.weights import arrays_of

_SHARE = 0.5  # Of the budget, to train all teachers.
_MOST_CHARGED = 0.75  # Of the budget, with their frames. The rest is the run's own, however slow those were.
_FEWEST, _MOST = 2, 4
_LEAST_EFFORT, _EFFORT_A_TEACHER, _EFFORT_A_MEGAPIXEL = 150, 60, 5.5  # In seconds of the whole budget, on two cores.


def teachers_for(asked: Any, space: Space, photos: Photos, budget: Budget) -> int:
    """None, unless a forward-facing scene has the time to fit its photos several times over."""
    seconds = effort(budget) if budget.seconds else 0
    if space.kind != "forward" or seconds < _LEAST_EFFORT or _hindrance(asked):
        return 0
    each = max(_EFFORT_A_TEACHER, _EFFORT_A_MEGAPIXEL * len(photos.album.pixels) / 1e6)
    return 0 if seconds < _FEWEST * each else min(int(seconds / each), _MOST)


def check_teachers(asked: Any) -> None:
    if count_teachers(asked) and (hindrance := _hindrance(asked)):
        raise RayloomError(f"`teachers=` does not go with {hindrance}. Leave one of them out.")


def count_teachers(settings: Any) -> int:
    return getattr(settings, "teachers", 0)


def teach(run: Run, photos: Photos, consensus: Consensus) -> None:
    """Fill the consensus of a run that has yet to take a step, and charge the time to its budget."""
    began, tally = working_seconds(), run.record.tally
    consensus.ask(_trained_teachers(run, photos))
    spent = working_seconds() - began
    if seconds := run.record.budget.seconds:
        spent = min(spent, _MOST_CHARGED * seconds - tally.seconds)
    tally.seconds, tally.search_seconds = tally.seconds + spent, tally.search_seconds + spent


def _trained_teachers(run: Run, photos: Photos) -> Iterator[FieldMethod]:
    """Copies of the run's field, each of which draws other rays."""
    record, count = run.record, count_teachers(run.method.settings)
    for number in range(1, count + 1):
        teacher = built_run(run.folder, record, arrays_of(run.method), type(run.method)).method
        assert isinstance(teacher, FieldMethod)
        trainer = Trainer(teacher, sampler_for(teacher, photos, record.backdrop), record.seed + number, Counters())
        trainer.finish(record.budget.share(_SHARE / count), f"Teacher {number} of {count}")
        yield teacher


def _hindrance(asked: Any) -> str | None:
    """What rules teachers out. A view between photos has no light or pose of its own to learn."""
    if asked.wild or asked.refine_poses:
        return "`wild=True`" if asked.wild else "`refine_poses=True`"
    return "a GPU" if current_device() != CPU else None
