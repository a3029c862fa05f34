"""run.json, and what it tells of a run. Reading it needs no PyTorch."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from rayloom.base.errors import RayloomError
from rayloom.base.records import RUN_FILE, Stored, read_checksummed, read_record
from rayloom.geometry.space import Space, Triple
from rayloom.rendering.model import Capture
from rayloom.training.budget import Budget, Counters

FORMAT = 1

_TensorFile = Annotated[str, Field(pattern=r"^(field|training)-[0-9a-f]{8}\.safetensors$")]


class RunRecord(BaseModel):
    format: Literal[1] = 1
    method: str
    settings: dict[str, Any]
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    budget: Annotated[Budget, Stored()]
    tally: Counters
    field_file: _TensorFile = "field-00000000.safetensors"  # The method's tensors.
    training_file: _TensorFile | None = None  # What only resuming needs. It may be deleted.
    space: Annotated[Space, Stored()]
    backdrop: Triple | None = None  # The photos' own plain background, if training has to use it.
    shrink: Annotated[float, Field(ge=1)] = 1  # The photos were made so many times smaller for training.
    capture: Capture
    summary: dict[str, Any] | None = None  # The method's `describe()`, as it was saved. Older runs lack it.

    @property
    def imported(self) -> bool:
        return self.training_file is None and self.tally.steps == 0


def record_of(folder: Path) -> RunRecord:
    return read_record(folder / RUN_FILE, RunRecord, FORMAT)


def describe_unopened(folder: Path) -> dict[str, Any] | None:
    """None unless `folder` holds a sound run whose record has a summary. Opening it then tells more."""
    try:
        record = record_of(folder)
        read_checksummed(folder / record.field_file)
    except RayloomError:
        return None
    return None if record.summary is None else describe_record(folder, record)


def describe_record(folder: Path, record: RunRecord) -> dict[str, Any]:
    counters = record.tally
    return {
        "kind": "run",
        "format": record.format,
        "method": record.method,
        "steps": counters.steps,
        "seconds": counters.seconds,
        "budget": "none: not trained" if record.imported else str(record.budget),
        "progress": 1.0 if record.imported else record.budget.progress(counters),
        "seed": record.seed,
        **record.capture.describe(),
        "trained_at_size": f"1/{record.shrink:g}" if record.shrink > 1 else None,
        **record.space.describe(),
        **(record.summary or {}),
        "field_megabytes": (folder / record.field_file).stat().st_size / 1e6,
        "settings": record.settings,
    }
