"""A run while it trains: resuming it, sharing it with other ranks, and saving it as the loop goes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import numpy as tensor_files

from rayloom.base.errors import RayloomError
from rayloom.base.interrupts import deferred_interrupt
from rayloom.base.progress import log, progress_bar
from rayloom.base.store import Output
from rayloom.devices.tensors import CPU
from rayloom.geometry.cameras import Camera, same_place
from rayloom.methods.base import BaseMethod, FieldMethod
from rayloom.methods.hash.method import Hash
from rayloom.methods.splats.method import Splats
from rayloom.rendering.frames import render_rgb
from rayloom.rendering.model import Capture
from rayloom.scenes.images import write_png
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene
from rayloom.training import runs
from rayloom.training.budget import DEFAULT_SECONDS, Budget, Counters
from rayloom.training.history import History
from rayloom.training.loop import Resumable, Trainer
from rayloom.training.ranks import ALONE, LostRankError, Ranks
from rayloom.training.ray_sampler_gpu import sampler_for
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores
from rayloom.training.splats.loop import PhotoTrainer
from rayloom.training.splats.starting import new_splat_run
from rayloom.training.starting import Plan, move_to_gpu, new_run, photos_of
from rayloom.training.teaching import TaughtTrainer
from rayloom.training.upgrades import upgraded_training_state
from rayloom.training.weights import arrays_of, read_tensors

_SAVE_EVERY_SECONDS = 20
_SMALLEST_PREVIEW = 256

OnStep = Callable[[Run], None]


@dataclass(frozen=True, eq=False)
class Session:
    run: Run
    trainer: Resumable
    history: History

    @classmethod
    def start(cls, folder: Path, scene: Scene, capture: Capture, plan: Plan, ranks: Ranks = ALONE) -> "Session":
        _check_ranks(plan.method, ranks)
        plan = replace(plan, processes=ranks.count)
        run, photos = (new_splat_run if issubclass(plan.method, Splats) else new_run)(folder, scene, capture, plan)
        log.info("Training %s for %s.", run.record.method, run.record.budget)
        return cls._of(run, photos, History([]), ranks)

    @classmethod
    def start_from(cls, run: Run, photos: Photos, budget: Budget | None, ranks: Ranks = ALONE) -> "Session":
        """Begin with a field that has been made ready for these photos."""
        run.record.budget, run.record.tally = budget or Budget(DEFAULT_SECONDS[run.space.kind]), Counters()
        log.info("Training %s for %s.", run.record.method, run.record.budget)
        move_to_gpu(run.method, photos)
        return cls._of(run, photos, History([]), ranks)

    @classmethod
    def resume(cls, run: Run, scene: Scene, capture: Capture, budget: Budget | None, ranks: Ranks = ALONE) -> "Session":
        record = run.record
        _check_ranks(type(run.method), ranks)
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
        move_to_gpu(run.method, photos := photos_of(scene, record.shrink))
        session = cls._of(run, photos, history, ranks)
        session.trainer.restore(upgraded_training_state(read_tensors(path)), path)
        log.info("Resuming at step %d, %d%% of %s.", record.tally.steps, 100 * session.progress, record.budget)
        return session

    def invite(self) -> None:
        """Send the leader's run to the ranks that `join` it. They need the photos, but no shared disk."""
        if self.trainer.ranks.count > 1:
            tensors = (tensor_files.save(dict(part)) for part in (arrays_of(self.run.method), self.trainer.state()))
            self.trainer.ranks.collected([self.run.record.model_dump_json().encode(), *tensors])

    @classmethod
    def join(
        cls,
        folder: Path,
        method: str | type[BaseMethod] | None,
        read: Callable[[Capture], tuple[Scene, Capture]],
        ranks: Ranks,
    ) -> "Session":
        """`read` gives this machine's copy of the scene, split as in the leader's capture."""
        record, field, state = ranks.collected([])
        run = runs.built_run(folder, RunRecord.model_validate_json(record), tensor_files.load(field), method)
        scene, capture = read(run.capture)
        _check_same_cameras(run, capture)
        move_to_gpu(run.method, photos := photos_of(scene, run.record.shrink))
        session = cls._of(run, photos, History([]), ranks)
        session.trainer.restore(tensor_files.load(state), folder)
        return session

    @classmethod
    def _of(cls, run: Run, photos: Photos, history: History, ranks: Ranks) -> "Session":
        method, record = run.method, run.record
        if isinstance(method, Splats):
            return cls(run, PhotoTrainer(method, photos, record.backdrop, record.seed, record.tally), history)
        assert isinstance(method, FieldMethod)
        sampler = sampler_for(method, photos, record.backdrop)
        if isinstance(method, Hash) and method.settings.teacher:
            return cls(run, TaughtTrainer(run, photos, sampler, ranks), history)
        return cls(run, Trainer(method, sampler, record.seed, record.tally, ranks), history)

    @property
    def progress(self) -> float:
        return self.run.record.budget.progress(self.trainer.counters)

    def train(self, output: Output | None, on_step: OnStep | None = None) -> None:
        """Spend the budget. Ctrl-C ends the step, saves, and only then interrupts. Only the leader has an `output`."""
        with deferred_interrupt() as interrupted:
            try:
                self._spend(output, on_step, interrupted)
            except LostRankError:  # That happens before the optimiser's step, or after it, but never during it.
                self.save(output)
                raise
            self.save(output)
            if self.progress < 1:
                steps, advice = self.trainer.counters.steps, "`train` goes on with `resume=True`, and `make` by itself."
                log.warning("Stopped at step %d, and saved in %s. %s", steps, self.run.folder, advice)
        self.trainer.release()
        if output:
            write_preview(output.staging, self.run)
            self.history.draw(output.staging / runs.CURVE_FILE)
            output.commit(keep=True)
        if self.run.method.device != CPU:  # Where a run that is opened lies too.
            self.run.method.to(CPU)

    def _spend(self, output: Output | None, on_step: OnStep | None, interrupted: Callable[[], bool]) -> None:
        saved = time.monotonic()
        ranks, on_cpu = self.trainer.ranks, self.run.method.device == CPU
        if ranks.anyone(on_cpu) & ranks.anyone(not on_cpu):  # The clock also starts only when all have their photos.
            raise RayloomError("Some ranks compute on a GPU, and some on a CPU. Give all of them the same `device=`.")
        with progress_bar("Training") as report:
            for step in self.trainer.run(self.run.record.budget):
                if step.teacher_progress is not None:
                    report(step.progress, f"the teacher is at {step.teacher_progress:.0%}")
                else:
                    self.history.note(step, self.trainer.counters)
                    report(step.progress, f"{self.history.entries[-1].psnr:.1f} dB")
                if on_step:
                    self._call(output, on_step)
                if self.trainer.ranks.anyone(interrupted()):
                    break
                if time.monotonic() - saved > _SAVE_EVERY_SECONDS and step.progress < 0.98:
                    saved = time.monotonic()
                    self.save(output)

    def _call(self, output: Output | None, on_step: OnStep) -> None:
        try:
            on_step(self.run)
        except Exception:
            self.save(output)
            raise

    def save(self, output: Output | None) -> None:
        record = self.run.record
        for correction in self.run.method.photo_corrections.values():
            record.capture = correction.recorded(record.capture)
        if output:
            is_first = record.training_file is None
            runs.stage_run(output.staging, self.run, self.trainer.state())
            self.history.write(output.staging / runs.LOG_FILE)
            output.commit(runs.RECORD_FILE)
            if is_first:
                remove_scores(output.folder)


def commit_finished(output: Output, run: Run) -> None:
    """Store a run that was not made by training, and so cannot be resumed."""
    runs.stage_run(output.staging, run)
    output.commit(runs.RECORD_FILE)
    remove_scores(output.folder)


def write_preview(folder: Path, run: Run) -> None:
    capture, method = run.capture, run.method
    camera = next(iter((capture.test or capture.train).values()))
    # A young field is haze, which is slow to render. So there are no more pixels than training has had rays.
    side = min(method.preview_size, max(_SMALLEST_PREVIEW, run.record.tally.rays**0.5))
    camera = camera.downscaled(max(1, max(camera.width, camera.height) / side))
    write_png(folder / runs.PREVIEW_FILE, render_rgb(method, camera))


def _check_ranks(method: type[BaseMethod], ranks: Ranks) -> None:
    if issubclass(method, Splats) and ranks.count > 1:
        raise RayloomError(
            "Gaussians learn from one photo at a time, in less time than it takes to send their gradient to another "
            "process. Train them without torchrun: one process uses all cores."
        )


def _same_view(a: Camera, b: Camera) -> bool:
    lenses = [(c.width, c.height, c.fx, c.fy, c.cx, c.cy, sum(c.distortion)) for c in (a, b)]
    return a.projection == b.projection and np.allclose(lenses[0], lenses[1], rtol=1e-9) and same_place(a, b)


def _check_same_cameras(run: Run, capture: Capture) -> None:
    before, now = run.capture.given or run.capture.train, capture.train
    retimed = run.method.moves and run.capture.instants("train") != capture.instants("train")
    if retimed or list(before) != list(now) or not all(_same_view(before[name], now[name]) for name in now):
        raise RayloomError(
            f"{run.folder} was trained on other views than these {len(now)}. "
            "Resume with the same scene, `hold_out=` and `downscale=`, or train anew in another folder."
        )
