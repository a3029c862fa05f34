import shutil
from pathlib import Path
from typing import Any

from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.records import BAKE_FILE, EDIT_FILE, RUN_FILE
from rayloom.base.store import Output, output_folder
from rayloom.capture.estimate import estimate_poses, originals_of
from rayloom.capture.folder import TRANSFORMS
from rayloom.commands.bake import bake
from rayloom.commands.edit import edit
from rayloom.commands.evaluate import evaluate
from rayloom.commands.mesh import mesh
from rayloom.commands.options import Codec, Crop, Device, Force, HoldOut, MaxMegabytes, Threads, Title
from rayloom.commands.printing import Show, how_to_share
from rayloom.commands.render import render
from rayloom.commands.train import train
from rayloom.devices.computing import computing
from rayloom.making.journal import fingerprint
from rayloom.making.stages import Job, Made, Stage, carry_out, run_id
from rayloom.meshing.formats import write_mesh
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import open_model
from rayloom.scenes.layouts.llff import POSES_FILE
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.training import runs
from rayloom.training.scoring import SCORES_FILE, remove_scores
from rayloom.viewer.page import PAGE_FILE

_TUNING_SECONDS = 20
_MESH_FILE, _TOUR_FILE, _WEB_FILE, _TOUR_SIDE = "mesh.glb", "tour.mp4", f"web/{PAGE_FILE}", 960


def make(
    input: Place,
    out: Place,
    *,
    seconds: float | None = None,
    hold_out: HoldOut = None,
    codec: Codec = "png",
    max_mb: MaxMegabytes = None,
    title: Title = None,
    crop: Crop = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Made:
    """Turn a video or photos into a web page, a mesh and a video. Run it again to continue.

    It then repeats only what changed options affect, while `force=True` starts afresh. With `hold_out=`, the result is
    also scored.

    Args:
        input: A video, a folder of photos, or a scene that has poses already.
        out: The folder to make. It gets web/index.html, mesh.glb and tour.mp4.
        seconds: Training time. By default 60 to 180, to suit the scene. A larger budget later goes on training.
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


def report(made: Made, show: Show, /, **_: Any) -> None:
    parts = {
        "scene": "the photos and their cameras",
        "run": "the trained model",
        "cropped": "the part of it that was kept" if "crop" in made.products else None,
        "baked": "the same as voxels, which render faster",
        "mesh.glb": "a textured mesh of the subject",
        "tour.mp4": "a flight through the scene",
        "eval": f"{made.psnr or 0:.1f} dB on {made.views} views that training never saw" if made.views else None,
    }
    lines = [f"  {name:10} {text}" for name, text in parts.items() if text and (made.out / name).exists()]
    lines = [f"Made {made.out}:", *lines, how_to_share(made.page, made.page_megabytes)]
    show(made.model_dump(mode="json"), "\n".join(lines))


def _has_run(job: Job) -> bool:
    return run_id(job) not in (None, job.superseded)


def _check_run_goes_on(job: Job, same_scene: bool) -> None:
    """Only `force=True` gives up a trained run."""
    if not _has_run(job):
        return
    afresh = "To train anew, move the run away or pass `force=True`."
    if (before := runs.record_of(job.run).capture.hold_out) != job.hold_out:
        how, remedy = (f"with `hold_out={before}`", "Pass that") if before else ("without `hold_out=`", "Leave it out")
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
        made = mesh(job.run, crop=job.crop, resolution=resolution)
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
    baked = open_model(job.baked)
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
