"""`train_prior`, `load_prior`, `fit_prior`, `sample_prior` and `generate_class`."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from rayloom.api.fitting import fit
from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, inputs_of
from rayloom.api.training import read_scene
from rayloom.base.errors import RayloomError, explained
from rayloom.base.interrupts import deferred_interrupt
from rayloom.base.progress import log, progress_bar
from rayloom.base.store import Output, output_files, output_folder
from rayloom.base.threads import in_parallel
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.devices.seeding import check_seed
from rayloom.priors import fields, pictures
from rayloom.priors.adapting import adapted_run, imagined_run, is_photo, scene_of_photo, with_views
from rayloom.priors.fields import FieldStart, SceneFamily
from rayloom.priors.latent import DESIGNS, LatentFamily, settings_of
from rayloom.priors.members import Subject, find_members, read_pictures, read_scenes
from rayloom.priors.meta import Kind, MetaTrainer, Recipe
from rayloom.priors.pictures import PictureFamily
from rayloom.priors.stored import Prior, PriorRecord, as_prior, write_prior
from rayloom.rendering.model import Capture
from rayloom.scenes import classes
from rayloom.scenes.images import write_png
from rayloom.scenes.scene import MAX_IMAGES, Scene
from rayloom.scenes.writers import write_blender
from rayloom.signals.stored import Fit
from rayloom.training import runs
from rayloom.training.budget import Budget, effort
from rayloom.training.ranks import together
from rayloom.training.runs import Run
from rayloom.training.sessions import commit_finished, write_preview

ClassName = Literal["faces", "phantoms", "chairs", "lights"]

_DEFAULT_SECONDS = 60
_SAVE_EVERY_SECONDS = 60
_STEPS_AVERAGED = 50
_EFFORT_A_STEP = 2  # An outer step takes as long as so many steps of `train`.
_FOR_SCENES = "A prior for scenes takes many tiny steps, so it"
_NOTE_FILE = "GENERATED.txt"


def train_prior(
    members: Any,
    out: Place | None = None,
    *,
    kind: Kind | None = None,
    task: Subject | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: int | None = None,
    downscale: float = 1,
    seed: int = 0,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
    **settings: Any,
) -> Prior:
    """Learn a prior for a class of signals, and save it in the file `out` if that is given.

    `members` is a folder of pictures, slices or scenes, or a list of such files, arrays or `Scene`s. One scene by
    itself is a place in changing light. `task="ct"` takes pictures for slices. `kind` is by default "maml" for
    pictures and slices, and "reptile" for scenes. Both learn a start. "vae" and "sharf" learn a class of scenes as one
    conditional field. Further keywords are the settings of the recipe and the network.
    """
    path = None if out is None else Path(out).expanduser()
    budget = Budget(_DEFAULT_SECONDS if seconds is None and steps is None else seconds, steps)
    check_seed(seed)
    if kind is not None and kind not in get_args(Kind):
        raise RayloomError(f"--kind takes {', '.join(get_args(Kind))}, not {kind!r}.")
    with computing(device, threads), together() as ranks, ExitStack() as stack:
        task, found = find_members(members, task)
        inputs = inputs_of(*(each for each in found if isinstance(each, Scene | Path | str)))
        output = stack.enter_context(output_files(path, force=force, inputs=inputs)) if path and ranks.leads else None
        kind = kind or ("maml" if task in ("image", "ct") else "reptile")
        settings = {"tasks": max(2, ranks.count), **settings}
        time = ranks.least(effort(budget) * (_EFFORT_A_STEP if steps else 1))
        family = _family(found, task, kind, time, seed, settings, downscale, hold_out)
        trainer, errors = MetaTrainer(family, kind, seed, ranks), deque[float](maxlen=_STEPS_AVERAGED)
        facts: dict[str, Any] = {"kind": kind, "members": len(family.members), "seed": seed, "recipe": family.recipe}
        facts |= {"format": 2, "coding": family.coding} if isinstance(family, LatentFamily) else {}
        prior = Prior(PriorRecord(tally=trainer.tally, start=family.description, **facts), family.start, path)
        log.info(
            "Learning a prior for the task %s from %d members, by %s, for %s.", task, facts["members"], kind, budget
        )
        saved = 0.0
        with deferred_interrupt() as interrupted, progress_bar("Learning") as report:
            for step in trainer.run(budget):
                errors.extend([step.error] * math.isfinite(step.error))
                prior.record.psnr = -10 * math.log10(max(statistics.fmean(errors or [1]), 1e-10))
                report(step.progress, f"{prior.record.psnr:.1f} dB{' once adapted' * (kind not in DESIGNS)}")
                stop, spent = ranks.anyone(interrupted()), trainer.tally.seconds
                if not errors and step.progress == 1:
                    raise RayloomError("Adapting diverged in every task. Try a lower --inner-rate.")
                if path and output and (stop or step.progress == 1 or spent - saved > _SAVE_EVERY_SECONDS):
                    saved = spent
                    write_prior(output.staging / path.name, prior)
                    output.commit()
                if stop:
                    log.warning("Stopped at step %d. What was learnt so far is kept.", trainer.tally.steps)
                    break
    family.start.eval().zero_grad()
    family.start.cpu()
    return prior


def _family(
    members: Sequence[Any],
    task: Subject,
    kind: Kind,
    seconds: float,
    seed: int,
    settings: dict[str, Any],
    downscale: float,
    hold_out: int | None,
) -> PictureFamily | SceneFamily | LatentFamily:
    known = [*Recipe.model_fields, *(pictures if task in ("image", "ct") else fields).SETTINGS]
    if kind in DESIGNS:
        known = settings_of(kind)
        if task != "object":
            raise RayloomError(f"--kind {kind} learns from a folder with a scene for each member. Use maml or reptile.")
    if unknown := sorted(set(settings).difference(known)):
        raise RayloomError(f"For the task {task}, {kind} has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    if task in ("place", "object"):
        stay_on_the_cpu(_FOR_SCENES)
    if task == "place":
        scene, capture = read_scene(members[0], downscale, hold_out)
        return SceneFamily.of([scene], task, kind, seconds, seed, settings, capture)
    if hold_out is not None:
        raise RayloomError("--hold-out is for one place's photos. Keep the members to test on in another folder.")
    if task == "object":
        scenes = read_scenes(members, downscale)
        if kind in DESIGNS:
            return LatentFamily.of(scenes, kind, seed, settings)
        return SceneFamily.of(scenes, task, kind, seconds, seed, settings, Capture.of(scenes[0], None))
    read = read_pictures(members, task, downscale)
    if task == "image" and all(picture.stride(2) == 0 for picture in read):
        log.info("These pictures are all grey. If they are CT slices, pass --task ct.")
    return PictureFamily.of(read, task, kind, seconds, seed, settings)


def load_prior(path: Place) -> Prior:
    """Open the file that `train_prior` wrote."""
    return as_prior(path)


def fit_prior(
    prior: Prior | Place,
    source: Any,
    out: Place | None = None,
    *,
    steps: int | None = None,
    learning_rate: float | None = None,
    views: str | Sequence[str] | None = None,
    appearance: Scene | Place | None = None,
    sample: bool = False,
    hold_out: int | None = None,
    downscale: float | None = None,
    angles: Any = None,
    size: int | None = None,
    projections: int | None = None,
    seed: int = 0,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Fit | Run:
    """Adapt a prior to one new signal in a few `steps`, with the optimiser that it was learnt for.

    For a picture or a scan, `source` and the result are as in `fit`. For a scene the result is a model in the folder
    `out`, and `source` is a `Scene`, a scene's folder, or one photo in it. `views` names the only ones to adapt to.

    NeRF-VAE takes no steps unless they are asked for, and leaves uncertainty.png in `out`. With `sample`, the model is
    drawn from the posterior, and is not its mean. ShaRF gives it the `appearance` of another scene or photo, if any.
    """
    check_seed(seed)
    opened, asked = as_prior(prior), {"fit_steps": steps, "inner_rate": learning_rate}
    own = opened.record.recipe
    for flag, kind, given in (("appearance", "sharf", appearance is not None), ("sample", "vae", sample)):
        if given and opened.record.kind != kind:
            raise RayloomError(f"--{flag} needs a prior of the kind {kind}, and {opened.name} is {opened.record.kind}.")
    with explained("--steps must be 0 or more, and --learning-rate more than 0"):
        recipe = own.model_validate(dict(own) | {name: value for name, value in asked.items() if value is not None})
    opened = replace(opened, record=opened.record.model_copy(update={"recipe": recipe}))
    start, scan = opened.record.start, {"angles": angles, "size": size, "projections": projections}
    unused = scan if isinstance(start, FieldStart) else {"views": views}
    if stray := [name for name, value in unused.items() if value is not None]:
        raise RayloomError(f"{opened.name} is for the task {start.task}, which has no --{stray[0]}. Leave it out.")
    if not isinstance(start, FieldStart):
        shared: dict[str, Any] = {"seed": seed, "force": force, "device": device, "threads": threads, **scan}
        shared |= {"hold_out": hold_out, "downscale": downscale}
        return fit(start.task, source, out, prior=opened, steps=0, **shared)
    if out is None:
        raise RayloomError("A scene's model needs a folder. Give `out`.")
    with runs.run_output(folder := Path(out).expanduser(), force=force) as output, computing(device, threads):
        stay_on_the_cpu(_FOR_SCENES)
        scene, capture = _posed(source, start, views, 1 if downscale is None else downscale, hold_out)
        looks = None if appearance is None else _posed(appearance, start, None, downscale or 1, None)[0]
        output.protect(inputs_of(scene, looks))
        run, _, uncertainty = adapted_run(opened, scene, capture, folder, seed, {}, looks=looks, sample=sample)
        if uncertainty:
            write_png(output.staging / runs.UNCERTAINTY_FILE, uncertainty())
        _commit(output, run)
    return run


def sample_prior(
    prior: Prior | Place, out: Place, *, seed: int = 0, force: bool = False, threads: int | None = None
) -> Run:
    """Draw a new member from a NeRF-VAE or a ShaRF, as a model in the folder `out`. Each `seed` gives another."""
    check_seed(seed)
    with runs.run_output(folder := Path(out).expanduser(), force=force) as output, computing("cpu", threads):
        _commit(output, run := imagined_run(as_prior(prior), folder, seed))
    return run


def _commit(output: Output, run: Run) -> None:
    write_preview(output.staging, run)
    commit_finished(output, run)


def _posed(
    source: Scene | Place, start: FieldStart, views: str | Sequence[str] | None, downscale: float, hold_out: int | None
) -> tuple[Scene, Capture]:
    if not isinstance(source, Scene) and is_photo(photo := Path(source).expanduser()):
        scene = scene_of_photo(photo, start, downscale)
        path = scene.source
    else:
        scene, capture = read_scene(source, downscale, hold_out)
        path = capture.scene
    if views is not None:
        scene = with_views(scene, views.split(",") if isinstance(views, str) else views)
    return scene, Capture.of(scene, path, downscale, hold_out)


def generate_class(
    name: ClassName,
    out: Place,
    *,
    count: int | None = None,
    size: int = 64,
    views: int = 16,
    seed: int = 0,
    force: bool = False,
    threads: int | None = None,
) -> Path:
    """Write `count` generated members of a class to the folder `out`, `size` pixels a side.

    "faces" and "phantoms" are pictures. Each of the "chairs" is a scene with so many `views`, and a mesh.
    "lights" is one scene, whose photos all have another light. Two seeds have no member in common.
    """
    if name not in get_args(ClassName):
        raise RayloomError(f"There is no class {name!r}. Choose {', '.join(get_args(ClassName))}.")
    count = {"chairs": 200, "lights": 60}.get(name, 1000) if count is None else count
    if not (1 <= count <= MAX_IMAGES and 16 <= size <= 1024 and 1 <= views <= 1000):
        raise RayloomError(f"--count takes 1 to {MAX_IMAGES:,}, --size 16 to 1,024, and --views 1 to 1,000.")
    check_seed(seed)
    place = output_folder(folder := Path(out).expanduser(), "class", force=force, names=[_NOTE_FILE])
    with place as output, computing("cpu", threads), progress_bar("Generating") as report:
        target = output.staging

        def write(number: int) -> None:
            rng, stem = np.random.default_rng([seed, number]), f"{name.removesuffix('s')}_{number:04}"
            match name:
                case "lights":
                    write_blender(classes.changing_light(rng, size, count), target)
                case "chairs":
                    write_blender(classes.chair(rng, size, views), target / stem)
                    shapes = classes.chair_shapes(np.random.default_rng([seed, number]))  # The same ones again.
                    (target / stem / "mesh.ply").write_bytes(classes.mesh_file(shapes))
                case _:
                    write_png(target / f"{stem}.png", (classes.face if name == "faces" else classes.phantom)(rng, size))
            report(number / count)

        in_parallel(write, range(1 if name == "lights" else count))
        (target / _NOTE_FILE).write_bytes(f"Generated by `rayloom prior generate {name} --seed {seed}`.\n".encode())
        output.commit(_NOTE_FILE)
    return folder
