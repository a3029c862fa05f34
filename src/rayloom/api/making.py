"""`make`: the whole job, as a list of stages that can be left and taken up again."""

import hashlib
import os
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel

from rayloom.api.baking import bake
from rayloom.api.editing import edit
from rayloom.api.machine import Device, computing
from rayloom.api.meshing import mesh
from rayloom.api.models import Place, load
from rayloom.api.rendering import render
from rayloom.api.scoring import evaluate
from rayloom.api.training import train
from rayloom.baking.snerg.baker import Recipe
from rayloom.baking.snerg.pictures import CodecName
from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.files import check_vacant
from rayloom.base.progress import duration, log
from rayloom.base.stored import read_record, write_record
from rayloom.capture.estimate import estimate_poses
from rayloom.capture.folder import TRANSFORMS
from rayloom.editing import stored as edits
from rayloom.editing.changes import SUBJECT, Crop, box_of
from rayloom.scenes.layouts.llff import POSES_FILE
from rayloom.scenes.readers import is_scene
from rayloom.training import runs
from rayloom.training.budget import Budget
from rayloom.training.scoring import SCORES_FILE, Scores, remove_scores
from rayloom.viewer.page import PAGE_FILE

FORMAT = 1
JOURNAL_FILE = "make.json"
_FRUITLESS = ", without a product"  # In the journal: the stage is done, though its file is not there.
_FILES_COMPARED = 50_000
_TUNING_SECONDS = 20
_MESH_FILE, _TOUR_FILE, _TOUR_SIDE = "mesh.glb", "tour.mp4", 960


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
    product: str  # The file in the job's folder that shows the stage to be done.
    work: Callable[[Job, bool], object]  # The flag says that an earlier call began this stage from the same inputs.
    options: tuple[str, ...] = ()  # The job's fields on which the product depends.
    wanted: Callable[[Job], bool] = lambda _: True


class Made(BaseModel):
    """What `make` left in `out`."""

    out: Path
    page: Path
    page_megabytes: float
    products: dict[str, Path]  # By stage.
    seconds: dict[str, float]  # Of the stages that had work to do this time.
    psnr: float | None  # Of the baked model, if there are test views.
    views: int


class _Journal(BaseModel):
    format: Literal[1] = 1
    source: str  # A fingerprint.
    stages: dict[str, str | None] = {}  # The options that each was finished with, or a mark that it was only begun.


def _train(job: Job, begun: bool) -> None:
    same_views = (
        begun and (job.run / runs.RECORD_FILE).exists() and runs.record_of(job.run).capture.hold_out == job.hold_out
    )
    train(job.scene, job.run, seconds=job.seconds, hold_out=job.hold_out, resume=same_views, force=True)
    remove_scores(job.folder)


def _mesh(job: Job, _: bool) -> str:
    """Without a mesh there are still a page and a video. Only if it has no surface is it not worth another try."""
    (job.folder / _MESH_FILE).unlink(missing_ok=True)
    # After only seconds a field is haze, which is slow to render and has no detail for fine voxels to find.
    resolution = round(24 + 16 * job.seconds) if job.seconds and job.seconds < 10 else None
    try:
        mesh(job.run, job.folder / _MESH_FILE, crop=SUBJECT if job.crop is None else job.crop, resolution=resolution)
    except RayloomError as error:
        log.warning("Going on without a mesh. %s", error)
        return _FRUITLESS * isinstance(error, NoSurfaceError)
    return ""


def _bake(job: Job, _: bool) -> None:
    """The page gets a folder to itself, which can be published whole: the baked model's holds cameras and a path."""
    seconds = min(_TUNING_SECONDS, (job.seconds or 60) / 3)
    model, scene = (job.run, job.scene) if job.crop is None else (job.cropped, None)
    bake(
        model, job.baked, scene=scene, codec=job.codec, max_mb=job.max_mb, seconds=seconds, title=job.title, force=True
    )
    (job.folder / "web").mkdir(exist_ok=True)
    (job.baked / PAGE_FILE).replace(job.folder / "web" / PAGE_FILE)


def _tour(job: Job, _: bool) -> None:
    baked = load(job.baked)
    first = next(iter(baked.capture.train.values()))
    shown = first.downscaled(max(1, max(first.width, first.height) / _TOUR_SIDE))
    render(baked, job.folder / _TOUR_FILE, cameras="tour", size=(shown.width, shown.height), force=True)


def _score(job: Job, _: bool) -> None:
    """A cropped model cannot match the photos, so then the whole run is scored."""
    evaluate(job.baked if job.crop is None else job.run, job.scene, out=job.folder / "eval", lpips=False, force=True)


POSES = Stage(
    "poses",
    "Finding the cameras",
    f"scene/{TRANSFORMS}",
    lambda job, _: log.info("%s", estimate_poses(job.source, job.scene, force=True)),
    wanted=lambda job: job.scene != job.source,
)
STAGES = [
    POSES,
    Stage("train", "Training", f"run/{runs.RECORD_FILE}", _train, ("seconds", "hold_out")),
    Stage(
        "crop",
        "Cropping",
        f"cropped/{edits.RECORD_FILE}",
        lambda job, _: edit(job.run, job.cropped, crop=job.crop, force=True),
        ("crop",),
        wanted=lambda job: job.crop is not None,
    ),
    Stage("mesh", "Meshing", _MESH_FILE, _mesh, ("crop",)),
    Stage("bake", "Baking the web page", f"web/{PAGE_FILE}", _bake, ("codec", "max_mb", "title")),
    Stage("tour", "Filming a tour", _TOUR_FILE, _tour),
    Stage("score", "Scoring", f"eval/{SCORES_FILE}", _score, wanted=lambda job: job.hold_out is not None),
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
        return carry_out(job, STAGES, _fingerprint(source, folder), force=force)


def carry_out(job: Job, stages: Sequence[Stage], fingerprint: str, *, force: bool) -> Made:
    """Do each wanted stage that is not done yet, and all after it. `fingerprint` tells this input from others."""
    _check_options(job)
    journal, is_new = _journal(job.folder, fingerprint, force), not job.folder.exists()
    stages, seconds = [stage for stage in stages if stage.wanted(job)], {}
    job.folder.mkdir(parents=True, exist_ok=True)
    try:
        for number, stage in enumerate(stages):
            heading = f"[{number + 1}/{len(stages)}] {stage.title}"
            options = ascii([getattr(job, name) for name in stage.options])
            product = job.folder / stage.product
            if journal.stages.get(stage.name) == options + _FRUITLESS * (not product.exists()):
                log.info("%s: done before.", heading)
                continue
            log.info("%s", heading)
            # Until the stage has replaced a product of other inputs, there is nothing to go on from.
            stale = f"begun over {zlib.crc32(product.read_bytes()) if product.exists() else None}"
            begun, began = journal.stages.get(stage.name, stale) != stale, time.monotonic()
            earlier = {before.name: journal.stages[before.name] for before in stages[:number]}
            _note(job.folder, journal, earlier | {stage.name: None if begun else stale})
            fruitless = stage.work(job, begun) == _FRUITLESS
            _note(job.folder, journal, earlier | {stage.name: options + _FRUITLESS * fruitless})
            seconds[stage.name] = time.monotonic() - began
            log.info("%s took %s.", stage.title, duration(seconds[stage.name]))
    except RayloomError:
        _tidy(job.folder, is_new)
        raise
    return _made(job, stages, seconds)


def _check_options(job: Job) -> None:
    """A mistake in a late stage's options should not wait for the early ones."""
    Recipe(job.codec, job.max_mb)
    box_of(job.crop)
    if job.seconds is not None:
        Budget(job.seconds)
    if job.hold_out is not None and job.hold_out < 2:
        raise RayloomError(f"--hold-out must be 2 or more, not {job.hold_out}. The usual choice is 8.")


def _journal(folder: Path, fingerprint: str, force: bool) -> _Journal:
    if force or not (folder / JOURNAL_FILE).is_file():
        check_vacant(folder, force=force)
        return _Journal(source=fingerprint)
    journal = read_record(folder / JOURNAL_FILE, _Journal, FORMAT)
    if journal.source != fingerprint:
        raise RayloomError(f"{folder} was made from other input. Choose another folder, or pass --force to overwrite.")
    return journal


def _note(folder: Path, journal: _Journal, stages: dict[str, str | None]) -> None:
    journal.stages = stages
    write_record(folder / JOURNAL_FILE, journal)


def _tidy(folder: Path, is_new: bool) -> None:
    """Input that was refused outright leaves nothing behind."""
    if [path.name for path in folder.iterdir()] == [JOURNAL_FILE]:
        (folder / JOURNAL_FILE).unlink()
        if is_new:
            folder.rmdir()


def _fingerprint(source: Path, folder: Path) -> str:
    """From the names and sizes of the input's files, so that it may be moved or copied between two calls."""
    digest, results = hashlib.sha256(), folder.resolve()

    def files(parent: Path) -> list[Path]:
        found = []
        for root, folders, names in os.walk(parent):
            shown = (name for name in folders if not name.startswith("."))
            folders[:] = sorted(name for name in shown if Path(root, name).resolve() != results)
            found += [Path(root, name) for name in sorted(names) if not name.startswith(".")]
            if len(found) > _FILES_COMPARED:
                break
        return found

    for path in files(source) if source.is_dir() else [source]:
        digest.update(ascii((path.name, path.stat().st_size if path.exists() else None)).encode())
    return digest.hexdigest()[:16]


def _made(job: Job, stages: Sequence[Stage], seconds: dict[str, float]) -> Made:
    products = {stage.name: job.folder / stage.product for stage in stages}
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
