"""Keeping the result of each finished stage, so that an interrupted run need not repeat it."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np
from pydantic import TypeAdapter

from rayloom.base.files import open_atomically, write_atomically

Value = TypeVar("Value")


def remembered(path: Path, kind: type[Value], compute: Callable[[], Value]) -> Value:
    """The value in the JSON file `path`, which `compute` makes if it is not there yet."""
    adapter = TypeAdapter(kind)
    if not path.exists():
        write_atomically(path, adapter.dump_json(compute()))
    return adapter.validate_json(path.read_bytes())


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with open_atomically(path) as file:
        np.savez(file, allow_pickle=False, **arrays)


def load_arrays(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as arrays:
        return dict(arrays)
