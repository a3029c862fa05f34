"""From a prior and a new instance to a fitted network, or to a run."""

import dataclasses
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.devices.seeding import seeded
from rayloom.geometry.space import Triple
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import find_preset
from rayloom.rendering.model import Capture
from rayloom.rendering.samplers import ray_lengths
from rayloom.research.priors.inferring import inferred, sampled
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.starts.fields import SETTINGS, FieldStart, backdrops_of, descend, shrink_to
from rayloom.research.priors.starts.pictures import NetworkStart
from rayloom.research.priors.stored import Prior, as_prior
from rayloom.research.signals.fitting import Schedule, infer
from rayloom.research.signals.network import CoordinateNetwork
from rayloom.research.signals.sessions import fit_visibly
from rayloom.research.signals.tasks import Pixels, Task, extent_of
from rayloom.scenes.folders import IMAGE_SUFFIXES
from rayloom.scenes.images import image_size
from rayloom.scenes.photos import Photos
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.scenes.reading import posed_view
from rayloom.scenes.scene import Scene, View
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.budget import Budget, Counters
from rayloom.training.optimising import DivergedError
from rayloom.training.ranks import Ranks
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run
from rayloom.training.sessions import Session
from rayloom.training.starting import Plan
from rayloom.training.teacher_choice import check_teacher

_FIT_PIXELS = 2**16  # In a step on a new picture.
_MOST_HALVINGS = 8
_RAYS = 4  # As a multiple of an inner step's. A fit is made once, so it can afford less noise.
_FEW_VIEWS, _MOST_AROUND = 8, 48
_FINE_STEPS: dict[str, Any] = {
    "coarse_start": False,
    "growth": 1,
}  # Training that goes on must not begin with long steps.
_LEAST_MET = 0.02  # The share of the photos' rays that must cross the prior's box.


def suited(task: Task, prior: Prior) -> Task:
    """`task` in the channels and the units that the start was learnt in."""
    if not (isinstance(start := prior.record.start, NetworkStart) and start.task == task.kind):
        raise RayloomError(
            f"{prior.name} was learnt for the task {start.task}, not {task.kind}. Use `rayloom prior fit`."
        )
    if isinstance(task, Pixels):
        truth = None if task.truth is None else task.truth.expand(-1, -1, 3)
        return replace(task, measurements=task.measurements.expand(-1, 3), truth=truth)
    if task.truth is not None:
        return task
    # A sinogram's unit is a guess at the slice's peak. Few projections give that poorly, but its mean exactly.
    brightness = float(task.measurements.sum(1).mean()) * max(task.shape) / math.prod(task.shape)
    gain = start.brightness / brightness
    return replace(task, measurements=task.measurements * gain, unit=task.unit / gain)


def adapted_network(prior: Prior, task: Task) -> tuple[CoordinateNetwork, Counters]:
    """The prior's network after its recipe's steps on `task`. The rate is halved for as long as that fits it better.

    Fewer projections, or a brighter signal, than the start has met may make its own rate overshoot.
    """
    start, steps, rate = prior.module, prior.record.recipe.fit_steps, prior.record.recipe.inner_rate
    assert isinstance(start, CoordinateNetwork)

    def attempt(rate: float) -> tuple[float, CoordinateNetwork, Counters]:
        network = CoordinateNetwork(start.design.model_copy(update={"extent": extent_of(task.shape)}))
        network.load_state_dict(start.state_dict())
        with suppress(DivergedError):
            schedule = Schedule(Budget(steps=steps or 1), rate, _FIT_PIXELS, "sgd")
            counters = fit_visibly(network, task, schedule, "Adapting") if steps else Counters()
            if (error := float(task.error(infer(network, task.points)))) < math.inf:
                return error, network, counters
        return math.inf, network, Counters()

    best = attempt(rate)
    for halvings in range(1, _MOST_HALVINGS):
        other = attempt(rate / 2**halvings)
        if best[0] <= min(other[0], 1):
            return best[1:]
        best = other
    if not best[0] <= 1:
        raise RayloomError("Adapting diverged. Try a lower `learning_rate=`.")
    return best[1:]


def field_start(prior: Prior) -> FieldStart:
    if not isinstance(start := prior.record.start, FieldStart):
        raise RayloomError(f"{prior.name} is for `fit {start.task}`, not for scenes. Learn one from scenes.")
    return start


class Adapted(NamedTuple):
    run: Run  # Nothing is written yet.
    photos: Photos
    uncertainty: Callable[[], np.ndarray] | None  # Draws its picture, if the prior can tell it.


def adapted_run(
    prior: Prior,
    scene: Scene,
    capture: Capture,
    folder: Path,
    seed: int,
    settings: Mapping[str, Any],
    *,
    looks: Scene | None = None,
    sample: bool = False,
) -> Adapted:
    """The prior's field, made to show the scene's training views. `looks` and `sample` are as in `inferred`."""
    start, recipe, rng = field_start(prior), prior.record.recipe, np.random.default_rng(seed)
    if fixed := sorted(set(settings).intersection(SETTINGS)):
        raise RayloomError(f"{prior.name} has its own {fixed[0]}. Leave out `{fixed[0]}=`.")
    result = start.module(**_FINE_STEPS | dict(settings))
    photos, backdrop, shrink = _photos_for(prior, scene, result)
    if start.space.kind == "object":  # It is shown as these photos show it, whatever the backdrops of the class were.
        result.space = replace(start.space, background=backdrop or (1, 1, 1))
    began, uncertainty = time.perf_counter(), None
    if prior.record.coding:
        other = looks and _photos_for(prior, looks, result)
        posed = Posed(other.photos, start.space, other.backdrop) if other else None
        field, uncertainty = inferred(prior, start, Posed(photos, start.space, backdrop), posed, sample, rng)
    else:
        (field := start.module()).load_state_dict(prior.module.state_dict())
        sampler = RaySampler(photos, start.space, field.settings.focus, backdrop)
        descend(field, sampler, recipe.fit_steps, recipe.inner_rate, _RAYS * recipe.inner_batch, rng)
    if start.task == "object":
        field.derive_occupancy()
    if len(scene.train) < _FEW_VIEWS or looks:  # The photos are then no guide for a bake.
        capture = _with_cameras_of(start, capture)
    result.load_state_dict(field.state_dict())
    with seeded(seed):
        result.set_up(capture, scene.points)
    counters = Counters(steps=recipe.fit_steps, seconds=time.perf_counter() - began)
    return Adapted(
        _run_of(result, folder, seed, counters, capture, backdrop=backdrop, shrink=shrink), photos, uncertainty
    )


def sampled_run(prior: Prior, folder: Path, seed: int) -> Run:
    """An instance that is drawn from a NeRF-VAE or a ShaRF, with the cameras of one that it has learnt from."""
    if not prior.record.coding:
        raise RayloomError(f"{prior.name} is a learned start, which has no samples. Train with `kind='vae'` or sharf.")
    start = field_start(prior)
    result = start.module(**_FINE_STEPS)
    result.load_state_dict(sampled(prior, start, np.random.default_rng(seed)).state_dict())
    result.derive_occupancy()
    return _run_of(
        result, folder, seed, Counters(), _with_cameras_of(start, Capture(train=start.capture.train, test={}))
    )


class _Shown(NamedTuple):
    photos: Photos
    backdrop: Triple | None
    shrink: int


def _photos_for(prior: Prior, scene: Scene, field: Hash) -> _Shown:
    """The scene's training photos, which must look into the `field`'s box. An encoder wants the class's size."""
    start, coding = field_start(prior), prior.record.coding
    shrink = shrink_to(scene.train, coding.photo_side) if coding else choose_shrink(scene.train, 60)
    photos = Photos.load([view.downscaled(shrink) for view in scene.train])
    rays = RaySampler(photos, start.space, field.settings.focus, None).draw(1024, np.random.default_rng(0)).batch.rays
    if (ray_lengths(rays, field.march_grid()) > 0).float().mean() < _LEAST_MET:
        raise RayloomError(
            f"These cameras do not look at what {prior.name} has learnt. Pose them in the frame and unit of its class."
        )
    return _Shown(photos, backdrops_of([photos], start.space, start.backdrop)[0], shrink)


def _with_cameras_of(start: FieldStart, capture: Capture) -> Capture:
    named = list(start.capture.train.items())
    return capture.model_copy(update={"around": dict(named[:: math.ceil(len(named) / _MOST_AROUND)])})


def _run_of(field: Hash, folder: Path, seed: int, counters: Counters, capture: Capture, **facts: Any) -> Run:
    record = RunRecord(
        method="hash",
        settings=dataclasses.asdict(field.settings),
        seed=seed,
        budget=Budget(steps=counters.steps or 1),
        tally=counters,
        space=field.space,
        capture=capture,
        **facts,
    )
    return Run(folder, record, field.eval())


def session_from(
    prior: Prior | str | PathLike[str], folder: Path, scene: Scene, capture: Capture, plan: Plan, ranks: Ranks
) -> Session:
    """Training that goes on from the adapted prior."""
    opened = as_prior(prior)
    if plan.method is not Hash or plan.kind not in (None, field_start(opened).space.kind):
        raise RayloomError(
            f"{opened.name} has its own method, hash, and its own bounds. Leave out `method=` and `space=`."
        )
    find_preset(Hash, plan.preset)
    run, photos, _ = adapted_run(opened, scene, capture, folder, plan.seed, plan.settings)
    check_teacher(run.method.settings, moving=scene.has_times, processes=ranks.count)
    return Session.start_from(run, photos, plan.budget, ranks)


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.is_dir()


def scene_of_photo(photo: Path, start: FieldStart, downscale: float) -> Scene:
    """A scene in which only `photo` trains. Its pose is from the scene that it lies in, or else the place's own."""
    size = image_size(photo := photo.resolve())
    for folder in filter(is_scene, photo.parents[:3]):
        scene = load_scene(folder, downscale=downscale)
        views = [*scene.train, *scene.test]
        own = [view for view in views if isinstance(view.image, Path) and view.image.resolve() == photo]
        if own := own or [view for view in views if view.name == photo.stem]:  # It may have been read from a copy.
            return _training_on(scene, own[:1])
    if start.task == "place" and (camera := (start.capture.train | start.capture.test).get(photo.stem)):
        return Scene([posed_view(photo.stem, camera, photo, size)]).downscaled(downscale)
    raise RayloomError(
        f"{photo} has no pose, since it is not a view of any scene round it. Name a posed photo, or its scene's folder."
    )


def with_views(scene: Scene, names: Sequence[str]) -> Scene:
    """`scene`, with only the views of these names to train on."""
    known = {view.name: view for view in (*scene.test, *scene.train)}
    names = [name if name in known else Path(name).stem for name in names]
    if unknown := [name for name in names if name not in known]:
        raise RayloomError(f"The scene has no view {unknown[0]!r}. `views=` takes {', '.join(list(known)[:3])}...")
    return _training_on(scene, [known[name] for name in dict.fromkeys(names)])


def _training_on(scene: Scene, views: Sequence[View]) -> Scene:
    """Without a split of its own, the scene's other views test."""
    return replace(scene, train=views, test=[view for view in scene.test or scene.train if view not in views])
