"""A job, its stages, and doing those that are due."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from rayloom.baking.snerg.baker import Recipe
from rayloom.baking.snerg.pictures import CodecName
from rayloom.base.errors import RayloomError
from rayloom.base.files import digest
from rayloom.base.progress import duration, log
from rayloom.base.records import RUN_FILE, write_record
from rayloom.base.store import Output, is_vacant, output_folder
from rayloom.editing.changes import SUBJECT, Crop, box_of
from rayloom.making.journal import JOURNAL_FILE, Entry, Journal, Journal1, fingerprint, read_journal
from rayloom.models.opening import files_of, kind_of
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.training.budget import Budget
from rayloom.training.scoring import Scores

_KINDS = {"scene": "scene", "run": "run", "cropped": "edit", "baked": "bake", "eval": "scores"}  # Of the subfolders.


@dataclass(frozen=True)
class Job:
    source: Path
    scene: Path  # The source itself, if that has poses.
    folder: Path
    title: str
    seconds: float | None = None
    hold_out: int | None = None
    codec: CodecName = "png"
    max_mb: float | None = None
    crop: Crop | None = None
    superseded: str | None = None  # As in the journal.

    @property
    def run(self) -> Path:
        return self.folder / "run"

    @property
    def cropped(self) -> Path:
        return self.folder / "cropped"

    @property
    def baked(self) -> Path:
        return self.folder / "baked"


class Stage(NamedTuple):
    name: str
    title: str
    work: Callable[[Job, Output], bool | None]  # It returns False if there is nothing to make.
    reads: Callable[[Job], Path | None] = lambda _: None  # A scene or a model.
    files: tuple[str, ...] = ()  # What it stages in the job's own folder.
    inner: str | None = None  # The record that its command writes, in a subfolder that is an output of its own.
    options: tuple[str, ...] = ()  # The job's fields on which the result depends.
    wanted: Callable[[Job], bool] = lambda _: True
    check: Callable[[Job, bool], None] = lambda *_: None  # Before the work. It is told if the inputs are as before.

    @property
    def products(self) -> list[str]:
        return [*self.files, *filter(None, [self.inner])]

    def options_of(self, job: Job) -> str:
        return ascii([getattr(job, name) for name in self.options])


class Made(BaseModel):
    """What `make` left in `out`."""

    out: Path
    page: Path
    page_megabytes: float
    products: dict[str, Path]  # By stage.
    seconds: dict[str, float]  # Of the stages that had work to do this time.
    psnr: float | None  # Of the baked model, if there are test views.
    views: int


def run_id(job: Job) -> str | None:
    return digest(job.run / RUN_FILE) if (job.run / RUN_FILE).is_file() else None


def carry_out(job: Job, every: Sequence[Stage], source: str, inputs: Sequence[Path], *, force: bool) -> Made:
    """Do each wanted stage that is not done yet. `source` is a fingerprint that tells this input from others."""
    _check_options(job)
    stages, seconds, content = [stage for stage in every if stage.wanted(job)], {}, cache(_content)
    begun = (job.folder / JOURNAL_FILE).is_file()
    with output_folder(
        job.folder, "make", force=force, continuing=begun, inputs=inputs, names=[JOURNAL_FILE]
    ) as output:
        journal = (
            _continued(job, every, source) if begun and not force else Journal(source=source, superseded=run_id(job))
        )
        job = replace(job, superseded=journal.superseded)

        def is_done(stage: Stage) -> bool:
            entry = journal.stages.get(stage.name, Entry())
            whole = entry.fruitless or all((job.folder / name).exists() for name in stage.products)
            same = entry.done and entry.options == stage.options_of(job)
            return whole and same and entry.inputs == content(stage.reads(job))

        def note(stage: Stage, entry: Entry) -> None:
            journal.stages[stage.name] = entry
            write_record(output.staging / JOURNAL_FILE, journal)
            output.commit(JOURNAL_FILE, keep=True)

        _check_room(job, stages, is_done, output, inputs)
        for number, stage in enumerate(stages):
            heading = f"[{number + 1}/{len(stages)}] {stage.title}"
            if is_done(stage):
                log.info("%s: done before.", heading)
                continue
            entry, began = Entry(inputs=content(stage.reads(job)), options=stage.options_of(job)), time.monotonic()
            stage.check(job, entry.inputs == journal.stages.get(stage.name, entry).inputs)
            log.info("%s", heading)
            note(stage, entry)
            try:
                fruitless = stage.work(job, output) is False
            except RayloomError:
                if [path.name for path in job.folder.glob("[!.]*")] == [JOURNAL_FILE]:  # The input was refused.
                    output.remove([JOURNAL_FILE])
                raise
            output.commit(keep=True)  # By itself: a stage is not done if a file could not take its place.
            if run_id(job) != journal.superseded:
                journal.superseded = None
            note(stage, entry.model_copy(update={"done": True, "fruitless": fruitless}))
            content.cache_clear()
            seconds[stage.name] = time.monotonic() - began
            log.info("%s took %s.", stage.title, duration(seconds[stage.name]))
    return _made(job, [stage for stage in stages if not journal.stages[stage.name].fruitless], seconds)


def _check_options(job: Job) -> None:
    """A mistake in a late stage's options should not wait for the early ones."""
    Recipe(job.codec, job.max_mb)
    box_of(job.crop)
    if job.seconds is not None:
        Budget(job.seconds)
    if job.hold_out is not None and job.hold_out < 2:
        raise RayloomError(f"`hold_out=` must be 2 or more, not {job.hold_out}. The usual choice is 8.")


def _content(place: Path | None) -> str:
    """The fingerprint of a model or a scene. It is empty if there is none yet."""
    if place and kind_of(place):
        return fingerprint(files_of(place))
    return fingerprint(load_scene(place).inputs) if place and (place.is_file() or is_scene(place)) else ""


def _continued(job: Job, stages: Sequence[Stage], source: str) -> Journal:
    journal = read_journal(job.folder)
    if isinstance(journal, Journal1) and (journal.source == source or journal.is_of(job.source, job.folder)):
        then = replace(job, crop=SUBJECT if "crop" in journal.stages else None)  # It decides what a stage read.
        journal = journal.upgraded(source, {stage.name: _content(stage.reads(then)) for stage in stages}, run_id(job))
    if isinstance(journal, Journal1) or journal.source != source:
        raise RayloomError(
            f"{job.folder} was made from other input, or the input has changed. "
            "Choose another folder, or pass `force=True` to start afresh."
        )
    return journal


def _check_room(
    job: Job, stages: Sequence[Stage], is_done: Callable[[Stage], bool], output: Output, inputs: Sequence[Path]
) -> None:
    """Refuse before any work if a stage that is due could not replace its files. Its command is then forced."""
    renewed: set[Path] = set()
    for stage in stages:
        if stage.reads(job) in renewed or not is_done(stage):
            output.reserve(stage.files)
            if stage.inner:
                renewed.add(folder := (job.folder / stage.inner).parent)
                if not is_vacant(folder):
                    with output_folder(folder, _KINDS[folder.name], force=output.force, continuing=True) as inner:
                        inner.protect(inputs)
                        inner.reserve([Path(stage.inner).name, *inner.listed])


def _made(job: Job, stages: Sequence[Stage], seconds: dict[str, float]) -> Made:
    products = {stage.name: job.folder / stage.products[0] for stage in stages}
    products = {name: path for name, path in products.items() if path.exists()}
    scores = Scores.model_validate_json(products["score"].read_bytes()) if "score" in products else None
    return Made(
        out=job.folder,
        page=products["bake"],
        page_megabytes=products["bake"].stat().st_size / 1e6,
        products=products,
        seconds=seconds,
        psnr=scores.psnr if scores else None,
        views=scores.views if scores else 0,
    )
