import math
import statistics
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.interrupts import deferred_interrupt
from rayloom.base.progress import log, progress_bar
from rayloom.base.settings import Listing, Setting, list_settings
from rayloom.base.shell import quoted
from rayloom.base.store import output_files
from rayloom.commands.options import Device, Force, Threads
from rayloom.commands.printing import Show
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.methods.hash.method import Hash
from rayloom.models.inputs import inputs_of
from rayloom.rendering.model import Capture
from rayloom.research.priors.instances import Subject, find_instances, read_pictures, read_scenes
from rayloom.research.priors.latent.family import DESIGNS, LatentFamily
from rayloom.research.priors.meta import Kind, MetaTrainer, Pacing, Recipe
from rayloom.research.priors.starts import fields, pictures
from rayloom.research.priors.starts.fields import SceneFamily
from rayloom.research.priors.starts.pictures import PictureFamily
from rayloom.research.priors.stored import Prior, PriorRecord, write_prior
from rayloom.research.signals.network import Design
from rayloom.scenes.scene import Scene
from rayloom.training.budget import Budget, effort
from rayloom.training.ranks import together
from rayloom.training.starting import read_scene

_DEFAULT_SECONDS = 60
_SAVE_EVERY_SECONDS = 60
_STEPS_AVERAGED = 50
_EFFORT_A_STEP = 2  # An outer step takes as long as so many steps of `train`.


def train_prior(
    members: Place | Any,
    out: Place | None = None,
    *,
    kind: Kind | None = None,
    task: Subject | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: int | None = None,
    downscale: float = 1,
    seed: int = 0,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
    **settings: Any,
) -> Prior:
    """Learn a prior for a class of pictures, CT slices or objects, or for one place in changing light.

    Args:
        members: It holds a picture, a slice or a scene for each instance, or is the one scene of a place.
        out: The file to write.
        kind: By default maml for pictures and slices, and reptile for scenes. Both learn a start. For a class of
            scenes, vae (NeRF-VAE) learns to infer an instance in one pass, and sharf (ShaRF) to find its shape and
            appearance.
        task: Pass ct for slices that are stored as pictures. The others are told by what the folder holds.
        seconds: Learning time, without loading and compiling. By default 60.
        steps: A budget in outer steps instead. With the same seed, such a prior repeats.
        hold_out: place: leave every K-th photo out.
        downscale: Divide each side of every image by this.
        seed: Seeds the weights and the tasks.

    `members` may also be a list of files, arrays or `Scene`s. Without `out`, nothing is saved. Further keywords are
    the settings of the recipe and the network.
    """
    path = None if out is None else Path(out).expanduser()
    budget = Budget(_DEFAULT_SECONDS if seconds is None and steps is None else seconds, steps)
    check_seed(seed)
    _check_kind(kind)
    with computing(device, threads), together() as ranks, ExitStack() as stack:
        task, found = find_instances(members, task)
        inputs = inputs_of(*(each for each in found if isinstance(each, Scene | Path | str)))
        output = stack.enter_context(output_files(path, force=force, inputs=inputs)) if path and ranks.leads else None
        kind = kind or ("maml" if task in ("image", "ct") else "reptile")
        settings = {"tasks": max(2, ranks.count), **settings}
        time = ranks.least(effort(budget) * (_EFFORT_A_STEP if steps else 1))
        family = _family(found, task, kind, time, seed, settings, downscale, hold_out)
        trainer, errors = MetaTrainer(family, kind, seed, ranks), deque[float](maxlen=_STEPS_AVERAGED)
        facts: dict[str, Any] = {"kind": kind, "members": len(family.instances), "seed": seed, "recipe": family.recipe}
        facts |= {"format": 2, "coding": family.coding} if isinstance(family, LatentFamily) else {}
        prior = Prior(PriorRecord(tally=trainer.counters, start=family.description, **facts), family.start, path)
        log.info(
            "Learning a prior for the task %s from %d instances, by %s, for %s.", task, facts["members"], kind, budget
        )
        saved = 0.0
        with deferred_interrupt() as interrupted, progress_bar("Learning") as progress:
            for step in trainer.run(budget):
                errors.extend([step.error] * math.isfinite(step.error))
                prior.record.psnr = -10 * math.log10(max(statistics.fmean(errors or [1]), 1e-10))
                progress(step.progress, f"{prior.record.psnr:.1f} dB{' once adapted' * (kind not in DESIGNS)}")
                stop, spent = ranks.anyone(interrupted()), trainer.counters.seconds
                if not errors and step.progress == 1:
                    raise RayloomError("Adapting diverged in every task. Try a lower `inner_rate=`.")
                if path and output and (stop or step.progress == 1 or spent - saved > _SAVE_EVERY_SECONDS):
                    saved = spent
                    write_prior(output.staging / path.name, prior)
                    output.commit()
                if stop:
                    log.warning("Stopped at step %d. What was learnt so far is kept.", trainer.counters.steps)
                    break
    family.start.eval().zero_grad()
    family.start.cpu()
    return prior


def report(prior: Prior, show: Show, /, out: Path, **_: Any) -> None:
    facts = prior.facts()
    when = f" after {facts['inner_steps']} inner steps" if "inner_steps" in facts else ""
    text = (
        f"Learnt {facts['steps']:,} steps in {facts['seconds']:.0f} s. "
        f"Its tasks reach {facts['adapted_psnr']:.1f} dB{when}.\n"
        f"Next: rayloom prior fit {quoted(out)} INPUT --out DIR"
    )
    show({"out": out} | facts, text)


def settings_help(kind: str | None = None, task: str | None = None) -> Listing:
    _check_kind(kind)
    task = task or ("image" if kind in (None, "maml") else "object")
    remark = "Their defaults follow the task and the budget. Another `kind=` or `task=` has other settings."
    return Listing(kind if kind in DESIGNS else f"a start for the task {task}", _settings(kind, task), remark)


def _check_kind(kind: str | None) -> None:
    if kind is not None and kind not in get_args(Kind):
        raise RayloomError(f"`kind=` takes {', '.join(get_args(Kind))}, not {kind!r}.")


def _settings(kind: str | None, task: str) -> list[Setting]:
    if kind in DESIGNS:
        return [*list_settings(Pacing), *(each for each in list_settings(DESIGNS[kind]) if each.name != "kind")]
    sizes, names = (Design, pictures.SETTINGS) if task in ("image", "ct") else (Hash.Settings, fields.SETTINGS)
    return [
        *list_settings(Recipe),
        *(each._replace(default=None) for each in list_settings(sizes) if each.name in names),
    ]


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
    if kind in DESIGNS and task != "object":
        raise RayloomError(f"`kind={kind!r}` learns from a folder with a scene for each instance. Use maml or reptile.")
    known = [setting.name for setting in _settings(kind, task)]
    if unknown := sorted(set(settings).difference(known)):
        raise RayloomError(f"For the task {task}, {kind} has no setting {unknown[0]!r}. It has: {', '.join(known)}.")
    if task in ("place", "object"):
        stay_on_the_cpu(fields.ON_THE_CPU)
    if task == "place":
        scene, capture = read_scene(members[0], downscale, hold_out)
        return SceneFamily.of([scene], task, kind, seconds, seed, settings, capture)
    if hold_out is not None:
        raise RayloomError("`hold_out=` is for one place's photos. Keep the instances to test on in another folder.")
    if task == "object":
        scenes = read_scenes(members, downscale)
        if kind in DESIGNS:
            return LatentFamily.of(scenes, kind, seed, settings)
        return SceneFamily.of(scenes, task, kind, seconds, seed, settings, Capture.of(scenes[0], None))
    read = read_pictures(members, task, downscale)
    if task == "image" and all(picture.stride(2) == 0 for picture in read):
        log.info("These pictures are all grey. If they are CT slices, pass `task='ct'`.")
    return PictureFamily.of(read, task, kind, seconds, seed, settings)
