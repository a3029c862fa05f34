"""What `make` was asked for, and where its results lie."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from rayloom.baking.snerg.baker import Recipe
from rayloom.baking.snerg.pictures import CodecName
from rayloom.base.errors import RayloomError
from rayloom.base.files import digest
from rayloom.base.records import RUN_FILE
from rayloom.editing.changes import Changes, Crop, Distance
from rayloom.making.journal import Form
from rayloom.training.budget import Budget
from rayloom.viewer.page import parse_background


@dataclass(frozen=True)
class Job:
    source: Path
    scene: Path  # The source itself, if that has poses.
    folder: Path
    title: str
    seconds: float | None = None
    hold_out: int | None = None
    to: Form | None = None  # Left open, it is settled by the journal.
    codec: CodecName = "png"
    max_mb: float | None = None
    caption: str | None = None
    background: str | None = None
    first_view: str | Sequence[float] | None = None
    frames: int | None = None
    size: int | None = None
    wild: bool = False
    crop: Crop | None = None
    upright: bool = False
    length: float | None = None
    distance: Distance | None = None
    closed: bool = False
    given_up: Mapping[str, str] = field(default_factory=dict)  # As in the journal.

    def __post_init__(self) -> None:
        """A mistake in a late stage's options should not wait for the early ones."""
        Recipe(self.codec, self.max_mb)
        Changes(crop=self.crop, distance=self.distance)
        if self.background is not None:
            parse_background(self.background)
        if self.to not in (None, *get_args(Form)):
            raise RayloomError(f"`to=` takes {' or '.join(get_args(Form))}, not {self.to!r}.")
        if self.seconds is not None:
            Budget(self.seconds)
        if self.hold_out is not None and self.hold_out < 2:
            raise RayloomError(f"`hold_out=` must be 2 or more, not {self.hold_out}. The usual choice is 8.")
        if self.length is not None and not 1e-9 <= self.length <= 1e9:
            raise RayloomError(f"`length=` must be between 1e-9 and 1e9, not {self.length}.")
        if self.length is not None and self.distance is not None:
            raise RayloomError("Give `length=` or `distance=`, not both.")
        if self.scene == self.source and (self.frames, self.size) != (None, None):
            raise RayloomError(f"{self.source} has poses already, so `frames=` and `size=` do not apply to it.")

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def splats(self) -> Path:
        return self.folder / "splats"

    @property
    def cropped(self) -> Path:
        return self.folder / "cropped"

    @property
    def baked(self) -> Path:
        return self.folder / "baked"

    @property
    def trained(self) -> Path:
        """The run that the page is made of."""
        return self.splats if self.to == "splats" else self.run

    @property
    def edits(self) -> bool:
        return self.upright or any(each is not None for each in (self.crop, self.length, self.distance))

    @property
    def shown(self) -> Path:
        return self.cropped if self.edits else self.trained

    @property
    def nerf_aim(self) -> float | str | None:
        """Its seconds. As the start of Gaussians it is done once and for all, however long they train later."""
        return "a start" if self.to == "splats" else self.seconds

    def runs(self) -> dict[str, str]:
        """The checksum of each run that is there, by its folder's name."""
        return {run.name: digest(run / RUN_FILE) for run in (self.run, self.splats) if (run / RUN_FILE).is_file()}

    def goes_on_with(self, run: Path) -> bool:
        return self.runs().get(run.name) not in (None, self.given_up.get(run.name))
