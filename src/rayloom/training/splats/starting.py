"""From a scene and a plan to Gaussians that are ready for their first step."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.base.memory import require_memory
from rayloom.devices.choice import stay_on_the_cpu
from rayloom.geometry.cameras import Camera, same_place
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import checked_settings, find_preset, name_of
from rayloom.methods.splats.defaults import scarcity, splat_defaults
from rayloom.methods.splats.method import BYTES_A_GAUSSIAN, Splats
from rayloom.rendering.model import Capture, Model
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.budget import Budget, Counters, effort
from rayloom.training.loop import Trainer
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run
from rayloom.training.splats.seeding import seeds_of
from rayloom.training.starting import Plan, new_run, photos_of

_NEAR = 0.05  # As a share of the median distance from a camera to what it sees.
_LONGEST_NERF = 24.0  # Seconds. It is not saved, so a kill costs this much.
_NERF_SETTINGS = ("wild", "refine_poses", "rough_poses")


def new_splat_run(folder: Path, scene: Scene, capture: Capture, plan: Plan) -> tuple[Run, Photos]:
    """The run, and the photos at the size that it trains on. Nothing is written yet."""
    asked = checked_settings(plan.method, plan.settings)
    find_preset(plan.method, plan.preset)
    stay_on_the_cpu("Training Gaussians")
    shrink = choose_shrink(scene.train, effort(plan.budget_for("unbounded")))
    if plan.start is not None:
        capture = _posed_as(plan.start, capture)
        photos = _posed(photos_of(scene, shrink), capture)
        return seeded_run(folder, plan.start, capture, photos, plan, shrink), photos
    settings = {name: getattr(asked, name) for name in _NERF_SETTINGS}
    cameras = [view.camera.downscaled(shrink) for view in scene.train]
    brief = Plan(Hash, settings, nerf_budget(plan.budget_for("object"), asked, cameras), plan.seed, plan.kind)
    nerf, photos = new_run(folder, scene, capture, brief, shrink)
    _train(nerf, photos)
    for correction in nerf.method.photo_corrections.values():
        nerf.record.capture = correction.recorded(nerf.capture)
    model, photos = nerf.under("mean") if asked.wild else nerf, _posed(photos, nerf.capture)
    return seeded_run(folder, model, nerf.capture, photos, plan, shrink, nerf.record.tally.seconds), photos


def _posed_as(model: Model, capture: Capture) -> Capture:
    """`capture`, with the model's poses if it refined them. The two must be of one scene, and in one frame."""
    theirs = model.capture.given or model.capture.train
    shared = [name for name, camera in capture.train.items() if name in theirs and same_place(camera, theirs[name])]
    if not shared or (model.capture.given and len(shared) < len(capture.train)):
        raise RayloomError(f"{model.folder} was made from other cameras than this scene's. Name a model of this scene.")
    if seen := [name for name, camera in capture.test.items() if name in theirs and same_place(camera, theirs[name])]:
        raise RayloomError(f"{model.folder} was trained on the test view {seen[0]}. Give both the same `hold_out=`.")
    return capture.refined([model.capture.train[name] for name in capture.train]) if model.capture.given else capture


def _posed(photos: Photos, capture: Capture) -> Photos:
    pairs = zip(photos.cameras, capture.train.values(), strict=True)
    return dataclasses.replace(photos, cameras=[camera.posed(other.world_from_camera) for camera, other in pairs])


def nerf_budget(budget: Budget, asked: Any, cameras: Sequence[Camera]) -> Budget:
    """It has only to find the surfaces. That takes longer from few photos, wrong poses or changing light."""
    whole = effort(budget)
    seconds = 0.9 * math.sqrt(whole) * (1 + asked.refine_poses + asked.wild + 2.5 * scarcity(whole, cameras))
    return budget.share(min(0.5, seconds / whole, _LONGEST_NERF / max(whole, budget.seconds or 0)))


def _train(nerf: Run, photos: Photos) -> None:
    method: Any = nerf.method
    sampler = RaySampler(photos, nerf.space, method.settings.focus, nerf.record.backdrop)
    Trainer(method, sampler, nerf.record.seed, nerf.record.tally).finish(nerf.record.budget, "Finding the surfaces")


def seeded_run(
    folder: Path, model: Model, capture: Capture, photos: Photos, plan: Plan, shrink: float, spent: float = 0
) -> Run:
    """Gaussians on the surfaces of `model`, in its space. So many seconds of the budget have been `spent` on it."""
    began, space, budget = working_seconds(), model.space, plan.budget_for(model.space.kind)
    chosen = splat_defaults(effort(budget), photos.cameras) | plan.method.defaults(space, effort(budget))
    settings = checked_settings(plan.method, chosen | dict(plan.settings))
    need = settings.gaussians * BYTES_A_GAUSSIAN
    require_memory(f"Training {settings.gaussians:,} Gaussians", need, "Close other programs, or lower `gaussians=`.")
    method: Splats = plan.method(space, settings)
    method.set_up(capture)
    seeds = seeds_of(model, photos, math.ceil(settings.seeded * settings.gaussians), np.random.default_rng(plan.seed))
    method.take(seeds.table, typical_focal(photos.cameras), _NEAR * seeds.distance)
    spent = min(spent + working_seconds() - began, 0.75 * (budget.seconds or math.inf))
    record = RunRecord(
        method=name_of(plan.method),
        settings=dataclasses.asdict(settings),
        seed=plan.seed,
        budget=budget,
        tally=Counters(seconds=spent, search_seconds=spent),
        space=space,
        backdrop=getattr(getattr(model, "record", None), "backdrop", None),
        shrink=shrink,
        capture=capture,
    )
    return Run(folder, record, method)


def typical_focal(cameras: Sequence[Camera]) -> float:
    return float(np.median([math.sqrt(camera.fx * camera.fy) for camera in cameras]))
