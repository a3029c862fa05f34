from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.base.settings import Listing
from rayloom.commands.options import Device, Force, HoldOut, Port, Threads
from rayloom.commands.printing import Show, next_steps
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.editing.stored import assembly_of
from rayloom.geometry.space import Kind
from rayloom.methods.base import BaseMethod
from rayloom.methods.registry import checked_settings, find_method, find_preset, settings_of
from rayloom.methods.splats.method import Splats
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import as_model
from rayloom.rendering.model import Model
from rayloom.scenes.scene import Scene
from rayloom.training import runs
from rayloom.training.budget import Budget
from rayloom.training.ranks import together
from rayloom.training.runs import Run
from rayloom.training.sessions import OnStep, Session
from rayloom.training.starting import Plan, read_scene

if TYPE_CHECKING:
    from rayloom.research.priors.stored import Prior


def train(
    scene: Scene | Place,
    out: Place,
    *,
    method: str | type[BaseMethod] | None = None,
    preset: str | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: HoldOut = None,
    downscale: float | None = None,
    seed: int | None = None,
    space: Kind | None = None,
    refine_poses: bool | None = None,
    wild: bool | None = None,
    start_from: Model | Place | None = None,
    prior: "Prior | Place | None" = None,
    resume: bool = False,
    view: bool = False,
    port: Port = 8080,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
    on_step: OnStep | None = None,
    **settings: Any,
) -> Run:
    """Train a radiance field on a folder of posed images.

    Args:
        scene: The folder, in any supported layout.
        out: The run folder to make.
        method: hash (the default), splats for 3D Gaussians, nerf, nsvf, deform for a subject that moves, or
            module:Name for one of your own.
        preset: A named choice of the method's settings. nerf, nsvf and deform have paper.
        seconds: Training time in total, without loading and compiling. By default 60 to 180, to suit the scene.
        steps: A budget in steps instead. With the same seed and threads, such a run repeats exactly.
        downscale: Divide each side of every image by this.
        seed: Seeds all that is random. By default 0.
        space: Overrule the type of scene that was found.
        refine_poses: Correct the cameras' poses while training. `rayloom poses RUN` exports them.
        wild: For photos in changing light, or with passers-by. `light=` then chooses which photo's light is shown.
        start_from: For splats: a model of this scene, on whose surfaces they begin, in place of a short NeRF.
        prior: Start from this file of `rayloom prior train`. The field then has its bounds and its sizes.
        resume: Go on with the run in `out=`, whose own options fill in those left out. A larger budget extends it.
        view: Watch in the browser. While one is open, it takes up to a quarter of the time.
        on_step: Called with the run after every step.

    Further keywords are the method's settings, which `settings_of` lists. They win over a preset's.
    """
    settings |= {name: on for name, on in (("refine_poses", refine_poses), ("wild", wild)) if on is not None}
    folder = Path(out).expanduser()
    budget = None if seconds is None and steps is None else Budget(seconds, steps)
    check_seed(seed or 0)
    if view:
        from rayloom.viewer.live import check_port  # Slow to import.

        check_port(port)
    with computing(device, threads), torch.random.fork_rng(devices=[]), torch.enable_grad(), ExitStack() as locks:
        ranks = locks.enter_context(together())
        if not ranks.leads:
            session = Session.join(folder, method, lambda like: read_scene(scene, like.downscale, like.hold_out), ranks)
            session.train(None, on_step)
            return session.run
        resuming = resume and (folder / runs.RECORD_FILE).exists()
        output = locks.enter_context(runs.run_output(folder, force=force, resuming=resuming))
        if resuming:
            run = runs.open_run(folder, method)
            _check_unchanged(run, find_preset(type(run.method), preset)(run.space) | settings, seed, space)
            split = read_scene(scene, downscale or run.capture.downscale, hold_out or run.capture.hold_out)
            session = Session.resume(run, *split, budget, ranks)
            output.reserve(runs.FILES)
        else:
            if resume:
                log.info("%s holds no run yet, so one is begun.", folder)
            plan = Plan(find_method(method or "hash"), settings, budget, int(seed or 0), space, preset)
            split = read_scene(scene, 1 if downscale is None else downscale, hold_out)
            if start_from is not None:
                plan = replace(plan, start=_start(start_from, space))
            output.protect(inputs_of(split[0], plan.start))
            if (plan.start and not issubclass(plan.method, Splats)) or (prior and issubclass(plan.method, Splats)):
                raise RayloomError("`start_from=` goes with `method='splats'`, and `prior=` with the other methods.")
            if prior is None:
                session = Session.start(folder, *split, plan, ranks)
            else:
                from rayloom.research.priors.adapting import session_from  # Slow to import.

                session = session_from(prior, folder, *split, plan, ranks)
            if not (folder / runs.RECORD_FILE).exists():  # An earlier run stays until this one has learnt something.
                session.save(output)
        session.invite()
        session.train(output, _watched(session.run, split[0], port, locks, on_step) if view else on_step)
    return session.run


def report(run: Run, show: Show, /, out: Path, method: str = "", **_: Any) -> None:
    counters = run.record.tally
    text = f"Trained {counters.steps:,} steps in {counters.seconds:.0f} s. See {out / 'preview.png'}.\n"
    text += next_steps(out, bool(run.capture.test), method if ":" in method else None)
    show({"run": out} | counters.model_dump(exclude={"next_rays"}), text)


def settings_help(method: str = "hash") -> Listing:
    remark = "Some defaults follow the scene and the budget. `rayloom info RUN` shows those that a run took."
    return Listing(method, [each for each in settings_of(method) if each.name not in ("refine_poses", "wild")], remark)


def _start(source: Model | Place, space: Kind | None) -> Model:
    """Gaussians take over its space, which must hold all that the photos show."""
    model = as_model(source)
    if model.space.kind == "object" and any(part.space.kind != "object" for part in assembly_of([model]).parts):
        raise RayloomError(f"{model.folder} lacks the surroundings that the photos show. Start from the whole model.")
    if space not in (None, model.space.kind):
        raise RayloomError(f"Gaussians keep the type of {model.folder}, {model.space.kind}. Leave out `space=`.")
    return model


def _watched(run: Run, scene: Scene, port: int, stack: ExitStack, on_step: OnStep | None) -> OnStep:
    from rayloom.viewer.live_training import TrainingView  # Slow to import.

    view = stack.enter_context(TrainingView(run, scene, port))
    log.info("Watch at %s", view.viewer.url)

    def watch(run: Run) -> None:
        view.after_step()
        if on_step:
            on_step(run)

    return watch


def _check_unchanged(run: Run, settings: Mapping[str, Any], seed: int | None, space: Kind | None) -> None:
    record = run.record
    asked = checked_settings(type(run.method), vars(run.method.settings) | dict(settings))
    pairs = {name: (getattr(run.method.settings, name), getattr(asked, name)) for name in settings}
    pairs |= {"seed": (record.seed, seed), "space": (record.space.kind, space)}
    for name, (before, now) in pairs.items():
        if now is not None and now != before:
            raise RayloomError(f"{run.folder} was begun with {name} = {before}, not {now}. Leave that option out.")
