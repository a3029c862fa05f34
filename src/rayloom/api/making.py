"""`make`: the whole job, as a list of stages that can be left and taken up again."""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from rayloom.api.baking import bake
from rayloom.api.editing import edit
from rayloom.api.journal import JOURNAL_FILE, Entry, Journal, Journal1, fingerprint, read_journal
from rayloom.api.machine import Device, computing
from rayloom.api.meshing import mesh_of
from rayloom.api.models import Place, as_model, files_of, inputs_of, kind_of, load
from rayloom.api.rendering import render
from rayloom.api.scoring import evaluate
from rayloom.api.training import train
from rayloom.baking.snerg.baker import Recipe
from rayloom.baking.snerg.pictures import CodecName
from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.files import digest
from rayloom.base.progress import duration, log
from rayloom.base.records import BAKE_FILE, EDIT_FILE, RUN_FILE, write_record
from rayloom.base.store import Output, is_vacant, output_folder
from rayloom.capture.estimate import estimate_poses, originals_of
from rayloom.capture.folder import TRANSFORMS
from rayloom.editing.changes import Crop, box_of
from rayloom.meshing.extraction import Detail
from rayloom.meshing.formats import write_mesh
from rayloom.scenes.layouts.llff import POSES_FILE
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.training import runs
from rayloom.training.budget import Budget
from rayloom.training.scoring import SCORES_FILE, Scores, remove_scores
from rayloom.viewer.page import PAGE_FILE

_TUNING_SECONDS = 20
_MESH_FILE, _TOUR_FILE, _WEB_FILE, _TOUR_SIDE = "mesh.glb", "tour.mp4", f"web/{PAGE_FILE}", 960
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


def _run_id(job: Job) -> str | None:
    return digest(job.run / RUN_FILE) if (job.run / RUN_FILE).is_file() else None


def _has_run(job: Job) -> bool:
    return _run_id(job) not in (None, job.superseded)


def _check_run_goes_on(job: Job, same_scene: bool) -> None:
    """Only --force gives up a trained run."""
    if not _has_run(job):
        return
    afresh = "To train anew, move it away or pass --force."
    if (before := runs.record_of(job.run).capture.hold_out) != job.hold_out:
        how, remedy = (f"with --hold-out {before}", "Pass that") if before else ("without --hold-out", "Leave it out")
        raise RayloomError(f"{job.run} was trained {how}. {remedy} to go on. {afresh}")
    if not same_scene:
        raise RayloomError(f"{job.scene} has changed since {job.run} was trained on it. {afresh}")


def _train(job: Job, _: Output) -> None:
    train(job.scene, job.run, seconds=job.seconds, hold_out=job.hold_out, resume=_has_run(job), force=True)
    remove_scores(job.folder)


def _crop(job: Job, _: Output) -> None:
    edit(job.run, job.cropped, crop=job.crop, force=True)


def _mesh(job: Job, output: Output) -> bool:
    """Without a mesh there are still a page and a video. Only if it has no surface is it not worth another try."""
    # After only seconds a field is haze, which is slow to render and has no detail for fine voxels to find.
    resolution = round(24 + 16 * job.seconds) if job.seconds and job.seconds < 10 else None
    try:
        made = mesh_of(as_model(job.run), box_of(job.crop), Detail(resolution=resolution))
    except RayloomError as error:
        log.warning("Going on without a mesh. %s", error)
        output.remove([_MESH_FILE])
        return not isinstance(error, NoSurfaceError)
    write_mesh(output.staging / _MESH_FILE, made.without_location())
    return True


def _shown(job: Job) -> Path:
    return job.run if job.crop is None else job.cropped


def _bake(job: Job, output: Output) -> None:
    """The page gets a folder to itself, which can be published whole: the baked model's holds cameras and a path."""
    seconds, scene = min(_TUNING_SECONDS, (job.seconds or 60) / 3), job.scene if job.crop is None else None
    model, title = _shown(job), job.title
    bake(model, job.baked, scene=scene, codec=job.codec, max_mb=job.max_mb, seconds=seconds, title=title, force=True)
    (output.staging / _WEB_FILE).parent.mkdir()
    shutil.copyfile(job.baked / PAGE_FILE, output.staging / _WEB_FILE)
    with output_folder(job.baked, "bake", force=False, continuing=True) as baked:
        baked.remove([PAGE_FILE])


def _tour(job: Job, output: Output) -> None:
    baked = load(job.baked)
    first = next(iter(baked.capture.train.values()))
    shown = first.downscaled(max(1, max(first.width, first.height) / _TOUR_SIDE))
    render(baked, output.staging / _TOUR_FILE, cameras="tour", size=(shown.width, shown.height))


def _scored(job: Job) -> Path:
    """A cropped model cannot match the photos, so then the whole run is scored."""
    return job.baked if job.crop is None else job.run


def _score(job: Job, _: Output) -> None:
    evaluate(_scored(job), job.scene, out=job.folder / "eval", lpips=False, force=True)


STAGES = [
    Stage(
        "poses",
        "Finding the cameras",
        lambda job, _: log.info("%s", estimate_poses(job.source, job.scene, force=True)),
        inner=f"scene/{TRANSFORMS}",
        wanted=lambda job: job.scene != job.source,
    ),
    Stage(
        "train",
        "Training",
        _train,
        lambda job: job.scene,
        inner=f"run/{RUN_FILE}",
        options=("seconds", "hold_out"),
        check=_check_run_goes_on,
    ),
    Stage(
        "crop",
        "Cropping",
        _crop,
        lambda job: job.run,
        inner=f"cropped/{EDIT_FILE}",
        options=("crop",),
        wanted=lambda job: job.crop is not None,
    ),
    Stage("mesh", "Meshing", _mesh, lambda job: job.run, (_MESH_FILE,), options=("crop",)),
    Stage(
        "bake", "Baking the web page", _bake, _shown, (_WEB_FILE,), f"baked/{BAKE_FILE}", ("codec", "max_mb", "title")
    ),
    Stage("tour", "Filming a tour", _tour, lambda job: job.baked, (_TOUR_FILE,)),
    Stage(
        "score", "Scoring", _score, _scored, inner=f"eval/{SCORES_FILE}", wanted=lambda job: job.hold_out is not None
    ),
]


def make(
    input: Place,
    out: Place,
    *,
    seconds: float | None = None,
    hold_out: int | None = None,
    codec: CodecName = "png",
    max_mb: float | None = None,
    title: str | None = None,
    crop: Crop | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Made:
    """From a video, a folder of photos or a posed scene to `out`/web/index.html, mesh.glb and tour.mp4.

    `seconds` is the training time, which by default suits the scene. With `hold_out`, the result is also scored.
    `crop` keeps only the "subject" or a box (x0, y0, z0, x1, y1, z1) in all three.
    Called again, it continues where it stopped, and repeats only what changed options affect. `force` starts afresh.
    """
    source, folder = Path(input).expanduser(), Path(out).expanduser()
    if not source.exists():
        raise RayloomError(f"{source} does not exist. Name a video, a folder of photos or a scene.")
    if source.resolve() == folder.resolve():
        raise RayloomError(f"{folder} is the input itself. Choose another folder for the results.")
    posed = is_scene(source) or source.suffix == ".json" or source.name == POSES_FILE
    named = source.resolve().parent if posed and source.is_file() else source.resolve()
    title = (named.stem if named.is_file() else named.name) if title is None else title
    job = Job(source, source if posed else folder / "scene", folder, title, seconds, hold_out, codec, max_mb, crop)
    with computing(device, threads):
        scene = load_scene(source) if posed else None
        files = scene.inputs if scene else originals_of(source, job.scene)
        return carry_out(job, STAGES, fingerprint(files), list(inputs_of(scene)) or files, force=force)


def carry_out(job: Job, stages: Sequence[Stage], source: str, inputs: Sequence[Path], *, force: bool) -> Made:
    """Do each wanted stage that is not done yet. `source` is a fingerprint that tells this input from others."""
    _check_options(job)
    stages, seconds, content = [stage for stage in stages if stage.wanted(job)], {}, cache(_content)
    begun = (job.folder / JOURNAL_FILE).is_file()
    with output_folder(
        job.folder, "make", force=force, continuing=begun, inputs=inputs, names=[JOURNAL_FILE]
    ) as output:
        journal = _continued(job, source) if begun and not force else Journal(source=source, superseded=_run_id(job))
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
        raise RayloomError(f"--hold-out must be 2 or more, not {job.hold_out}. The usual choice is 8.")


def _content(place: Path | None) -> str:
    """The fingerprint of a model or a scene. It is empty if there is none yet."""
    if place and kind_of(place):
        return fingerprint(files_of(place))
    return fingerprint(load_scene(place).inputs) if place and (place.is_file() or is_scene(place)) else ""


def _continued(job: Job, source: str) -> Journal:
    journal = read_journal(job.folder)
    if isinstance(journal, Journal1) and (journal.source == source or journal.is_of(job.source, job.folder)):
        reads = {"scene": None} | {stage.name: stage.reads(job) for stage in STAGES}
        journal = journal.upgraded(source, {name: _content(place) for name, place in reads.items()}, _run_id(job))
    if isinstance(journal, Journal1) or journal.source != source:
        raise RayloomError(
            f"{job.folder} was made from other input, or the input has changed. "
            "Choose another folder, or pass --force to start afresh."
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
