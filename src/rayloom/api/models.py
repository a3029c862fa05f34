"""Opening any kind of model by what lies in its folder."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from rayloom.api.machine import computing
from rayloom.baking import folder as bakes
from rayloom.base.errors import RayloomError
from rayloom.methods.base import Method
from rayloom.rendering.model import Model
from rayloom.training import runs

Place = str | PathLike[str]


class ModelKind(NamedTuple):
    marker: str  # The file that gives it away.
    open: Callable[[Path, str | type[Method] | None], Model]
    describe: Callable[[Path], dict[str, Any]]


KINDS = (
    ModelKind(runs.RECORD_FILE, runs.open_run, runs.describe_run),
    ModelKind(bakes.RECORD_FILE, bakes.open_baked, bakes.describe_baked),
)


def kind_of(folder: Path) -> ModelKind | None:
    return next((kind for kind in KINDS if (folder / kind.marker).is_file()), None)


def load(
    path: Place,
    *,
    method: str | type[Method] | None = None,
    skip: bool | None = None,
    terminate: bool | None = None,
    threads: int | None = None,
) -> Model:
    """Open a model's folder. A run of a method from outside the package opens only if `method` names that.

    `skip` and `terminate` turn a run's empty-space skipping and early ray termination on or off. If it was trained
    without skipping, `threads` find its empty space now.
    """
    folder = Path(path).expanduser()
    if kind := kind_of(folder):
        model = kind.open(folder, method)
        if skip is not None or terminate is not None:
            if not isinstance(model, runs.Run):
                raise RayloomError(f"{folder} is not a run, and only runs have --skip and --terminate. Leave them out.")
            with computing("auto", threads):
                model.method.switch(skip, terminate, imported=model.record.imported)
        return model
    fault = f"has no {' or '.join(kind.marker for kind in KINDS)}" if folder.exists() else "does not exist"
    raise RayloomError(f"{folder} {fault}. Name the folder that `rayloom train` or `bake` wrote.")


def as_model(model: Model | Place) -> Model:
    return load(model) if isinstance(model, str | PathLike) else model
