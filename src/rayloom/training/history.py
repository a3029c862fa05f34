"""The metrics log of a run, and the curve that is drawn from it."""

import json
from pathlib import Path

from pydantic import BaseModel, ValidationError

from rayloom.training.budget import Counters, Step
from rayloom.training.metrics import psnr_of

_ENTRIES = 200  # Over a whole budget.


class Entry(BaseModel):
    step: int
    seconds: float
    psnr: float  # Of the training pixels, since the entry before.
    rays: int
    samples: int


class History:
    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self._errors: list[float] = []
        self._due = 0.0

    @classmethod
    def read(cls, path: Path, steps: int) -> "History":
        """The entries up to so many steps. A run is whole without its log, so a lost or broken one starts afresh."""
        try:
            entries = [Entry.model_validate_json(line) for line in path.read_bytes().splitlines()]
        except (OSError, ValidationError):
            entries = []
        return cls([entry for entry in entries if entry.step <= steps])

    def note(self, step: Step, counters: Counters) -> None:
        self._errors.append(step.error)
        if step.progress >= self._due:
            psnr = psnr_of(sum(self._errors) / len(self._errors))
            counts = {"rays": counters.rays, "samples": counters.samples}
            self.entries.append(
                Entry(step=counters.steps, seconds=round(counters.seconds, 3), psnr=round(psnr, 3), **counts)
            )
            self._errors, self._due = [], min(1, step.progress + 1 / _ENTRIES)

    def write(self, path: Path) -> None:
        path.write_bytes("".join(json.dumps(entry.model_dump()) + "\n" for entry in self.entries).encode())

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure  # Slow to import.

        figure = Figure(figsize=(6.4, 3.6), dpi=110)
        axes = figure.add_axes((0.1, 0.14, 0.87, 0.82))
        axes.plot([entry.seconds for entry in self.entries], [entry.psnr for entry in self.entries], color="#27407a")
        axes.set(xlabel="seconds of training", ylabel="PSNR of training pixels (dB)", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.savefig(path, format="png")
