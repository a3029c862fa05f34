"""The prior's file: safetensors, with a JSON record in its header."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator
from safetensors import SafetensorError, safe_open
from safetensors import numpy as tensor_files
from torch import nn

from rayloom.base.errors import RayloomError
from rayloom.base.records import DAMAGED, checksum, parsed_record
from rayloom.research.priors.latent.family import DESIGNS, Coding, blank_module
from rayloom.research.priors.meta import Kind, Pacing, Recipe
from rayloom.research.priors.starts.fields import FieldStart
from rayloom.research.priors.starts.pictures import NetworkStart
from rayloom.training.budget import Counters
from rayloom.training.weights import Arrays, arrays_of, load_checked

FORMAT = 2  # It added NeRF-VAE and ShaRF. Learned starts are still written as format 1.
_RECORD_KEY = "rayloom.prior"
_REMEDY = "Name the file that `rayloom prior train` wrote."


class PriorRecord(BaseModel):
    format: Literal[1, 2] = 1
    kind: Kind
    members: Annotated[int, Field(ge=1, le=10**6)]
    seed: int
    tally: Counters
    psnr: Annotated[float, Field(allow_inf_nan=False)] = 0  # Of the last tasks, once they had adapted.
    recipe: Recipe | Pacing
    start: Annotated[NetworkStart | FieldStart, Field(discriminator="task")]
    coding: Annotated[Coding, Field(discriminator="kind")] | None = None
    checksum: str = ""  # Of the tensors.

    @model_validator(mode="after")
    def _check_coding(self) -> Self:
        start, coding = self.start, self.coding
        sized = coding and isinstance(start, FieldStart) and start.settings | coding.sizes() == start.settings
        if (coding.kind if coding and sized else None) != (self.kind if coding or self.kind in DESIGNS else None):
            raise ValueError("its networks do not fit its kind and its field")
        return self

    def module(self) -> nn.Module:
        """With no weights yet."""
        if self.coding and isinstance(self.start, FieldStart):
            return blank_module(self.start, self.coding, self.members)
        return self.start.module()


@dataclass(frozen=True, eq=False)
class Prior:
    """What was learnt of a class. `module` holds it: a coordinate network, a radiance field, or a conditional one."""

    record: PriorRecord
    module: nn.Module
    path: Path | None = None

    def __repr__(self) -> str:
        return f"Prior({self.record.kind!r}, task={self.record.start.task!r}, steps={self.record.tally.steps})"

    @property
    def name(self) -> str:
        return str(self.path or "This prior")

    def facts(self) -> dict[str, Any]:
        record = self.record
        return {
            "kind": record.kind,
            "task": record.start.task,
            **record.model_dump(include={"format", "members", "seed"}),
            **record.tally.model_dump(include={"steps", "seconds"}),
            "adapted_psnr": record.psnr,
            "parameters": sum(parameter.numel() for parameter in self.module.parameters()),
            **record.recipe.model_dump(),
            **(record.coding.model_dump() if record.coding else {}),
        }


def write_prior(path: Path, prior: Prior) -> None:
    tensors = dict(arrays_of(prior.module))
    record = prior.record.model_copy(update={"checksum": _checksum(tensors)})
    path.write_bytes(tensor_files.save(tensors, {_RECORD_KEY: record.model_dump_json()}))


def open_prior(path: Path) -> Prior:
    if not path.is_file():
        raise RayloomError(f"{path} {'is a folder' if path.exists() else 'does not exist'}. {_REMEDY}")
    try:
        with safe_open(path, "numpy") as file:
            text, names = (file.metadata() or {}).get(_RECORD_KEY), file.keys()
            tensors = {name: file.get_tensor(name) for name in names} if text else {}
    except (SafetensorError, OSError, TypeError) as error:
        raise RayloomError(f"{path} is not a prior, or is damaged ({error}). {_REMEDY}") from None
    if text is None:
        raise RayloomError(f"{path} holds weights, but is not a prior. {_REMEDY}")
    record = parsed_record(path, text, PriorRecord, FORMAT)
    if _checksum(tensors) != record.checksum:
        raise RayloomError(f"{path} does not match its checksum. {DAMAGED}")
    module = record.module()
    load_checked(module, path, tensors, "its header")
    return Prior(record, module.eval(), path)


def as_prior(prior: Prior | str | PathLike[str]) -> Prior:
    return prior if isinstance(prior, Prior) else open_prior(Path(prior).expanduser())


def _checksum(tensors: Arrays) -> str:
    return checksum(b"".join(tensors[name].tobytes() for name in sorted(tensors)))
