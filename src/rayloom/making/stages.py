"""A job's stages, and doing those that are due."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from rayloom.base.errors import RayloomError
from rayloom.base.progress import duration, log
from rayloom.base.records import write_record
from rayloom.base.reuse import reused
from rayloom.base.store import Output, is_vacant, output_folder
from rayloom.editing.changes import SUBJECT
from rayloom.making.job import Job
from rayloom.making.journal import JOURNAL_FILE, Entry, Journal, Journal1, fingerprint, read_journal
from rayloom.models.opening import files_of, kind_of
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.scenes.scene import Scene
from rayloom.training.rehearsal import Rehearsal, rehearsing
from rayloom.training.scoring import Scores

# The kind of result in each subfolder.
_KINDS = {"scene": "scene", "run": "run", "splats": "run", "cropped": "edit", "baked": "bake", "eval": "scores"}


class Stage(NamedTuple):
    name: str
    title: str
    work: Callable[[Job, Output], bool | None]  # It returns False if there is nothing to make.
    reads: Callable[[Job], Sequence[Path]] = lambda _: ()  # Scenes and models.
    files: tuple[str, ...] = ()  # What it stages in the job's own folder.
    inner: str | None = None  # The record that its command writes, in a subfolder that is an output of its own.
    options: tuple[str, ...] = ()  # The job's fields on which the result depends.
    switches: tuple[str, ...] = ()  # More of those, which count only if set, so that earlier journals still hold.
    wanted: Callable[[Job], bool] = lambda _: True
    check: Callable[[Job, Entry, Entry], None] = lambda *_: None  # Before the work, with its last entry and its next.
    rehearsal: Rehearsal | None = None  # It compiles the stage's kernels during the stages before.
    news: Callable[[Job], str | None] = lambda _: None  # What to say afterwards.

    @property
    def products(self) -> list[str]:
        return [*self.files, *filter(None, [self.inner])]

    def options_of(self, job: Job) -> str:
        switched = [(name, on) for name in self.switches if (on := getattr(job, name)) is not None and on is not False]
        return ascii([*(getattr(job, name) for name in self.options), *switched])


class Made(BaseModel):
    """What `make` left in `out`."""

    out: Path
    page: Path
    page_megabytes: float
    products: dict[str, Path]  # By stage.
    seconds: dict[str, float]  # Of the stages that had work to do this time.
    psnr: float | None  # Of the baked model, if there are test views.
    views: int


def carry_out(job: Job, every: Sequence[Stage], source: str, inputs: Sequence[Path], *, force: bool) -> Made:
    """Do each wanted stage that is not done yet. `source` is a fingerprint that tells this input from others."""
    seconds, content, begun = {}, cache(_content), (job.folder / JOURNAL_FILE).is_file()
    with (
        output_folder(job.folder, "make", force=force, continuing=begun, inputs=inputs, names=[JOURNAL_FILE]) as output,
        ExitStack() as children,
    ):
        afresh = Journal(source=source, to="splats", given_up=job.runs())
        journal = _continued(job, every, source) if begun and not force else afresh
        journal.to = job.to or journal.to
        job = replace(job, to=journal.to, given_up=journal.given_up)
        stages = [stage for stage in every if stage.wanted(job)]

        def is_done(stage: Stage) -> bool:
            entry = journal.stages.get(stage.name, Entry())
            whole = entry.fruitless or all((job.folder / name).exists() for name in stage.products)
            same = entry.done and entry.options == stage.options_of(job)
            return whole and same and entry.inputs == content(*stage.reads(job))

        def checked_entry(stage: Stage) -> Entry:
            entry = Entry(inputs=content(*stage.reads(job)), options=stage.options_of(job))
            stage.check(job, journal.stages.get(stage.name, entry), entry)
            return entry

        def note(stage: Stage, entry: Entry) -> None:
            journal.stages[stage.name] = entry
            write_record(output.staging / JOURNAL_FILE, journal)
            output.commit(JOURNAL_FILE, keep=True)

        due = dict(_due(job, stages, is_done))
        for stage, waits in due.items():  # Refuse before any work, where that can be known.
            if not waits:
                checked_entry(stage)
            _check_room(job, stage, output, inputs)
        await_kernels = children.enter_context(rehearsing(stage.rehearsal for stage in due if stage.rehearsal))
        for number, stage in enumerate(stages):
            heading = f"[{number + 1}/{len(stages)}] {stage.title}"
            if is_done(stage):
                log.info("%s: done before.", heading)
                continue
            entry, began = checked_entry(stage), time.monotonic()
            log.info("%s", heading)
            note(stage, entry)
            if stage.rehearsal:  # A budget in seconds needs the cores to itself.
                await_kernels()
            try:
                fruitless = stage.work(job, output) is False
            except RayloomError:
                if [path.name for path in job.folder.glob("[!.]*")] == [JOURNAL_FILE]:  # The input was refused.
                    output.remove([JOURNAL_FILE])
                raise
            output.commit(keep=True)  # By itself: a stage is not done if a file could not take its place.
            journal.given_up = dict(journal.given_up.items() & job.runs().items())
            note(stage, entry.model_copy(update={"done": True, "fruitless": fruitless}))
            content.cache_clear()
            seconds[stage.name] = time.monotonic() - began
            log.info("%s took %s.", stage.title, duration(seconds[stage.name]))
            if news := stage.news(job):
                log.info("%s", news)
    return _made(job, [stage for stage in stages if not journal.stages[stage.name].fruitless], seconds)


def scene_fingerprint(scene: Scene) -> str:
    return reused("fingerprint", scene, lambda: fingerprint(scene.inputs))


def _content(*places: Path) -> str:
    """The fingerprints of models and scenes, of those that are there yet."""

    def of(place: Path) -> str:
        if kind_of(place):
            return fingerprint(files_of(place))
        return scene_fingerprint(load_scene(place)) if place.is_file() or is_scene(place) else ""

    return "".join(map(of, places))


def _continued(job: Job, stages: Sequence[Stage], source: str) -> Journal:
    journal = read_journal(job.folder)
    if isinstance(journal, Journal1) and (journal.source == source or journal.is_of(job.source, job.folder)):
        crop = SUBJECT if "crop" in journal.stages else None  # It decides what a stage read.
        then = Job(job.source, job.scene, job.folder, job.title, to="snerg", crop=crop)
        journal = journal.upgraded(source, {stage.name: _content(*stage.reads(then)) for stage in stages}, job.runs())
    if isinstance(journal, Journal1) or journal.source != source:
        raise RayloomError(
            f"{job.folder} was made from other input, or the input has changed. "
            "Choose another folder, or pass `force=True` to start afresh."
        )
    return journal


def _due(job: Job, stages: Sequence[Stage], is_done: Callable[[Stage], bool]) -> Iterator[tuple[Stage, bool]]:
    """The stages that have work to do, and for each whether an earlier one will renew what it reads."""
    renewed: set[Path] = set()
    for stage in stages:
        if (waits := not renewed.isdisjoint(stage.reads(job))) or not is_done(stage):
            yield stage, waits
            if stage.inner:
                renewed.add((job.folder / stage.inner).parent)


def _check_room(job: Job, stage: Stage, output: Output, inputs: Sequence[Path]) -> None:
    """Refuse if the stage could not replace its files. Its command is then forced."""
    output.reserve(stage.files)
    if stage.inner and not is_vacant(folder := (job.folder / stage.inner).parent):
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
