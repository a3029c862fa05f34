"""From a scene and a plan to a run that is ready for its first step."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.devices.choice import current_device, tried_on_gpu, using_device
from rayloom.devices.seeding import seeded
from rayloom.devices.tensors import CPU
from rayloom.geometry.space import Kind, Space
from rayloom.methods.base import BaseMethod, FieldMethod, Method
from rayloom.methods.corrections import CORRECTIONS
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import check_fields_shapes, checked_settings, find_preset, name_of
from rayloom.rendering.model import Capture, Model
from rayloom.scenes.framing import frame_scene
from rayloom.scenes.photos import Photos
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.scenes.silhouettes import possible_cells
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.batch_size import batch_for
from rayloom.training.budget import DEFAULT_SECONDS, Budget, Counters, effort
from rayloom.training.head_start import give_head_start
from rayloom.training.loop import Trainer
from rayloom.training.ray_sampler_gpu import sampler_for
from rayloom.training.rough_poses import FAR_OFF, rough_poses
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run
from rayloom.training.teacher_choice import check_teacher, obstacle_to_teacher, taught_defaults, usual_teacher

_GPU_BATCH = 4  # For a budget in seconds, a GPU's batches are so many times as big.


@dataclass(frozen=True)
class Plan:
    """What is asked of a new run."""

    method: Any  # The class of a method, or of a student.
    settings: Mapping[str, Any]
    budget: Budget | None
    seed: int = 0
    kind: Kind | None = None
    preset: str | None = None
    start: Model | None = None  # For Gaussians: the model on whose surfaces they begin.
    processes: int = 1

    def budget_for(self, kind: Kind) -> Budget:
        return self.budget or Budget(DEFAULT_SECONDS[kind])


def read_scene(scene: Scene | Place, downscale: float, hold_out: int | None) -> tuple[Scene, Capture]:
    if isinstance(scene, Scene):
        path, scene = scene.source, scene.downscaled(downscale).holding_out(hold_out)
    else:
        path = Path(scene).expanduser().resolve()
        scene = load_scene(Path(scene), downscale=downscale, hold_out=hold_out)
    return scene, Capture.of(scene, path, downscale, hold_out)


def new_run(folder: Path, scene: Scene, capture: Capture, plan: Plan, shrink: int | None = None) -> tuple[Run, Photos]:
    """The run, and the photos at the size that it trains on. Nothing is written yet."""
    asked, moving = _asked(plan, scene), scene.has_times or plan.method.moves
    if is_hash := issubclass(plan.method, Hash):
        check_teacher(asked, moving=moving, processes=plan.processes)
    shrink = shrink or choose_shrink(scene.train, effort(plan.budget_for("unbounded"), current_device()))
    photos, posed, searched = photos_of(scene, shrink), capture, 0.0
    far_off = asked.refine_poses and asked.rough_poses != "given"
    if far_off and asked.rough_poses == "before" and not plan.method.moves:  # Motion would be blamed on the poses.
        cameras, searched = rough_poses(scene, photos, plan.kind, effort(plan.budget_for("forward")), plan.seed)
        photos, posed, far_off = dataclasses.replace(photos, cameras=cameras), capture.refined(cameras), False
    framing = frame_scene(scene, photos, plan.kind, roughly=far_off, moving=moving)
    space, budget, spent = framing.space, plan.budget_for(framing.space.kind), searched
    teacher = 0.0
    if is_hash and not obstacle_to_teacher(asked, moving=moving, processes=plan.processes):
        teacher = asked.teacher if "teacher" in plan.settings else usual_teacher(space.kind, budget, photos.cameras)
    chosen = _chosen_settings(plan, asked, space, teacher, far_off=far_off)

    def built() -> FieldMethod:
        method = plan.method(space, checked_settings(plan.method, chosen))
        method.set_up(posed, scene.points)
        check_fields_shapes(method)
        return method

    # Timing would make a budget in steps unrepeatable. A method that chooses its own batch knows its speed.
    if budget.seconds and "batch" not in chosen and asked.batch == Method.Settings.batch:
        with seeded(plan.seed):
            chosen["batch"] = batch_for(built(), budget.seconds, asked.batch)
    with seeded(plan.seed):
        settings = (method := built()).settings
        if move_to_gpu(method, photos) != current_device():
            with using_device("cpu"):  # Begin again, with photos and settings that suit it.
                return new_run(folder, scene, capture, plan)
        if framing.points is not None and settings.head_start:
            spent += give_head_start(method, framing.points)
    if not far_off:
        outlines = None if moving else framing.outlines  # Each shows another instant.
        method.occupancy.confine(possible_cells(photos, outlines, space, settings.cells))
    method.check_memory()
    most = (budget.seconds or math.inf) / 2
    record = RunRecord(
        method=name_of(plan.method),
        settings=dataclasses.asdict(settings),
        seed=plan.seed,
        budget=budget,
        tally=Counters(seconds=min(spent, most), search_seconds=min(searched, most)),
        space=space,
        backdrop=framing.backdrop,
        shrink=shrink,
        capture=posed,
    )
    log.info("%d training views of %s: %s.", len(photos), framing.summary, framing.reason)
    return Run(folder, record, method), photos


def _asked(plan: Plan, scene: Scene) -> Any:
    """The plan's own settings, checked now, since a typing error should not have to wait for the photos."""
    asked = checked_settings(plan.method, plan.settings)
    find_preset(plan.method, plan.preset)
    if scene.has_times and not plan.method.moves:
        log.warning("The views have different times, and what moves will be blurred. `method='deform'` follows it.")
    if asked.refine_poses and plan.method.moves:
        log.warning("A camera's error looks like the subject's motion, so `refine_poses=True` may make poses worse.")
    return asked


def _chosen_settings(plan: Plan, asked: Any, space: Space, teacher: float, *, far_off: bool) -> dict[str, Any]:
    """Each overrules those before it: the method's defaults, those for the circumstances, the preset, the plan."""
    method, budget = plan.method, plan.budget_for(space.kind)
    chosen = dict(method.defaults(space, effort(budget, current_device())))
    if teacher:
        chosen |= taught_defaults(chosen, teacher)
    if budget.seconds and current_device() != CPU:
        chosen["batch"] = min(_GPU_BATCH * chosen.get("batch", method.Settings.batch), 2**24)
    for correction in CORRECTIONS.values():
        chosen |= correction.defaults(asked, chosen, space) if isinstance(asked, correction.Settings) else {}
    if far_off:
        chosen |= {name: value for name, value in FAR_OFF.items() if hasattr(asked, name)}
    return chosen | find_preset(method, plan.preset)(space) | dict(plan.settings)


def move_to_gpu(method: BaseMethod, photos: Photos) -> torch.device:
    """Move `method` to the current GPU, if a copy can take a step there. That also warms up all that it needs."""

    def take_a_step(copy: FieldMethod) -> None:
        next(Trainer(copy, sampler_for(copy, photos, None), 0, Counters()).run(Budget(steps=1)))

    if current_device() != CPU and isinstance(method, FieldMethod) and tried_on_gpu(method, take_a_step):
        method.to(current_device())
    return method.device


def photos_of(scene: Scene, shrink: float) -> Photos:
    return Photos.load([view.downscaled(shrink) for view in scene.train])
