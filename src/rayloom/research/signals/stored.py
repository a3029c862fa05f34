"""A finished fit, and its folder: `fit.json` and the network's weights, which carry their checksum in their name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from rayloom.base.errors import RayloomError
from rayloom.base.records import FIT_FILE, read_record, write_record
from rayloom.base.threads import spans
from rayloom.research.signals.arrays import check_room
from rayloom.research.signals.fitting import infer
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.tasks import Kind, grid_points, within
from rayloom.training.weights import arrays_of, load_checked, read_tensors, write_tensors

FORMAT = 1
RECORD_FILE = FIT_FILE
_POINTS_AT_ONCE = 2**20
_LAYOUTS = {"image": ([2], [1, 3]), "shape": ([3], [1]), "ct": ([2], [1]), "mri": ([2, 3], [1, 2])}  # Axes, channels.

Positive = Annotated[float, Field(gt=0)]


class FitRecord(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1] = 1
    kind: Kind
    design: Design
    shape: tuple[Annotated[int, Field(ge=1)], ...]
    unit: Positive = 1  # These four are the task's.
    radius: Positive | None = None
    origin: tuple[float, float, float] = (0, 0, 0)
    length: Positive = 1
    scores: dict[str, float] = {}
    scored_on: str = ""
    steps: int = 0
    seconds: float = 0
    search: dict[float, float] = {}  # The score of each scale that was tried.
    search_seconds: float = 0
    weights_file: Annotated[str, Field(pattern=r"^weights-[0-9a-f]{8}\.safetensors$")] = "weights-00000000.safetensors"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        axes, channels = _LAYOUTS[self.kind]
        if not (len(self.shape) == len(self.design.extent) in axes and self.design.channels in channels):
            raise ValueError("the kind, the shape and the design do not agree")
        return self


@dataclass(frozen=True, eq=False)
class Fit:
    """A signal, held by the PyTorch module `network`. `record.scores` says how well."""

    record: FitRecord
    network: CoordinateNetwork

    def __repr__(self) -> str:
        return f"Fit({self.record.kind!r}, shape={self.record.shape}, scores={self.record.scores})"

    def sample(self, size: int | Sequence[int] | None = None) -> np.ndarray:
        """The signal on a grid with this longest side, or of this shape. By default, on the input's own.

        A picture is from 0 to 1, a scan is in its input's units, and a shape is the logit of being inside.
        """
        return self.as_array(self.on_grid(self.grid(size)))

    def at(self, points: ArrayLike) -> np.ndarray:
        """The signal at points (..., axes): in a mesh's own frame, or else fractional indices of the input's array."""
        record, places = self.record, np.asarray(points, float)
        if places.shape[-1:] != (len(record.shape),) or not places.size or not np.isfinite(places).all():
            raise RayloomError(f"Give finite points of the shape (n, {len(record.shape)}), not {places.shape}.")
        shape = record.kind == "shape"
        places = (places - record.origin) / record.length if shape else (places + 0.5) / max(record.shape)
        flat = torch.from_numpy(places).float().reshape(-1, len(record.shape))
        values = self._values(flat)
        if shape:
            values[((flat < 0) | (flat > torch.tensor(record.design.extent))).any(1)] = -torch.inf
        return self.as_array(values.view(*places.shape[:-1], -1))

    def on_grid(self, shape: Sequence[int]) -> Tensor:
        """(*shape, channels), in the task's units."""
        extent, values = self.record.design.extent, torch.empty(*shape, self.record.design.channels)
        for rows in spans(shape[0], -(-values.numel() // _POINTS_AT_ONCE)):
            count, pitch = rows.stop - rows.start, extent[0] / shape[0]
            points = grid_points((count, *shape[1:]), (count * pitch, *extent[1:]))
            points[:, 0] += rows.start * pitch
            values[rows] = self._values(points).view(count, *values.shape[1:])
        return values

    def facts(self) -> dict[str, Any]:
        record = self.record
        design = record.design.model_dump(include={"encoding", "network", "scale", "width", "depth"})
        return {
            "kind": record.kind,
            **record.scores,
            **record.model_dump(mode="json", include={"scored_on", "shape", "steps", "seconds", "search_seconds"}),
            **design,
            "scale": record.design.scale if record.design.has_scale else None,
            "search": {f"{scale:g}": score for scale, score in record.search.items()} or None,
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
        }

    def grid(self, size: int | Sequence[int] | None) -> Sequence[int]:
        own = self.record.shape
        shape = own if size is None else np.atleast_1d(size).tolist()
        if len(shape) not in (1, len(own)) or not all(isinstance(side, int) and side >= 1 for side in shape):
            raise RayloomError(f"`size=` must be a whole number from 1 up, or {len(own)} of them, not {size}.")
        if len(shape) == 1:
            shape = [max(1, round(shape[0] * side / max(own))) for side in own]
        check_room("`size=`", shape, "Ask for less.", each=16 * self.record.design.channels)
        return shape

    def _values(self, points: Tensor) -> Tensor:
        record = self.record
        values = infer(self.network, points)
        return values * within(points, record.shape, record.radius) if record.radius else values

    def as_array(self, values: Tensor) -> np.ndarray:
        if self.record.kind == "image":
            return values.clamp(0, 1).squeeze(-1).numpy()
        values = values * self.record.unit
        return (torch.view_as_complex(values) if values.shape[-1] == 2 else values[..., 0]).numpy()


def write_fit(folder: Path, fit: Fit) -> None:
    fit.record.weights_file = write_tensors(folder, "weights", arrays_of(fit.network))
    write_record(folder / RECORD_FILE, fit.record)


def open_fit(folder: Path) -> Fit:
    if not (folder / RECORD_FILE).is_file():
        fault = f"has no {RECORD_FILE}" if folder.exists() else "does not exist"
        raise RayloomError(f"{folder} {fault}. Name the folder that `rayloom fit` wrote.")
    record = read_record(folder / RECORD_FILE, FitRecord, FORMAT)
    tensors, network = read_tensors(folder / record.weights_file), CoordinateNetwork(record.design)
    load_checked(network, folder / record.weights_file, tensors, RECORD_FILE)
    return Fit(record, network)
