"""The run folder.

run.json names two safetensors files, which carry their own checksums as names. It is committed after them, so whenever
the process dies, the folder holds a whole run.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.records import DAMAGED, RUN_FILE, write_record
from rayloom.base.store import Output, contents, output_folder
from rayloom.devices.seeding import seeded
from rayloom.methods.base import BaseMethod
from rayloom.methods.registry import BUILT_IN, checked_settings, find_method, name_of
from rayloom.methods.stored import StoredMethod
from rayloom.training.run_record import RunRecord, describe_record, record_of
from rayloom.training.upgrades import upgraded_settings
from rayloom.training.weights import Arrays, arrays_of, load_checked, read_tensors, write_tensors

RECORD_FILE, LOG_FILE, PREVIEW_FILE, CURVE_FILE = RUN_FILE, "metrics.jsonl", "preview.png", "curve.png"
UNCERTAINTY_FILE = "uncertainty.png"  # Only a prior can tell it.
FILES = RECORD_FILE, LOG_FILE, PREVIEW_FILE, CURVE_FILE


class Run(StoredMethod[RunRecord, BaseMethod]):
    """A trained field. It is a `Model`, and `method` is the PyTorch module."""

    @property
    def period(self) -> tuple[float, float] | None:
        return self.method.period

    def at(self, time: float) -> "Run":
        """This model held still at an instant."""
        return Run(self.folder, self.record, self.method.at(time))

    def under(self, light: str | Tensor) -> "Run":
        """This model in a training photo's light, in the "mean" one, or in a blend such as "dawn:noon:0.3"."""
        return Run(self.folder, self.record, self.method.under(light))

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, method={self.record.method!r}, steps={self.record.tally.steps})"


def read_run(folder: Path) -> tuple[RunRecord, Arrays]:
    """The record and the method's tensors, without importing the method."""
    record = record_of(folder)
    try:
        return record, read_tensors(folder / record.field_file)
    except RayloomError:
        if record_of(folder).field_file == record.field_file:
            raise
        return read_run(folder)  # Training has just saved again.


def open_run(folder: Path, method: str | type[BaseMethod] | None = None) -> Run:
    """A method from outside the package must be named: a run folder never decides what gets imported."""
    return built_run(folder, *read_run(folder), method)


def built_run(folder: Path, record: RunRecord, tensors: Arrays, method: str | type[BaseMethod] | None) -> Run:
    if method is None and record.method not in BUILT_IN:
        raise RayloomError(
            f"{folder} was trained with the method {record.method!r}, which is not part of Rayloom. "
            "If you trust that code, name it with `method=`."
        )
    kind = find_method(method or record.method)
    if name_of(kind).rpartition(":")[2] != record.method.rpartition(":")[2]:  # Its module may have moved.
        raise RayloomError(f"{folder} was trained with the method {record.method}, not {name_of(kind)}.")
    stored = upgraded_settings(kind, record.settings)
    settings = checked_settings(kind, stored, folder / RECORD_FILE, DAMAGED if method is None else "")
    with seeded(record.seed):
        module = kind(record.space, settings)
        module.set_up(record.capture)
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
    record.summary = _summary_of(built_run(folder, record, tensors, None)) if record.method in BUILT_IN else {}
    return describe_record(folder, record)


def _summary_of(run: Run) -> dict[str, Any]:
    return run.method.describe() if run.record.method in BUILT_IN else {}


def run_output(
    folder: Path, *, force: bool, resuming: bool | None = None, inputs: Iterable[Path] = ()
) -> AbstractContextManager[Output]:
    """`resuming` is None for a command that never does."""
    could_resume = resuming is not None and (folder / RECORD_FILE).exists()
    remedy, names = "pass `resume=True` to go on, " * could_resume, () if resuming else FILES
    continuing = resuming or _never_stepped(folder)
    return output_folder(folder, "run", force=force, continuing=continuing, inputs=inputs, names=names, remedy=remedy)


def _never_stepped(folder: Path) -> bool:
    """A run that crashed before it had learnt anything is nobody's work, and must not stand in the way of a retry."""
    try:
        record = record_of(folder)
    except RayloomError:
        return not (folder / RECORD_FILE).exists() and contents(folder)[0] == "run"  # Killed in its first save.
    return record.tally.steps == 0 and not record.imported


def stage_run(folder: Path, run: Run, training: Arrays | None = None) -> None:
    run.record.summary = _summary_of(run)
    write_run(folder, run.record, arrays_of(run.method), training)


def write_run(folder: Path, record: RunRecord, field: Arrays, training: Arrays | None) -> None:
    """Write a run into a staging folder, and enter its files' names in `record`."""
    if not all(np.isfinite(array).all() for array in field.values()):
        raise RayloomError("Training diverged, so the run keeps its last sound state. Try a lower `learning_rate=`.")
    record.field_file = write_tensors(folder, "field", field)
    record.training_file = write_tensors(folder, "training", training) if training else None
    write_record(folder / RECORD_FILE, record)
