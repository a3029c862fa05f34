"""Reading runs and students that were stored when every method had every setting and an occupancy grid."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rayloom.methods.base import Method

_RENAMED = {f"picker.{name}": f"sampler.{name}" for name in ("errors", "queue", "floor")}
_RENAMED |= {f"picker.{name}": f"exposure_gains.{name}" for name in ("gains", "sums")}


def upgraded_settings(kind: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without the shared settings that `kind` does not have. It never read them."""
    shared, own = ({field.name for field in dataclasses.fields(owner.Settings)} for owner in (Method, kind))
    return {name: value for name, value in stored.items() if name not in shared - own}


def upgraded_training_state(stored: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {_RENAMED.get(name, name): array for name, array in stored.items()}


def upgraded_student(stored: Mapping[str, np.ndarray], wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Without the occupancy grid that an octree never used."""
    return {name: array for name, array in stored.items() if name in wanted or not name.startswith("occupancy.")}
