"""Starts for radiance fields: the default method, learnt on a class of objects or on one place in changing light.

The inner steps move the small networks quickly and the table slowly. So the table comes to hold features that the whole
class shares, such as legs, arms or sky, and the networks choose among them and give them colours.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import BaseModel

from rayloom.base.errors import RayloomError, explained
from rayloom.base.progress import log, progress_bar
from rayloom.base.records import Stored
from rayloom.base.threads import in_parallel
from rayloom.devices.seeding import SEEDING, seeded
from rayloom.geometry.space import Space, Triple, transformed
from rayloom.methods.base import Method
from rayloom.methods.hash.defaults import modest_defaults
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import checked_settings
from rayloom.methods.steps import Moment
from rayloom.rendering.model import Capture
from rayloom.research.priors.meta import Kind, Recipe, Rng, drawn
from rayloom.scenes.framing import Framing, frame_scene
from rayloom.scenes.photos import Photos
from rayloom.scenes.reading import about
from rayloom.scenes.scene import Scene, View
from rayloom.scenes.silhouettes import Silhouettes, possible_cells
from rayloom.scenes.sizing import choose_shrink
from rayloom.training.head_start import give_head_start
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import minimise
from rayloom.training.ray_sampler import RaySampler

ON_THE_CPU = "A prior for scenes takes many tiny steps, so it"
SETTINGS = ("levels", "coarsest", "finest", "table_bits", "width", "shader_width", "cells")  # They shape the tensors.

_TABLE = "grid.table"
INNER_PACE, _OUTER_PACE = 0.04, 5  # The table's rates, as multiples of the networks'.
_ADAM = (0.5, 0.99)  # Little momentum, since there are so few steps.
_FINEST_PHOTOS = {"object": 128, "place": 256}  # Pixels a side, for a minute. So few rays could resolve no more.
_FRAMED = 24  # Instances whose bounds are looked at.
_MARGIN = 0.04
_MOST_SCATTER = 4  # The box round all instances is at most so many times as wide as a typical one's.


class FieldStart(BaseModel):
    """All that a start for scenes is, besides its tensors."""

    task: Literal["object", "place"]
    settings: dict[str, Any]
    space: Annotated[Space, Stored()]
    backdrop: Triple | None = None
    capture: Capture  # The place's, or one instance's.

    def module(self, **changes: Any) -> Hash:
        with SEEDING, torch.random.fork_rng(devices=[]):
            return Hash(self.space, checked_settings(Hash, self.settings | changes))


def descend(
    field: Method, sampler: RaySampler, steps: int, rate: float, rays: int, rng: Rng, pace: float = INNER_PACE
) -> float:
    """The inner loop: Adam, at a falling rate, of which the table gets the share `pace`. Returns the last error."""

    def learning_rate(parameter: str, moment: Moment) -> float:
        return rate * (1 - 0.8 * moment.progress) * (pace if parameter == _TABLE else 1)

    return minimise(lambda _: _backward(field, sampler, rays, rng), Optimiser(field, _ADAM), learning_rate, steps)


def _backward(field: Method, sampler: RaySampler, rays: int, rng: Rng) -> float:
    batch = sampler.draw(rays, rng).batch
    return float((field.backward(batch).colours - batch.targets).square().sum()) / max(1, batch.targets.numel())


@dataclass(frozen=True, eq=False)
class SceneFamily:
    instances: Sequence[Photos]  # A place's instances are its single photos.
    backdrops: Mapping[Photos, Triple | None]  # Where an instance has its own.
    description: FieldStart
    start: Method
    recipe: Recipe

    @classmethod
    def of(
        cls,
        scenes: Sequence[Scene],
        task: Literal["object", "place"],
        kind: Kind,
        seconds: float,
        seed: int,
        settings: Mapping[str, Any],
        capture: Capture,
    ) -> "SceneFamily":
        """`seconds` is the budget on two cores. `settings` are the field's and the recipe's."""
        with explained("The prior's settings"):
            chosen = {name: value for name, value in settings.items() if name not in SETTINGS}
            recipe = Recipe.model_validate(_usual_recipe(task, kind) | chosen)
        albums = albums_of(scenes, _FINEST_PHOTOS[task] * max(1, seconds / 60) ** 0.25)
        framing = shared_framing(scenes, albums)
        space, backdrop = framing.space, framing.backdrop
        shaping = {name: value for name, value in settings.items() if name in SETTINGS}
        checked = checked_settings(Hash, _usual_settings(space, task, seconds) | shaping)
        with seeded(seed):
            start = Hash(space, checked)
            if task == "place" and framing.points is not None:
                give_head_start(start, framing.points)
        if task == "place":
            start.occupancy.confine(possible_cells(albums[0], framing.outlines, space, checked.cells))
            albums = [albums[0].only(index) for index in range(len(albums[0]))]
        stored = dataclasses.asdict(checked)
        description = FieldStart(task=task, settings=stored, space=space, backdrop=backdrop, capture=capture)
        backdrops = dict(zip(albums, backdrops_of(albums, space, backdrop), strict=True)) if task == "object" else {}
        return cls(albums, backdrops, description, start, recipe)

    def new_copy(self) -> Method:
        return self.description.module()

    def prepare(self, moment: Moment) -> None:
        """A place has one shape, so its empty space can be skipped. A new object may be anywhere in the box."""
        if self.description.task == "place":
            self.start.prepare(moment)

    def rate_factor(self, parameter: str) -> float:
        return _OUTER_PACE if parameter == _TABLE else 1

    def adapt(self, copy: Method, rng: Rng) -> float:
        return self._descend(copy, self._sampler(drawn(self.instances, rng)), rng)

    def differentiate(self, copy: Method, rng: Rng) -> float:
        """From one view to all. Kernels have only first derivatives, so this is MAML's first-order form."""
        instance = drawn(self.instances, rng)
        self._descend(copy, self._sampler(instance, int(rng.integers(len(instance)))), rng)
        return _backward(copy, self._sampler(instance), self.recipe.inner_batch * self.recipe.inner_steps // 2 + 1, rng)

    def _descend(self, copy: Method, sampler: RaySampler, rng: Rng) -> float:
        recipe, start = self.recipe, self.start
        copy.marcher.coarseness, copy.penalty_ramp = start.marcher.coarseness, start.penalty_ramp
        return descend(copy, sampler, recipe.inner_steps, recipe.inner_rate, recipe.inner_batch, rng)

    def _sampler(self, instance: Photos, view: int | None = None) -> RaySampler:
        photos, backdrop = instance if view is None else instance.only(view), self.description.backdrop
        return RaySampler(photos, self.start.space, self.start.settings.focus, self.backdrops.get(instance, backdrop))


def _usual_recipe(task: str, kind: Kind) -> dict[str, Any]:
    steps, rate, rays, fit_steps = {"object": (24, 0.025, 128, 100), "place": (8, 0.01, 192, 50)}[task]
    inner = {"inner_steps": steps, "inner_rate": rate, "inner_batch": rays}
    return inner | {"outer_rate": 0.01 if kind == "reptile" else 0.005, "fit_steps": fit_steps}


def _usual_settings(space: Space, task: str, seconds: float) -> dict[str, Any]:
    """Coarse levels let one view inform the far side. Every task copies the table, so it is small."""
    table_bits = 14 + (task == "place") + sum(seconds > least for least in (40, 400))
    chosen = modest_defaults(space, seconds / 6) | {"coarsest": 2, "table_bits": table_bits, "batch": 2**14, "decay": 0}
    # For `train`, which goes on from a field that is sharp already.
    chosen |= {"learning_rate": 0.005, "network_rate": 0.003, "coarse_start": task == "place"}
    if task == "place":
        return chosen | {"coarsest": 4, "focus": 0.3}
    finest = round(min(max(32, 1 / space.pixel_size), 256))
    growing = {"negligible": 0.0005, "faintest": 0.01, "huber": 0.5, "distortion": 0}  # Faint samples need gradients.
    return chosen | growing | {"finest": finest, "samples": finest, "growth": 1, "cells": 48**3, "cutoff": 0.01}


def shrink_to(views: Sequence[View], side: float) -> int:
    """The whole factor that leaves these photos at most about `side` pixels a side, and fits them into the memory."""
    shrink = math.ceil(np.median([math.sqrt(view.camera.width * view.camera.height) for view in views]) / side)
    return shrink * choose_shrink([view.downscaled(shrink) for view in views], 60)


def albums_of(scenes: Sequence[Scene], side: float) -> list[Photos]:
    """Each scene's training photos, at most about `side` pixels a side."""
    shrink = shrink_to([view for scene in scenes for view in scene.train], side)
    with progress_bar("Loading") as report:

        def load(index: int) -> Photos:
            report(index / len(scenes))
            with about(scenes[index].source or f"Scene {index}"):
                return Photos.load([view.downscaled(shrink) for view in scenes[index].train], quiet=True)

        return in_parallel(load, range(len(scenes))) if len(scenes) > 1 else [load(0)]


def backdrops_of(albums: Sequence[Photos], space: Space, usual: Triple | None) -> list[Triple | None]:
    """The plain colour behind each object, or None if it is cut out. One that shows no outline has the `usual`."""
    if space.kind != "object":
        return [usual] * len(albums)
    found = [(album, Silhouettes.find(album)) for album in albums]
    if cluttered := sum(not outlines and bool((album.lowest[:, 3] == 255).all()) for album, outlines in found):
        log.warning(
            "%s have no transparency and no plain backdrop, so what lies behind the object may be taken for a part "
            "of it. Cut it out, as PNG.",
            f"The photos of {cluttered} of the instances" if len(albums) > 1 else "These photos",
        )
    return [outlines.backdrop if outlines else usual for _, outlines in found]


def shared_framing(scenes: Sequence[Scene], albums: Sequence[Photos]) -> Framing:
    """The first scene's. If they are objects, its box grows to hold the others."""

    def frame(index: int) -> Framing:
        with about(scenes[index].source or f"Scene {index}"):
            return frame_scene(scenes[index], albums[index])

    first = frame(0)
    if len(scenes) == 1 or first.space.kind != "object":
        return first
    others = map(frame, range(1, len(scenes), math.ceil(len(scenes) / _FRAMED)))
    spaces = [framing.space for framing in (first, *others) if framing.space.kind == "object"]
    field_from_world = first.space.field_from_world
    corners = np.array(
        [transformed(field_from_world, s.to_world(list(product(*((0, side) for side in s.extent))))) for s in spaces]
    )
    low, high = corners.min((0, 1)), corners.max((0, 1))
    if (width := (high - low).max()) > _MOST_SCATTER * np.median(np.ptp(corners, axis=1).max(1)):
        raise RayloomError("These objects lie far apart, or differ much in size. Pose them all in one frame and unit.")
    box = Space.around(low - _MARGIN * width, high + _MARGIN * width, first.space.pixel_size, first.space.background)
    return replace(first, space=replace(box, field_from_world=box.field_from_world @ field_from_world))
