import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rayloom.baking.compact.baker import TUNING_SECONDS
from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.records import BAKE_FILE, EDIT_FILE, RUN_FILE
from rayloom.base.reuse import forget, reusing
from rayloom.base.store import Output, output_folder
from rayloom.capture.estimate import LONGEST_SIDE, estimate_poses, originals_of
from rayloom.capture.folder import IMAGES, TRANSFORMS
from rayloom.commands.bake import bake
from rayloom.commands.edit import edit
from rayloom.commands.evaluate import evaluate
from rayloom.commands.export import export
from rayloom.commands.mesh import mesh
from rayloom.commands.options import (
    Background,
    Caption,
    Codec,
    Crop,
    Device,
    Distance,
    FirstView,
    Force,
    HoldOut,
    MaxMegabytes,
    Threads,
    Title,
    Upright,
)
from rayloom.commands.printing import Show, how_to_share
from rayloom.commands.render import render
from rayloom.commands.train import train
from rayloom.devices.computing import computing
from rayloom.editing.stored import assembly_of
from rayloom.making.budgets import split_seconds
from rayloom.making.job import Job
from rayloom.making.journal import Entry, Form, fingerprint
from rayloom.making.stages import Made, Stage, carry_out, scene_fingerprint
from rayloom.meshing.formats import write_mesh
from rayloom.methods.corrections.appearance import MEAN_LIGHT
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import open_model
from rayloom.rendering.model import Capture
from rayloom.rendering.paths import tour_seconds
from rayloom.scenes.layouts.llff import POSES_FILE
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.training import rehearsal, runs
from rayloom.training.budget import DEFAULT_SECONDS
from rayloom.training.run_record import record_of
from rayloom.training.scoring import SCORES_FILE, remove_scores
from rayloom.viewer.navigation import Sight
from rayloom.viewer.page import PAGE_FILE

_WEB_FILE, _SPLAT_FILE, _MESH_FILE, _TOUR_FILE = f"web/{PAGE_FILE}", "splats.ply", "mesh.glb", "tour.mp4"
_TOUR_SIDE, _TOUR_FPS = 960, 30
_AFRESH = "To train anew, move the run away or pass `force=True`."


def make(
    input: Place,
    out: Place,
    *,
    to: Form | None = None,
    seconds: float | None = None,
    hold_out: HoldOut = None,
    frames: int | None = None,
    size: int | None = None,
    wild: bool = False,
    codec: Codec | None = None,
    max_mb: MaxMegabytes = None,
    title: Title = None,
    caption: Caption = None,
    background: Background = None,
    first_view: FirstView = None,
    crop: Crop = None,
    upright: Upright = False,
    length: float | None = None,
    distance: Distance = None,
    closed: bool = False,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Made:
    """Turn a video or photos into a web page, a splat file, a mesh and a video. Run it again to continue.

    It then repeats only what changed options affect, while `force=True` starts afresh. With `hold_out=`, the result is
    also scored.

    Args:
        input: A video, a folder of photos, or a scene that has poses already.
        out: The folder to make. It gets web/index.html, splats.ply, mesh.glb and tour.mp4.
        to: What the page shows: Gaussians, or SNeRG's voxels, which have no splat file. By default what the folder has
            had so far, and in a new one splats.
        seconds: Training time. By default 45, and more for a large capture; for SNeRG 60 to 180, to suit the scene. A
            larger budget later goes on training.
        frames: The most frames to take from a video. By default 40 to 200, by how far the camera moves.
        size: The longest side of the photos or frames, in pixels. Larger ones are shrunk.
        wild: For photos in changing light, or with passers-by. The results have the first photo's light.
        codec: How to store SNeRG's voxels, by default as PNG. It implies `to='snerg'`.
        length: Scale so that the subject's longest side has this length.
        closed: Make the mesh a watertight solid, with what no camera saw filled in.
    """
    source, folder = Path(input).expanduser(), Path(out).expanduser()
    if not source.exists():
        raise RayloomError(f"{source} does not exist. Name a video, a folder of photos or a scene.")
    if source.resolve() == folder.resolve():
        raise RayloomError(f"{folder} is the input itself. Choose another folder for the results.")
    posed = is_scene(source) or source.suffix == ".json" or source.name == POSES_FILE
    title = _name_of(source, posed) if title is None else title
    if codec and to == "splats":
        raise RayloomError("`codec=` is for SNeRG's voxels. Leave out either that or `to='splats'`.")
    job = Job(
        source,
        source if posed else folder / "scene",
        folder,
        title,
        seconds,
        hold_out,
        to=to or ("snerg" if codec else None),
        codec=codec or "png",
        max_mb=max_mb,
        caption=caption,
        background=background,
        first_view=first_view,
        frames=frames,
        size=size,
        wild=wild,
        crop=crop,
        upright=upright,
        length=length,
        distance=distance,
        closed=closed,
    )
    with computing(device, threads), reusing():
        scene = load_scene(source) if posed else None
        files = scene.inputs if scene else originals_of(source, job.scene)
        content = scene_fingerprint(scene) if scene else fingerprint(files)
        return carry_out(job, STAGES, content, list(inputs_of(scene)) or files, force=force)


def report(made: Made, show: Show, /, **_: Any) -> None:
    parts = {
        "poses": "the photos and their cameras",
        "train": "the trained NeRF",
        "splats": "the trained Gaussians",
        "crop": "the part that was kept, as it was placed",
        "bake": "the model as the page shows it",
        "export": "the Gaussians, for other programs",
        "mesh": "a textured mesh of the subject",
        "tour": "a flight through the scene",
        "score": f"{made.psnr or 0:.1f} dB on {made.views} views that training never saw",
    }
    names = {stage: path.relative_to(made.out).parts[0] for stage, path in made.products.items()} | {"bake": "baked"}
    lines = [f"  {names[stage]:10} {text}" for stage, text in parts.items() if stage in names]
    lines = [f"Made {made.out}:", *lines, how_to_share(made.page, made.page_megabytes)]
    show(made.model_dump(mode="json"), "\n".join(lines))


def _name_of(source: Path, posed: bool) -> str:
    path = source.resolve()
    if path.is_file():
        return path.parent.name if posed else path.stem
    return path.parent.name if path.name == IMAGES else path.name


def _check_poses_may_change(job: Job, last: Entry, now: Entry) -> None:
    """A run is of no use without the poses that it was trained on."""
    if last.done and last.options != now.options and (job.goes_on_with(job.run) or job.goes_on_with(job.splats)):
        raise RayloomError(
            f"{job.folder} was trained on poses that were found with other `frames=` or `size=`. "
            "Give those of that time to go on, or pass `force=True` to start afresh."
        )


def _check_training(name: str, job: Job, last: Entry, now: Entry) -> None:
    """Only `force=True` gives up a trained run. The photos' names are known by now, so `first_view` need not wait."""
    if job.first_view is not None:
        Sight.parse(job.first_view, Capture.of(load_scene(job.scene), None))
    if not job.goes_on_with(run := job.folder / name):
        return
    record = record_of(run)
    for option, before in {"hold_out": record.capture.hold_out, "wild": record.settings.get("wild", False)}.items():
        if before != getattr(job, option):
            how = f"with `{option}={before}`. Pass that" if before else f"without `{option}=`. Leave it out"
            raise RayloomError(f"{run} was trained {how} to go on. {_AFRESH}")
    if last.inputs != now.inputs:
        raise RayloomError(f"{job.scene} has changed since {run} was trained on it. {_AFRESH}")


def _pose(job: Job, _: Output) -> None:
    size = LONGEST_SIDE if job.size is None else job.size
    log.info("%s", estimate_poses(job.source, job.scene, size=size, frames=job.frames, force=True))
    forget()


def _train(job: Job, _: Output) -> None:
    seconds, resume = split_seconds(job).nerf if job.to == "splats" else job.seconds, job.goes_on_with(job.run)
    if resume:
        record = record_of(job.run)
        if job.to == "splats" and (job.goes_on_with(job.splats) or record.tally.seconds >= (seconds or 0)):
            return
        if not seconds and job.goes_on_with(job.splats):  # So far it has only been their start.
            seconds = max(DEFAULT_SECONDS[record.space.kind], record.budget.seconds or 0)
    train(job.scene, job.run, seconds=seconds, hold_out=job.hold_out, wild=job.wild, resume=resume, force=True)
    remove_scores(job.folder)


def _train_splats(job: Job, _: Output) -> None:
    nerf, resume, share = runs.open_run(job.run), job.goes_on_with(job.splats), split_seconds(job)
    unspent = max(0, share.nerf - (nerf.record.budget.seconds or share.nerf))  # A larger budget leaves the NeRF be.
    train(
        job.scene,
        job.splats,
        method="splats",
        seconds=None if resume and not job.seconds else share.gaussians + unspent,
        hold_out=job.hold_out,
        wild=job.wild,
        start_from=nerf.under(MEAN_LIGHT) if job.wild else nerf,
        resume=resume,
        force=True,
    )
    remove_scores(job.folder)


def _crop(job: Job, _: Output) -> None:
    edit(
        job.trained, job.cropped, crop=job.crop, upright=job.upright, size=job.length, distance=job.distance, force=True
    )


def _shows_the_photos(job: Job) -> bool:
    return not (job.edits or job.wild)


def _first_view(job: Job) -> str | Sequence[float] | None:
    """Its points are the trained run's, like those of `crop` and `distance`, so they move with the model."""
    if job.first_view is None or not job.edits:
        return job.first_view
    (part,) = assembly_of([open_model(job.cropped)]).parts
    sight = Sight.parse(job.first_view, part.source.capture).moved(part.world_from_source)
    return job.first_view if sight.target is None else [*sight.eye, *sight.target]


def _bake(job: Job, output: Output) -> None:
    """The page gets a folder to itself, which can be published whole: the baked model's holds cameras and a path."""
    tunes = job.to == "snerg" or job.max_mb or job.edits
    bake(
        job.shown,
        job.baked,
        to=job.to,
        scene=job.scene if _shows_the_photos(job) else None,
        codec=job.codec,
        max_mb=job.max_mb,
        seconds=min(TUNING_SECONDS, job.seconds / 3) if tunes and job.seconds else None,
        title=job.title,
        caption=job.caption,
        background=job.background,
        first_view=_first_view(job),
        force=True,
    )
    forget("photos")
    (output.staging / _WEB_FILE).parent.mkdir()
    shutil.copyfile(job.baked / PAGE_FILE, output.staging / _WEB_FILE)
    with output_folder(job.baked, "bake", force=False, continuing=True) as baked:
        baked.remove([PAGE_FILE])


def _export(job: Job, output: Output) -> None:
    export(job.shown, output.staging / _SPLAT_FILE)


def _mesh(job: Job, output: Output) -> bool:
    """Without a mesh there are still a page and a video. Only if it has no surface is it not worth another try."""
    # After only seconds a model is haze, which is slow to render and has no detail for fine voxels to find.
    seconds = record_of(job.trained).budget.seconds
    resolution = round(24 + 16 * seconds) if seconds and seconds < 10 else None
    try:
        made = mesh(job.shown, closed=job.closed, resolution=resolution)
    except RayloomError as error:
        log.warning("Going on without a mesh. %s", error)
        output.remove([_MESH_FILE])
        return not isinstance(error, NoSurfaceError)
    write_mesh(output.staging / _MESH_FILE, made.without_location())
    return True


def _tour(job: Job, output: Output) -> None:
    baked = open_model(job.baked)
    cameras = baked.capture.viewpoints
    shown = cameras[0].downscaled(max(1, max(cameras[0].width, cameras[0].height) / _TOUR_SIDE))
    frames, size = round(_TOUR_FPS * tour_seconds(baked.space, cameras)), (shown.width, shown.height)
    render(baked, output.staging / _TOUR_FILE, cameras="tour", frames=frames, size=size, fps=_TOUR_FPS)


def _scored(job: Job) -> Path:
    """A model that was edited, or fixed in one light, cannot match the photos. Then the whole run is scored."""
    return job.baked if _shows_the_photos(job) else job.trained


def _score(job: Job, _: Output) -> None:
    evaluate(_scored(job), job.scene, out=job.folder / "eval", lpips=False, force=True)


def _bakes(form: Form, record: str) -> Stage:
    return Stage(
        "bake",
        "Baking the web page",
        _bake,
        lambda job: [job.shown],
        (_WEB_FILE,),
        f"baked/{record}",
        ("codec", "max_mb", "title"),
        ("caption", "background", "first_view"),
        wanted=lambda job: job.to == form,
        news=lambda job: f"The page is ready: open {job.folder / _WEB_FILE} while the rest is made.",
    )


STAGES = [
    Stage(
        "poses",
        "Finding the cameras",
        _pose,
        inner=f"scene/{TRANSFORMS}",
        switches=("frames", "size"),
        wanted=lambda job: job.scene != job.source,
        check=_check_poses_may_change,
    ),
    Stage(
        "train",
        "Training a NeRF",
        _train,
        lambda job: [job.scene],
        inner=f"run/{RUN_FILE}",
        options=("nerf_aim", "hold_out"),
        switches=("wild",),
        check=partial(_check_training, "run"),
        rehearsal=rehearsal.NERF,
    ),
    Stage(
        "splats",
        "Training Gaussians",
        _train_splats,
        lambda job: [job.scene],
        inner=f"splats/{RUN_FILE}",
        options=("seconds", "hold_out", "wild"),
        wanted=lambda job: job.to == "splats",
        check=partial(_check_training, "splats"),
        rehearsal=rehearsal.GAUSSIANS,
    ),
    Stage(
        "crop",
        "Cropping and placing",
        _crop,
        lambda job: [job.trained],
        inner=f"cropped/{EDIT_FILE}",
        options=("crop",),
        switches=("upright", "length", "distance"),
        wanted=lambda job: job.edits,
    ),
    _bakes("splats", RUN_FILE),
    _bakes("snerg", BAKE_FILE),
    Stage(
        "export",
        "Writing the splat file",
        _export,
        lambda job: [job.shown],
        (_SPLAT_FILE,),
        wanted=lambda job: job.to == "splats",
    ),
    Stage(
        "mesh",
        "Meshing",
        _mesh,
        lambda job: [job.shown],
        (_MESH_FILE,),
        options=("crop",),
        switches=("closed",),
    ),
    Stage("tour", "Filming a tour", _tour, lambda job: [job.baked], (_TOUR_FILE,)),
    Stage(
        "score",
        "Scoring",
        _score,
        lambda job: [_scored(job)],
        inner=f"eval/{SCORES_FILE}",
        wanted=lambda job: job.hold_out is not None,
    ),
]
