"""The settings of a hash field for a scene, and for so many seconds of training on two cores.

More time buys finer cells, shorter steps and larger tables, until the photos have no more to show.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rayloom.geometry.space import Space
from rayloom.methods.base import Method

# Seconds, and the log2 of a level's table then. Collisions cost an object more than a larger table does.
_OBJECT_TABLES = {5: 17, 10: 18, 25: 19, 60: 19, 100: 20, 300: 20, 600: 21}
_UNBOUNDED_TABLES = {5: 17, 10: 18, 60: 18, 100: 19, 300: 19, 600: 20}
_FORWARD_TABLES = {5: 17, 10: 18, 20: 18, 50: 20, 900: 21}  # Without total variation, these would overfit.
_TABLES = {"object": _OBJECT_TABLES, "forward": _FORWARD_TABLES, "unbounded": _UNBOUNDED_TABLES}
_MOST_DEPTH_STEPS = 170  # Of a ray through a frustum.
_WIDEST_JITTER = 0.0013  # Radians. Photos disagree by about this much, so a wider pixel needs no more.
_OVERFITTING = 20, 50  # Seconds between which a forward-facing scene's limit turns from time to its photos.


class _Detail(NamedTuple):
    """What the budget and the photos resolve."""

    finest: int
    samples: int
    cells: int


def hash_defaults(space: Space, seconds: float) -> dict[str, Any]:
    """Continuous in the budget and the pixels' size, but for tables and layers, whose sizes are powers of two."""
    real, detail = space.kind != "object", _detail(space, seconds)
    finest = max(48, round(0.92 * detail.finest))
    table_bits = _table_bits(_TABLES[space.kind], seconds, finest)
    field = {
        "coarsest": 16 if real else round(min(max(12, 13 * seconds**0.25), 30)),  # Coarse cells find a shape sooner.
        "finest": finest,
        "table_bits": int(table_bits),
        "half_table": True,
        "shader_width": 64 if seconds > 150 and not real else 32,
    }
    marching = {
        "samples": round(1.5 * detail.samples),
        "haste": 1.4,
        "growth": 3.3 if real else 2.5,
        "faintest": 0.0321 if real else 0.0214,
        "cells": min(2 * detail.cells, 2**24),
        "cutoff": 0.02 if real else 0.01,
    }
    learning = {
        "batch": max(2**15, round((4 if real else 3) * 2 ** (table_bits - 4))),  # Each step passes over the table.
        "soap": True,
        "focus": 0.65 if real else 0.75,
        "huber": 0.2,
        "distortion": 0.02 if real else 0.012,
        "decay": round(0.055 / max(1, _half_minutes(seconds)), 5),
    }
    usual = Method.defaults(space, seconds) | field | marching | learning
    return usual | _forward_facing(space, seconds, usual) if space.kind == "forward" else usual


def _forward_facing(space: Space, seconds: float, usual: dict[str, Any]) -> dict[str, Any]:
    """Few photos from one side hardly fix depth.

    Given the time, the table is therefore smoothed, and surfaces stay soft, since a hard one at a wrong depth hides the
    right one for good. Both make a ray dearer.
    """
    ramp = float(np.interp(math.log(seconds), np.log(_OVERFITTING), (0, 1)))
    brief = usual | {"negligible": Method.Settings.negligible, "focus": 0.3, "decay": 0.08}
    patient = {"faintest": 0.02, "cutoff": 0.01, "negligible": 0.002, "distortion": 0.01, "focus": 0.5, "decay": 0.06}
    batch = max(2**15, round(usual["batch"] / 2**ramp))
    overfit = float(np.clip(seconds / _OVERFITTING[1], 1, 1.6))  # Much more would erase the finest level.
    return {name: round(brief[name] + ramp * (value - brief[name]), 5) for name, value in patient.items()} | {
        "samples": min(usual["samples"], round(_MOST_DEPTH_STEPS / space.extent[2])),
        "cells": min(usual["cells"], 2**22),
        "batch": batch,
        "variation": round(2e-5 * ramp * overfit * batch / 2**17, 8),  # The loss is a sum over the batch.
        "jitter": round(ramp * min(space.pixel_size / -space.apex[2], _WIDEST_JITTER), 8),
    }


def modest_defaults(space: Space, seconds: float) -> dict[str, Any]:
    """For a hash field that is part of another model: a warp's, a student's, a prior's, or that of a pose search."""
    real, forward = space.kind != "object", space.kind == "forward"
    table_bits = 17 + sum(seconds > least for least in (10, 100, 600))
    own = {
        "coarsest": 16 if real else 24,
        "growth": 3 if real else 2,
        "faintest": 0.045 if real else 0.03,
        "table_bits": table_bits,
        "batch": 2 ** max(15, table_bits - 3),
        "decay": round((0.06 if forward else 0.02) / max(1, _half_minutes(seconds)), 5),
        "focus": 0.3 if forward else 0.65,
    }
    return Method.defaults(space, seconds) | _detail(space, seconds)._asdict() | own


def _half_minutes(seconds: float) -> float:
    """The unit of the power laws here, which level off after an hour."""
    return min(seconds, 3600) / 30


def _detail(space: Space, seconds: float) -> _Detail:
    time = _half_minutes(seconds)
    finest, cells_a_pixel = {"object": (760, 1.5), "forward": (1000, 0.9), "unbounded": (1500, 1)}[space.kind]
    resolved = min(finest * time**0.17, cells_a_pixel / space.pixel_size)
    samples = max(96, min((330 if space.kind == "object" else 420) * time**0.2, resolved / 2))
    cells = min((samples / 2) ** 3 * math.prod(space.extent), 2**21 * max(0.1, time) ** 0.5)
    return _Detail(round(max(48, resolved)), round(samples), round(cells) + 64)


def _table_bits(knots: dict[int, int], seconds: float, finest: int) -> float:
    """Between the `knots`, but no more than holds all surfaces: some 4 entries for each cell of the grid's side."""
    affordable = float(np.interp(np.log(seconds), np.log(list(knots)), list(knots.values())))
    return min(affordable, max(17, math.log2(4 * finest**2)))
