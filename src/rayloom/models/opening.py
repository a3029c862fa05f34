"""Opening any kind of model by what lies in its folder."""

import copy
from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from rayloom.baking.snerg import folder as bakes
from rayloom.baking.students import folder as students
from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.records import DAMAGED, refuse_splat_file
from rayloom.editing import stored as edits
from rayloom.methods.base import BaseMethod, FieldMethod
from rayloom.methods.registry import BUILT_IN, name_of
from rayloom.models.placing import placed
from rayloom.rendering.model import Model
from rayloom.training import runs
from rayloom.training.run_record import record_of


class ModelKind(NamedTuple):
    marker: str  # The file that gives it away.
    open: Callable[[Path, str | type[BaseMethod] | None], Model]
    describe: Callable[[Path], dict[str, Any]]
    files: Callable[[Path], Iterable[Path]]  # Those that decide what it shows.


def _open_edit(folder: Path, method: str | type[BaseMethod] | None) -> edits.Edited:
    def open_source(source: Path) -> Model:
        if (source / edits.RECORD_FILE).exists():
            raise RayloomError(f"{source} is an edit inside an edit. {DAMAGED}")
        return open_among_others(source, method)

    return edits.open_edit(folder, open_source)


KINDS = (
    ModelKind(runs.RECORD_FILE, runs.open_run, runs.describe_run, runs.files_to_render),
    ModelKind(bakes.RECORD_FILE, bakes.open_baked, bakes.describe_baked, bakes.files_to_render),
    ModelKind(students.RECORD_FILE, students.open_student, students.describe_student, students.files_to_render),
    ModelKind(
        edits.RECORD_FILE,
        _open_edit,
        lambda folder: edits.describe_edit(_open_edit(folder, None)),
        lambda folder: [folder / edits.RECORD_FILE],
    ),
)


def kind_of(folder: Path) -> ModelKind | None:
    return next((kind for kind in KINDS if (folder / kind.marker).is_file()), None)


def describe_model(folder: Path) -> dict[str, Any]:
    return _known_kind(folder).describe(folder)


def open_model(path: Place, method: str | type[BaseMethod] | None = None) -> Model:
    """On the CPU. A run of a method from outside the package opens only if `method` names that."""
    folder = Path(path).expanduser()
    if kind := kind_of(folder):
        return kind.open(folder, method)
    refuse_splat_file(folder)
    fault = f"has no {' or '.join(kind.marker for kind in KINDS)}" if folder.exists() else "does not exist"
    raise RayloomError(f"{folder} {fault}. Name the folder that `rayloom train`, `bake` or `edit` wrote.")


def open_among_others(path: Place, method: str | type[BaseMethod] | None) -> Model:
    """Where `method` is meant only for a run that needs one."""
    folder = Path(path).expanduser()
    built_in = method and (folder / runs.RECORD_FILE).is_file() and record_of(folder).method in BUILT_IN
    return open_model(folder, None if built_in else method)


def as_model(
    source: Model | Place,
    *,
    method: str | type[BaseMethod] | None = None,
    light: str | None = None,
    time: float | None = None,
    skip: bool | None = None,
    terminate: bool | None = None,
) -> Model:
    """Opened if need be, on the device of the command in hand, and shown as asked. The caller's own is not changed."""
    model = placed(open_model(source, method) if isinstance(source, str | PathLike) else source)
    if not isinstance(model, runs.Run):
        for name, value in {"light": light, "time": time, "skip": skip, "terminate": terminate}.items():
            if value is not None:
                raise RayloomError(f"{model.folder} is not a run, and only runs have `{name}=`. Leave it out.")
        return model
    if skip is not None or terminate is not None:
        model = copy.deepcopy(model) if model is source else model
        if not isinstance(model.method, FieldMethod):
            raise RayloomError(f"{model.folder} is rasterised, and has no rays for `skip=` or `terminate=` to change.")
        model.method.switch(skip, terminate, imported=model.record.imported)
    if (period := model.period) and time is not None and not period[0] <= time <= period[1]:
        raise RayloomError(f"`time=` must be from {period[0]} to {period[1]} for {model.folder}, not {time}.")
    model = model if light is None else model.under(light)
    return model if time is None else model.at(time)


def own_method(models: Iterable[Model]) -> type[BaseMethod] | None:
    """The method from outside the package that these models need to be opened again, if any."""
    kinds = {type(model.method) for model in models if isinstance(model, runs.Run)}
    outside = [kind for kind in kinds if name_of(kind) not in BUILT_IN]
    if len(outside) > 1:
        raise RayloomError("Only one method from outside Rayloom can be part of an edit. Bake the others first.")
    return outside[0] if outside else None


def files_of(folder: Path) -> Iterable[Path]:
    return _known_kind(folder).files(folder)


def _known_kind(folder: Path) -> ModelKind:
    if not (kind := kind_of(folder)):
        raise RayloomError(f"{folder} no longer holds a model. Load it again from where it is now.")
    return kind
