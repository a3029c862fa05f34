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
_REAL_TABLES = {5: 17, 10: 18, 60: 18, 100: 19, 300: 19, 600: 20}


class _Detail(NamedTuple):
    """What the budget and the photos resolve."""

    finest: int
    samples: int
    cells: int


def hash_defaults(space: Space, seconds: float) -> dict[str, Any]:
    """Continuous in the budget and the pixels' size, but for tables and layers, whose sizes are powers of two."""
    real, forward, detail = space.kind != "object", space.kind == "forward", _detail(space, seconds)
    finest = max(48, round(0.92 * detail.finest))
    table_bits = _table_bits(_REAL_TABLES if real else _OBJECT_TABLES, seconds, finest)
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
        "focus": 0.3 if forward else 0.65 if real else 0.75,
        "huber": 0.2,
        "distortion": 0.02 if real else 0.012,
        # Forward-facing captures have few photos, so they overfit at any budget.
        "decay": 0.08 if forward else round(0.055 / max(1, _half_minutes(seconds)), 5),
    }
    return Method.defaults(space, seconds) | field | marching | learning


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
