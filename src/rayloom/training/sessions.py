"""From a scene to a run folder: starting or resuming, and looking after the loop while it runs."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import numpy as tensor_files

from rayloom.base.errors import RayloomError
from rayloom.base.files import remove_outdated
from rayloom.base.progress import log, progress_bar
from rayloom.base.signals import deferred_interrupt
from rayloom.base.stored import DAMAGED
from rayloom.base.threads import thread_count
from rayloom.devices.choice import current_device, tried_on_gpu, using_device
from rayloom.devices.tensors import CPU
from rayloom.geometry.cameras import Camera, same_place
from rayloom.geometry.space import Kind
from rayloom.methods.base import Method
from rayloom.methods.registry import check_fields_shapes, checked_settings, find_preset, name_of
from rayloom.methods.wild import wild_defaults
from rayloom.rendering.frames import render_frame
from rayloom.rendering.model import Capture
from rayloom.scenes.framing import frame_scene
from rayloom.scenes.images import write_png
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene
from rayloom.scenes.silhouettes import possible_cells
from rayloom.scenes.sizing import choose_shrink
from rayloom.training import runs
from rayloom.training.head_start import give_head_start
from rayloom.training.history import History
from rayloom.training.loop import SEEDING, Budget, Tally, Trainer
from rayloom.training.picker_gpu import picker_for
from rayloom.training.ranks import ALONE, LostRankError, Ranks
from rayloom.training.rough_poses import FAR_OFF, rough_poses
from rayloom.training.runs import Run, RunRecord

DEFAULT_SECONDS = {"object": 60.0, "forward": 120.0, "unbounded": 180.0}
_SAVE_EVERY_SECONDS = 20
_STEPS_A_SECOND = 100  # Stands in for the machine, so that a budget in steps gives the same run on all.
# For a budget in seconds, a GPU is assumed to do so many times the work of two cores, in batches so many times as big.
_GPU_EFFORT, _GPU_BATCH = 20, 8

OnStep = Callable[[Run], None]


@dataclass(frozen=True)
class Plan:
    """What is asked of a new run."""

    method: type[Method]
    settings: Mapping[str, Any]
    budget: Budget | None
    seed: int = 0
    kind: Kind | None = None
    preset: str | None = None


@dataclass(frozen=True, eq=False)
class Session:
    run: Run
    trainer: Trainer
    history: History

    @classmethod
    def start(cls, folder: Path, scene: Scene, capture: Capture, plan: Plan, ranks: Ranks = ALONE) -> "Session":
        asked = checked_settings(plan.method, plan.settings)  # A typing error should not have to wait for the photos.
        preset = find_preset(plan.method, plan.preset)
        if scene.has_times and not plan.method.moves:
            log.warning("The views have different times, and what moves will be blurred. --method deform follows it.")
        if asked.refine_poses and plan.method.moves:
            log.warning("A camera's error looks like the subject's motion, so --refine-poses may make poses worse.")
        shrink = choose_shrink(
            scene.train, effort(plan.budget or Budget(DEFAULT_SECONDS["unbounded"]), current_device())
        )
        photos = _photos(scene, shrink)
        given, searched, far_off = capture, 0.0, asked.refine_poses and asked.rough_poses != "given"
        if far_off and asked.rough_poses == "before" and not plan.method.moves:  # Motion would be blamed on the poses.
            seconds = effort(plan.budget or Budget(DEFAULT_SECONDS["forward"]))
            cameras, searched = rough_poses(scene, photos, plan.kind, seconds, plan.seed)
            photos, capture, far_off = dataclasses.replace(photos, cameras=cameras), capture.refined(cameras), False
        moving = scene.has_times or plan.method.moves
        framing = frame_scene(scene, photos, plan.kind, roughly=far_off, moving=moving)
        space = framing.space
        budget = plan.budget or Budget(DEFAULT_SECONDS[space.kind])
        chosen = plan.method.defaults(space, effort(budget, current_device()))
        if budget.seconds and current_device() != CPU:
            chosen = chosen | {"batch": min(_GPU_BATCH * chosen.get("batch", plan.method.Settings.batch), 2**24)}
        chosen = chosen | (wild_defaults(chosen, space) if asked.wild else {})
        chosen = chosen | (FAR_OFF if far_off else {}) | preset(space)
        settings = checked_settings(plan.method, chosen | dict(plan.settings))
        spent, most = searched, (budget.seconds or math.inf) / 2
        with SEEDING:
            torch.default_generator.manual_seed(plan.seed)
            method = plan.method(space, settings)
            method.meet(capture, scene.points)
            check_fields_shapes(method)
            if _placed(method, photos) != current_device():
                with using_device("cpu"):  # Begin again, with settings that suit it.
                    return cls.start(folder, scene, given, plan, ranks)
            if framing.points is not None and settings.head_start:
                spent += give_head_start(method, framing.points)
        if not far_off:
            outlines = None if moving else framing.outlines  # Each shows another instant.
            method.occupancy.confine(possible_cells(photos, outlines, space, settings.cells))
        method.check_memory()
        record = RunRecord(
            method=name_of(plan.method),
            settings=dataclasses.asdict(settings),
            seed=plan.seed,
            budget=budget,
            tally=Tally(seconds=min(spent, most), search_seconds=min(searched, most)),
            space=space,
            backdrop=framing.backdrop,
            shrink=shrink,
            capture=capture,
        )
        log.info("%d training views of %s: %s.", len(photos), framing.summary, framing.reason)
        log.info("Training %s for %s.", record.method, budget)
        return cls._of(Run(folder, record, method), photos, History([]), ranks)

    @classmethod
    def start_from(cls, run: Run, photos: Photos, budget: Budget | None, ranks: Ranks = ALONE) -> "Session":
        """Begin with a field that has been made ready for these photos."""
        run.record.budget, run.record.tally = budget or Budget(DEFAULT_SECONDS[run.space.kind]), Tally()
        log.info("Training %s for %s.", run.record.method, run.record.budget)
        _placed(run.method, photos)
        return cls._of(run, photos, History([]), ranks)

    @classmethod
    def resume(cls, run: Run, scene: Scene, capture: Capture, budget: Budget | None, ranks: Ranks = ALONE) -> "Session":
        record = run.record
        _check_same_cameras(run, capture)
        if record.training_file is None or not (path := run.folder / record.training_file).exists():
            raise RayloomError(f"{run.folder} renders, but has no training file to resume from. Train anew elsewhere.")
        capture = capture.model_copy(update={"around": run.capture.around})
        record.capture = capture.refined(list(run.capture.train.values())) if run.capture.given else capture
        if budget and budget.progress(record.tally) < 1:
            record.budget = budget
        elif budget and record.budget.progress(record.tally) < 1:
            raise RayloomError(f"{run.folder} has had more than {budget} already. Leave the budget out, or raise it.")
        history = History.read(run.folder / runs.LOG_FILE, record.tally.steps)
        _placed(run.method, photos := _photos(scene, record.shrink))
        session = cls._of(run, photos, history, ranks)
        session._restore(runs.read_tensors(path), path)
        log.info("Resuming at step %d, %d%% of %s.", record.tally.steps, 100 * session.progress, record.budget)
        return session

    def invite(self) -> None:
        """Send the leader's run to the ranks that `join` it. They need the photos, but no shared disk."""
        if self.trainer.ranks.count > 1:
            tensors = (
                tensor_files.save(dict(part)) for part in (runs.arrays_of(self.run.method), self.trainer.state())
            )
            self.trainer.ranks.collected([self.run.record.model_dump_json().encode(), *tensors])

    @classmethod
    def join(
        cls,
        folder: Path,
        method: str | type[Method] | None,
        read: Callable[[Capture], tuple[Scene, Capture]],
        ranks: Ranks,
    ) -> "Session":
        """`read` gives this machine's copy of the scene, split as in the leader's capture."""
        record, field, state = ranks.collected([])
        run = runs.built_run(folder, RunRecord.model_validate_json(record), tensor_files.load(field), method)
        scene, capture = read(run.capture)
        _check_same_cameras(run, capture)
        _placed(run.method, photos := _photos(scene, run.record.shrink))
        session = cls._of(run, photos, History([]), ranks)
        session._restore(tensor_files.load(state), folder)
        return session

    @classmethod
    def _of(cls, run: Run, photos: Photos, history: History, ranks: Ranks) -> "Session":
        picker = picker_for(run.method, photos, run.record.backdrop)
        return cls(run, Trainer(run.method, picker, run.record.seed, run.record.tally, ranks), history)

    def _restore(self, state: runs.Arrays, path: Path) -> None:
        try:
            self.trainer.picker.restore_queue(state["picker.queue"])
        except (KeyError, ValueError):
            raise RayloomError(f"{path} does not belong to these photos. {DAMAGED}") from None
        runs.check_tensors(path, state, self.trainer.state())
        self.trainer.restore(state)

    @property
    def progress(self) -> float:
        return self.run.record.budget.progress(self.trainer.tally)

    def save_anew(self) -> None:
        self._save()
        remove_outdated(self.run.folder / name for name in (runs.PREVIEW_FILE, runs.CURVE_FILE))

    def train(self, on_step: OnStep | None = None) -> None:
        """Spend the budget. Ctrl-C ends the step, saves, and only then interrupts."""
        with deferred_interrupt() as interrupted:
            try:
                self._spend(on_step, interrupted)
            except LostRankError:  # That happens before the optimiser's step, or after it, but never during it.
                self._save()
                raise
            self._save()
            if self.progress < 1:
                steps = self.trainer.tally.steps
                log.warning("Stopped at step %d, and saved in %s. --resume goes on.", steps, self.run.folder)
        self.trainer.release()
        if self.trainer.ranks.leads:
            self._illustrate()
        if self.run.method.device != CPU:  # Where a run that is opened lies too.
            self.run.method.to(CPU)

    def _spend(self, on_step: OnStep | None, interrupted: Callable[[], bool]) -> None:
        saved = time.monotonic()
        ranks, on_cpu = self.trainer.ranks, self.run.method.device == CPU
        if ranks.anyone(on_cpu) & ranks.anyone(not on_cpu):  # The clock also starts only when all have their photos.
            raise RayloomError("Some ranks compute on a GPU, and some on a CPU. Give all of them the same --device.")
        with progress_bar("Training") as report:
            for step in self.trainer.run(self.run.record.budget):
                self.history.note(step, self.trainer.tally)
                report(step.progress, f"{self.history.entries[-1].psnr:.1f} dB")
                if on_step:
                    self._call(on_step)
                if self.trainer.ranks.anyone(interrupted()):
                    break
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS and step.progress < 0.98:
                    saved = time.monotonic()
                    self._save()

    def _call(self, on_step: OnStep) -> None:
        try:
            on_step(self.run)
        except Exception:
            self._save()
            raise

    def _save(self) -> None:
        record, poses = self.run.record, self.run.method.poses
        if poses is not None:
            record.capture = record.capture.refined(poses.applied_to(list(record.capture.train.values())))
        if self.trainer.ranks.leads:
            folder = self.run.folder
            runs.save_run(folder, self.run.record, runs.arrays_of(self.run.method), self.trainer.state())
            self.history.write(folder / runs.LOG_FILE)

    def _illustrate(self) -> None:
        write_preview(self.run)
        self.history.draw(self.run.folder / runs.CURVE_FILE)


def write_preview(run: Run) -> None:
    capture, method = run.capture, run.method
    camera = next(iter((capture.test or capture.train).values()))
    camera = camera.downscaled(max(1, max(camera.width, camera.height) / method.preview_size))
    write_png(run.folder / runs.PREVIEW_FILE, render_frame(method, camera).rgb)


def effort(budget: Budget, device: torch.device = CPU) -> float:
    """A budget as seconds on two cores. More cores help a little less than in proportion."""
    speed = (thread_count() / 2) ** 0.8 if device == CPU else _GPU_EFFORT
    return budget.steps / _STEPS_A_SECOND if budget.steps else (budget.seconds or 0) * speed


def _placed(method: Method, photos: Photos) -> torch.device:
    """Move `method` to the current GPU, if a copy can take a step there. That also warms up all that it needs."""

    def take_a_step(twin: Method) -> None:
        next(Trainer(twin, picker_for(twin, photos, None), 0, Tally()).run(Budget(steps=1)))

    if current_device() != CPU and tried_on_gpu(method, take_a_step):
        method.to(current_device())
    return method.device


def _photos(scene: Scene, shrink: float) -> Photos:
    return Photos.load([view.downscaled(shrink) for view in scene.train])


def _same_view(a: Camera, b: Camera) -> bool:
    lenses = [(c.width, c.height, c.fx, c.fy, c.cx, c.cy, sum(c.distortion)) for c in (a, b)]
    return a.projection == b.projection and np.allclose(lenses[0], lenses[1], rtol=1e-9) and same_place(a, b)


def _check_same_cameras(run: Run, capture: Capture) -> None:
    before, now = run.capture.given or run.capture.train, capture.train
    retimed = run.method.moves and run.capture.instants("train") != capture.instants("train")
    if retimed or list(before) != list(now) or not all(_same_view(before[name], now[name]) for name in now):
        raise RayloomError(
            f"{run.folder} was trained on other views than these {len(now)}. "
            "Resume with the same scene, --hold-out and --downscale, or train anew in another folder."
        )
