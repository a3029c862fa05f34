"""Opening any kind of model by what lies in its folder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from rayloom.api.machine import Device, computing
from rayloom.api.placing import placed
from rayloom.baking.snerg import folder as bakes
from rayloom.baking.students import folder as students
from rayloom.base.errors import RayloomError
from rayloom.base.records import DAMAGED
from rayloom.base.store import contents
from rayloom.editing import stored as edits
from rayloom.methods.base import FieldMethod
from rayloom.methods.registry import BUILT_IN, name_of
from rayloom.rendering.model import Model
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.training import runs

Place = str | PathLike[str]


class ModelKind(NamedTuple):
    marker: str  # The file that gives it away.
    open: Callable[[Path, str | type[FieldMethod] | None], Model]
    describe: Callable[[Path], dict[str, Any]]
    files: Callable[[Path], Iterable[Path]]  # Those that decide what it shows.


def _open_edit(folder: Path, method: str | type[FieldMethod] | None) -> edits.Edited:
    def open_source(source: Path) -> Model:
        if (source / edits.RECORD_FILE).exists():
            raise RayloomError(f"{source} is an edit inside an edit. {DAMAGED}")
        return load_among_others(source, method)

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


def load(
    path: Place,
    *,
    method: str | type[FieldMethod] | None = None,
    skip: bool | None = None,
    terminate: bool | None = None,
    light: str | None = None,
    time: float | None = None,
    device: Device = "cpu",
    threads: int | None = None,
) -> Model:
    """Open a model's folder. A run of a method from outside the package opens only if `method` names that.

    `skip` and `terminate` turn a run's empty-space skipping and early ray termination on or off. If it was trained
    without skipping, `threads` find its empty space now. Commands copy a model to their own device for as long as they
    run, unless it lies on that `device` already. A wild run is shown in the `light` of a training photo, the "mean"
    one, or a blend such as "dawn:noon:0.3". A run that moves is held still at `time`.
    """
    folder = Path(path).expanduser()
    if kind := kind_of(folder):
        model = kind.open(folder, method)
        if (skip is not None or terminate is not None) and not isinstance(model, runs.Run):
            raise RayloomError(f"{folder} is not a run, and only runs have --skip and --terminate. Leave them out.")
        with computing(device, threads):
            model = placed(model)
            if isinstance(model, runs.Run) and (skip is not None or terminate is not None):
                model.method.switch(skip, terminate, imported=model.record.imported)
        return _shown(model, light, time)
    fault = f"has no {' or '.join(kind.marker for kind in KINDS)}" if folder.exists() else "does not exist"
    raise RayloomError(f"{folder} {fault}. Name the folder that `rayloom train`, `bake` or `edit` wrote.")


def _shown(model: Model, light: str | None, time: float | None) -> Model:
    if light is None and time is None:
        return model
    if not isinstance(model, runs.Run):
        raise RayloomError(f"{model.folder} is not a run, and only runs have --light and --time. Leave them out.")
    if model.period and time is not None and not model.period[0] <= time <= model.period[1]:
        raise RayloomError(
            f"--time must be from {model.period[0]} to {model.period[1]} for {model.folder}, not {time}."
        )
    model = model if light is None else model.under(light)
    return model if time is None else model.at(time)


def load_among_others(path: Place, method: str | type[FieldMethod] | None) -> Model:
    """`load`, where `method` is meant only for a run that needs one."""
    folder = Path(path).expanduser()
    built_in = method and (folder / runs.RECORD_FILE).is_file() and runs.record_of(folder).method in BUILT_IN
    return load(folder, method=None if built_in else method)


def own_method(models: Iterable[Model]) -> type[FieldMethod] | None:
    """The method from outside the package that these models need to be opened again, if any."""
    kinds = {type(model.method) for model in models if isinstance(model, runs.Run)}
    outside = [kind for kind in kinds if name_of(kind) not in BUILT_IN]
    if len(outside) > 1:
        raise RayloomError("Only one method from outside Rayloom can be part of an edit. Bake the others first.")
    return outside[0] if outside else None


def files_of(folder: Path) -> Iterable[Path]:
    if not (kind := kind_of(folder)):
        raise RayloomError(f"{folder} no longer holds a model. Load it again from where it is now.")
    return kind.files(folder)


def inputs_of(*sources: Model | Scene | Place | None) -> Iterator[Path]:
    """What must not be written over: the files of these models and scenes, and of the scenes that the models name.

    A scene's folders count too, since a file that is added there may change how it is read.
    """
    for source in sources:
        if isinstance(source, Scene):
            yield from {*source.inputs, *(path.parent for path in source.inputs)}
        elif isinstance(source, str | PathLike):
            yield (path := Path(source).expanduser())
            with suppress(RayloomError):  # A scene that has gone needs no protection.
                yield from inputs_of(load(path) if kind_of(path) else load_scene(path))
        elif source is not None:
            yield from [source.folder, *(source.folder / name for name in contents(source.folder)[1])]
            yield from inputs_of(source.capture.scene)


def as_model(model: Model | Place) -> Model:
    """Opened if need be, and on the device of the command in hand."""
    return placed(load(model) if isinstance(model, str | PathLike) else model)
