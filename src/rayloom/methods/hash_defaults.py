"""The settings of `hash` for a scene and a budget."""

import math
from typing import Any

from rayloom.geometry.space import Space
from rayloom.methods.base import Method

_BRIEF = 10  # Seconds.


def hash_defaults(space: Space, seconds: float) -> dict[str, Any]:
    """`modest_defaults`, and what only the fused path's speed makes worth having."""
    sizes, real = modest_defaults(space, seconds), space.kind != "object"
    sizes |= {"soap": True, "half_table": True}
    if seconds <= _BRIEF:  # So few rays cannot outweigh stronger penalties, nor one bad photo.
        return sizes
    finest = max(48, round(0.92 * sizes["finest"]))
    coarsest = 16 if real else round(min(max(12, 13 * seconds**0.25), 30))  # Coarse cells find a shape sooner.
    # For an object, collisions cost more than a table's size does, until it has room for all the surfaces.
    roomy = max(17, (finest**2).bit_length() + 1)
    table_bits = min(sizes["table_bits"] + (seconds > 25 and not real), roomy)
    grid = {"coarsest": coarsest, "finest": finest, "table_bits": table_bits}
    marching = {
        "samples": round(1.5 * sizes["samples"]),
        "haste": 1.4,
        "growth": 3.3 if real else 2.5,
        "faintest": round(sizes["faintest"] / 1.4, 4),
        "cells": min(2 * sizes["cells"], 2**24),
        "cutoff": 0.02 if real else 0.01,
    }
    learning = {
        "batch": max(2**15, (4 if real else 3) * 2 ** (table_bits - 4)),
        "focus": sizes["focus"] if real else 0.75,
        "huber": 0.2,
        "distortion": 0.02 if real else 0.012,
        "decay": 0.08 if space.kind == "forward" else round(2.75 * sizes["decay"], 5),  # Few photos always need it.
    }
    return sizes | grid | marching | learning | {"shader_width": 64 if seconds > 150 and not real else 32}


def modest_defaults(space: Space, seconds: float) -> dict[str, Any]:
    """Modest settings, from which fields that hold a `Hash` start too.

    More time buys finer cells, shorter steps and larger tables, until the photos have no more to show.
    """
    time, real = min(seconds, 3600) / 30, space.kind != "object"
    detail, cells_a_pixel = {"object": (760, 1.5), "forward": (1000, 0.9), "unbounded": (1500, 1)}[space.kind]
    finest = min(detail * time**0.17, cells_a_pixel / space.pixel_size)
    samples = max(96, min((420 if real else 330) * time**0.2, finest / 2))
    table_bits = 17 + sum(seconds > least for least in (10, 100, 600))
    return Method.defaults(space, seconds) | {
        "coarsest": 16 if real else 24,
        "finest": round(max(48, finest)),
        "samples": round(samples),
        "growth": 3 if real else 2,
        "faintest": 0.045 if real else 0.03,
        "cells": round(min((samples / 2) ** 3 * math.prod(space.extent), 2**21 * max(0.1, time) ** 0.5)) + 64,
        "table_bits": table_bits,
        "batch": 2 ** max(15, table_bits - 3),  # Every step passes over the whole table.
        # Forward-facing captures have few photos, whose flaws would be learnt by heart.
        "decay": round((0.06 if space.kind == "forward" else 0.02) / max(1, time), 5),
        "focus": 0.3 if space.kind == "forward" else 0.65,
    }
