"""The run folder.

run.json is the commit point. It names two safetensors files, which carry their own checksums as names and are written
before it; the pair before them is deleted after it. So whenever the process dies, the folder holds a whole run.
"""

import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field

from rayloom.base.errors import RayloomError
from rayloom.base.files import CLUTTER, PARTIAL_SUFFIX, check_vacant, held, remove_outdated
from rayloom.base.stored import DAMAGED, RUN_FILE, Stored, read_record, write_record
from rayloom.devices.seeding import seeded
from rayloom.geometry.space import Space, Triple
from rayloom.methods.base import Method
from rayloom.methods.registry import BUILT_IN, checked_settings, find_method, name_of
from rayloom.methods.stored import StoredMethod
from rayloom.rendering.model import Capture
from rayloom.training.budget import Budget, Tally
from rayloom.training.scoring import remove_scores
from rayloom.training.weights import Arrays, arrays_of, load_checked, read_tensors, write_tensors

FORMAT = 1
RECORD_FILE, LOG_FILE, PREVIEW_FILE, CURVE_FILE = RUN_FILE, "metrics.jsonl", "preview.png", "curve.png"
UNCERTAINTY_FILE = "uncertainty.png"  # Only a prior can tell it.
_LOCK_FILE = ".lock"
_TENSOR_FILE = r"(field|training)-[0-9a-f]{8}\.safetensors"
_LEFTOVER = re.compile(rf"{_TENSOR_FILE}|\.({_TENSOR_FILE}|run\.json)\.[0-9a-f]+{re.escape(PARTIAL_SUFFIX)}")

_TensorFile = Annotated[str, Field(pattern=f"^{_TENSOR_FILE}$")]


class RunRecord(BaseModel):
    format: Literal[1] = 1
    method: str
    settings: dict[str, Any]
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    budget: Annotated[Budget, Stored()]
    tally: Tally
    field_file: _TensorFile = "field-00000000.safetensors"  # The method's tensors.
    training_file: _TensorFile | None = None  # What only resuming needs. It may be deleted.
    space: Annotated[Space, Stored()]
    backdrop: Triple | None = None  # The photos' own plain background, if training has to use it.
    shrink: Annotated[float, Field(ge=1)] = 1  # The photos were made so many times smaller for training.
    capture: Capture

    @property
    def imported(self) -> bool:
        return self.training_file is None and self.tally.steps == 0


class Run(StoredMethod[RunRecord, Method]):
    """A trained field. It is a `Model`, and `method` is the PyTorch module."""

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, method={self.record.method!r}, steps={self.record.tally.steps})"


def record_of(folder: Path) -> RunRecord:
    return read_record(folder / RECORD_FILE, RunRecord, FORMAT)


def read_run(folder: Path) -> tuple[RunRecord, Arrays]:
    """The record and the method's tensors, without importing the method."""
    record = record_of(folder)
    try:
        return record, read_tensors(folder / record.field_file)
    except RayloomError:
        if record_of(folder).field_file == record.field_file:
            raise
        return read_run(folder)  # Training has just saved again.


def open_run(folder: Path, method: str | type[Method] | None = None) -> Run:
    """A method from outside the package must be named: a run folder never decides what gets imported."""
    return built_run(folder, *read_run(folder), method)


def built_run(folder: Path, record: RunRecord, tensors: Arrays, method: str | type[Method] | None) -> Run:
    if method is None and record.method not in BUILT_IN:
        raise RayloomError(
            f"{folder} was trained with the method {record.method!r}, which is not part of Rayloom. "
            "If you trust that code, name it with --method."
        )
    kind = find_method(method or record.method)
    if name_of(kind).rpartition(":")[2] != record.method.rpartition(":")[2]:  # Its module may have moved.
        raise RayloomError(f"{folder} was trained with the method {record.method}, not {name_of(kind)}.")
    settings = checked_settings(kind, record.settings, folder / RECORD_FILE, DAMAGED if method is None else "")
    with seeded(record.seed):
        module = kind(record.space, settings)
        module.meet(record.capture)
    try:
        module.make_room(tensors)
    except ValueError as error:
        raise RayloomError(f"{folder / record.field_file}: {error}. {DAMAGED}") from None
    load_checked(module, folder / record.field_file, tensors, RECORD_FILE)
    return Run(folder, record, module.eval())


def files_to_render(folder: Path) -> list[Path]:
    return [folder / RECORD_FILE, folder / record_of(folder).field_file]


def describe_run(folder: Path) -> dict[str, Any]:
    record, tensors = read_run(folder)
    tally = record.tally
    own = built_run(folder, record, tensors, None).method.describe() if record.method in BUILT_IN else {}
    return {
        "kind": "run",
        "format": record.format,
        "method": record.method,
        "steps": tally.steps,
        "seconds": tally.seconds,
        "budget": "none: not trained" if record.imported else str(record.budget),
        "progress": 1.0 if record.imported else record.budget.progress(tally),
        "seed": record.seed,
        **record.capture.describe(),
        "trained_at_size": f"1/{record.shrink:g}" if record.shrink > 1 else None,
        **record.space.describe(),
        **own,
        "field_megabytes": (folder / record.field_file).stat().st_size / 1e6,
        "settings": record.settings,
    }


def save_run(folder: Path, record: RunRecord, field: Arrays, training: Arrays | None) -> None:
    """Write a run, and enter its files' names in `record`."""
    if not all(np.isfinite(array).all() for array in field.values()):
        raise RayloomError(f"Training diverged, so {folder} keeps its last sound state. Try a lower --learning-rate.")
    record.field_file = write_tensors(folder, "field", field, durable=True)
    record.training_file = write_tensors(folder, "training", training, durable=True) if training else None
    write_record(folder / RECORD_FILE, record, durable=True)
    current = record.field_file, record.training_file
    remove_outdated(path for path in folder.iterdir() if _LEFTOVER.fullmatch(path.name) and path.name not in current)


def save_finished(run: Run, *, force: bool) -> None:
    """Write a run that was not made by training, and so cannot be resumed."""
    run.folder.mkdir(parents=True, exist_ok=True)
    with sole_writer(run.folder):
        check_free_for_a_run(run.folder, force=force)
        save_run(run.folder, run.record, arrays_of(run.method), None)
        remove_outdated([run.folder / LOG_FILE])
        remove_reports(run.folder)


def remove_reports(folder: Path) -> None:
    """The pictures and the scores of a run that has been replaced, which would pass for the new one's."""
    remove_outdated([folder / PREVIEW_FILE, folder / CURVE_FILE, folder / UNCERTAINTY_FILE])
    remove_scores(folder)


def check_free_for_a_run(folder: Path, *, force: bool) -> None:
    """What a process left behind that died before its first save is nobody's work."""
    if not (
        folder.is_dir()
        and all(path.name in (_LOCK_FILE, *CLUTTER) or _LEFTOVER.fullmatch(path.name) for path in folder.iterdir())
    ):
        check_vacant(folder, force=force, remedy="pass --resume to go on, " * (folder / RECORD_FILE).exists())


def sole_writer(folder: Path) -> AbstractContextManager[None]:
    return held(folder / _LOCK_FILE, folder)
