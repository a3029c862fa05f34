"""`train`."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, inputs_of
from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.devices.seeding import check_seed
from rayloom.geometry.space import Kind
from rayloom.methods.base import FieldMethod
from rayloom.methods.registry import checked_settings, find_method, find_preset
from rayloom.rendering.model import Capture
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.training import runs
from rayloom.training.budget import Budget
from rayloom.training.ranks import together
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores
from rayloom.training.sessions import OnStep, Session
from rayloom.training.starting import Plan

if TYPE_CHECKING:
    from rayloom.priors.stored import Prior


def train(
    scene: Scene | Place,
    out: Place,
    *,
    method: str | type[FieldMethod] | None = None,
    preset: str | None = None,
    seconds: float | None = None,
    steps: int | None = None,
    hold_out: int | None = None,
    downscale: float | None = None,
    seed: int | None = None,
    space: Kind | None = None,
    prior: "Prior | Place | None" = None,
    resume: bool = False,
    view: bool = False,
    port: int = 8080,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
    on_step: OnStep | None = None,
    **settings: Any,
) -> Run:
    """Train a radiance field on a `Scene` or a folder of posed images, and keep it in the folder `out`.

    The budget is `seconds` of training or `steps`, as a total; without one it suits the scene. `space` overrules the
    scene type that was found. `resume` goes on with the run in `out`, whose own options fill in those left out here.
    With a `prior`, the field starts from that, adapted to the scene, and has its bounds and its sizes.
    `view` serves a live view at `port` while it trains. `on_step(run)` is called after every step. Further keywords
    are the method's settings, and win over a `preset`'s.
    """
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
            output.protect(inputs_of(split[0]))
            if prior is None:
                session = Session.start(folder, *split, plan, ranks)
            else:
                from rayloom.priors.adapting import session_from  # Slow to import.

                session = session_from(prior, folder, *split, plan, ranks)
            session.save(output)
            remove_scores(folder)
        session.invite()
        session.train(output, _watched(session.run, port, locks, on_step) if view else on_step)
    return session.run


def _watched(run: Run, port: int, stack: ExitStack, on_step: OnStep | None) -> OnStep:
    from rayloom.viewer.live import LiveViewer, TrainingView  # Slow to import.

    viewer = stack.enter_context(LiveViewer(run, port))
    log.info("Watch at %s", viewer.url)
    view = TrainingView(viewer)

    def watch(run: Run) -> None:
        view.after_step(run)
        if on_step:
            on_step(run)

    return watch


def read_scene(scene: Scene | Place, downscale: float, hold_out: int | None) -> tuple[Scene, Capture]:
    if isinstance(scene, Scene):
        path, scene = scene.source, scene.downscaled(downscale).holding_out(hold_out)
    else:
        path = Path(scene).expanduser().resolve()
        scene = load_scene(Path(scene), downscale=downscale, hold_out=hold_out)
    return scene, Capture.of(scene, path, downscale, hold_out)


def _check_unchanged(run: Run, settings: Mapping[str, Any], seed: int | None, space: Kind | None) -> None:
    record = run.record
    asked = checked_settings(type(run.method), vars(run.method.settings) | dict(settings))
    pairs = {name: (getattr(run.method.settings, name), getattr(asked, name)) for name in settings}
    pairs |= {"seed": (record.seed, seed), "space": (record.space.kind, space)}
    for name, (before, now) in pairs.items():
        if now is not None and now != before:
            raise RayloomError(f"{run.folder} was begun with {name} = {before}, not {now}. Leave that option out.")
