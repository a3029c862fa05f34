"""A factorised field tabulated in the leaves of an octree: extracting, tuning and rendering it, with no network."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from rayloom.baking.sightlines import Sightlines
from rayloom.baking.students.base import DistillationContext, Student
from rayloom.baking.survey import NOTHING_SEEN, blocks_round, survey
from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes
from rayloom.base.progress import log, progress_bar
from rayloom.base.runner import Runner
from rayloom.base.settings import Positive, Share, Weight
from rayloom.base.threads import in_parallel, spans, spans_up_to
from rayloom.devices.launching import for_each
from rayloom.geometry.space import Space
from rayloom.kernels.blocks import BLOCK
from rayloom.kernels.bundles import LANES
from rayloom.kernels.marching import MarchGrid
from rayloom.kernels.occupancy import chessboard_distance
from rayloom.methods.hash.method import density_from
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import RayTrainable
from rayloom.rendering.parallel import infer_in_parallel, rendered_by
from rayloom.rendering.rays import Rays, Rendered
from rayloom.research.plenoctree.factorised import Factorised, colour_of
from rayloom.research.plenoctree.kernels import octree as kernels
from rayloom.research.plenoctree.kernels.gpu import fill_bases, render_leaves
from rayloom.research.plenoctree.kernels.octree import (
    CUBE,
    DENSEST,
    MOST_RESOLUTION,
    MOST_UNITS,
    SHORTCUT,
    UNIT,
    Rates,
    Tree,
)
from rayloom.research.plenoctree.octree import Octree
from rayloom.training.weights import Arrays

f32 = np.float32

_LEAST_RESOLUTION = 16
_WORKING_BYTES_A_COEFFICIENT = 8  # Its own two, and the copies that writing makes.
_LEAVES_A_BLOCK = 40  # Of its 64, seldom more are kept.
_WEIGHING_RAYS = 2e7  # With fewer, leaves that only one or two photos show would be missed.
_SURVEY_SAMPLES_A_BLOCK = 40
_POINTS_AT_ONCE = _RAYS_AT_ONCE = 8192
_SEGMENTS_A_SAMPLE = 8  # A step of tuning crosses so many times `batch` leaves.


class Leaves(Student):
    @dataclass(frozen=True)
    class Settings(Factorised.Settings):
        resolution: Annotated[int, Field(ge=_LEAST_RESOLUTION, le=MOST_RESOLUTION)] = 512
        """Leaves along the longest side."""
        leaves: Annotated[int, Field(ge=1000, le=2**27)] = 10_000_000
        """At most. The resolution gives way."""
        faintest: Positive = 0.005
        """A leaf is empty unless it has this optical depth."""
        least_weight: Share = 0.001
        """A leaf is empty unless it makes up so much of some training pixel."""
        leaf_samples: Annotated[int, Field(ge=1, le=1024)] = 1
        """A leaf is the mean of so many. One alone lies at its centre."""
        tuning: Share = 0.5
        """The share of the budget for tuning the leaves."""
        passes: Positive = 4.0
        """Tuning ends after so many over the pixels."""
        colour_rate: Weight = 120.0
        """In tuning, the learning rate of the first component."""
        gloss_rate: Weight = 15.0
        """That of the other components, which make colour depend on the view."""
        density_rate: Weight = 40.0
        """That of the logarithm of density."""

    rays_at_once = 16384
    nodes: Tensor
    densities: Tensor  # The first leaf is the void.
    coefficients: Tensor
    table: Tensor

    def __init__(self, space: Space, settings: Any, nodes: int, leaves: int, components: int, table: Tensor) -> None:
        super().__init__(space, settings)
        self.register_buffer("nodes", torch.zeros(nodes, dtype=torch.uint8))
        self.register_buffer("densities", torch.from_numpy(np.zeros(leaves + 1, f32)))
        self.register_buffer("coefficients", torch.from_numpy(np.zeros((leaves + 1, 3, components), np.int16)))
        self.register_buffer("table", table)
        self.runner = Runner(lambda: kernels.new_workspace(components))

    @classmethod
    def blank(cls, space: Space, settings: Any, nodes: int, leaves: int) -> Self:
        raise NotImplementedError

    @classmethod
    def untrained_field(cls, context: DistillationContext, settings: Any) -> Factorised:
        raise NotImplementedError

    @classmethod
    def taught(cls, context: DistillationContext, settings: Any) -> Self:
        field = cls.untrained_field(context, settings)
        field.learn_from_teacher_and_photos(1 - settings.tuning)
        model = cls.extracted(field)
        if settings.tuning:
            most_rays = settings.passes * context.sightlines.pixels
            context.train(LeafTuning(model, most_rays), settings.tuning, "Tuning leaves", most_rays)
        return model

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """Leaves as wide as pixels, unless those are so few that finer ones cost next to nothing."""
        resolution = max(1 / space.pixel_size, min(2 / space.pixel_size, 384))
        resolution = min(max(round(resolution), _LEAST_RESOLUTION), MOST_RESOLUTION)
        return Factorised.defaults(space, seconds) | {"resolution": resolution, "cutoff": 0.01}

    @classmethod
    def shaped_for(cls, space: Space, settings: Any, arrays: Arrays) -> Self:
        return cls.blank(space, settings, len(arrays["nodes"]), max(1, len(arrays["densities"]) - 1))

    def loaded(self) -> None:
        resolution, density = self.settings.resolution, self.densities.numpy()
        self.octree = octree = Octree.from_bytes(self.nodes.numpy(), _depth(resolution))
        if len(octree) != len(density) - 1 or density[0] or not 0 <= density.min() <= density.max() <= f32(DENSEST):
            raise ValueError("its densities do not fit its nodes")
        cubes = octree.places(octree.depth - SHORTCUT)
        shape = [int(side * resolution / CUBE) + 1 for side in self.space.extent]
        if (cubes >= shape).any():
            raise ValueError("it reaches beyond the scene")
        filled, first = np.zeros(shape, bool), 1 + sum(map(len, octree.levels[:-SHORTCUT]))
        filled[tuple(cubes.T)] = True
        entries = np.negative(gaps := chessboard_distance(filled), dtype=np.int32)
        entries[tuple(cubes.T)] = first + np.arange(len(cubes))
        march_grid = MarchGrid(self.space.regions, gaps, *map(f32, (resolution, 1 / resolution, self.space.near)))
        values = density, self.coefficients.numpy(), self.table.numpy()
        self.tree = Tree(march_grid, octree.depth, octree.children(), entries, *values, f32(self.settings.cutoff))

    def facts(self) -> dict[str, int | float | str]:
        return {"resolution": self.settings.resolution, "nodes": len(self.nodes), "leaves": len(self.octree)}

    # Extracting.

    @classmethod
    def holding(cls, space: Space, settings: Any, octree: Octree) -> Self:
        """Empty leaves in this shape."""
        model = cls.blank(space, settings, sum(map(len, octree.levels)), len(octree))
        model.nodes.numpy()[:] = octree.to_bytes()
        model.loaded()
        return model

    @classmethod
    def extracted(cls, field: Factorised) -> Self:
        return cls.filled(field, 1)

    @classmethod
    def filled(cls, field: Factorised, scales: Tensor | float) -> Self:
        """The field where training views see it. Its coefficients are stored times `scales`, one a component."""
        octree, resolution = cls._choose_leaves(field)
        model = cls.holding(field.space, replace(field.settings, resolution=resolution), octree)
        places, count = torch.from_numpy(octree.places()), field.settings.leaf_samples

        def fill(span: slice) -> None:
            generator, rows = torch.Generator().manual_seed(span.start), slice(span.start + 1, span.stop + 1)
            within = 0.5 if count == 1 else torch.rand(count, span.stop - span.start, 3, generator=generator)
            exponent, coefficients = field.position(((places[span] + within) / resolution).view(-1, 3))
            model.densities[rows] = density_from(exponent, 1).view(count, -1).mean(0).clamp(max=DENSEST)
            units = coefficients.view(count, -1, 3, field.components).sum(0).mul_(scales / (count * UNIT))
            model.coefficients[rows] = units.round_().clamp_(-MOST_UNITS, MOST_UNITS)
            report(span.start / len(places))

        with progress_bar("Filling leaves") as report:
            infer_in_parallel(fill, spans(len(places), len(places) * count // _POINTS_AT_ONCE + 1))
        return model

    @classmethod
    def _choose_leaves(cls, field: Factorised) -> tuple[Octree, int]:
        """No dense grid is built. Rays find blocks that matter, and only their leaves are tried."""
        settings, sightlines = field.settings, field.context.sightlines
        most = min(settings.leaves, available_bytes() // (_WORKING_BYTES_A_COEFFICIENT * 3 * field.components))
        finest = math.ceil(settings.resolution / BLOCK)
        with progress_bar("Finding surfaces") as report:
            blocks = max(10_000, min(most / _LEAVES_A_BLOCK, 6 * finest**2))
            points = survey(field, sightlines, _SURVEY_SAMPLES_A_BLOCK * blocks, True, report)
        while len(points):
            found = blocks_round(points, field.space, finest, most / _LEAVES_A_BLOCK)
            resolution = BLOCK * found.resolution
            octree = Octree.of(found.places, _depth(resolution) - 2).split().split()
            density = _density_at_centres(field, octree, resolution)
            if not (solid := density > settings.faintest * resolution).any():
                break
            draft = cls.holding(field.space, replace(settings, resolution=resolution), octree.keeping(solid))
            draft.densities.numpy()[1:] = density[solid]
            if not (seen := draft._heaviest_weights(sightlines) > settings.least_weight).any():
                break
            if (count := np.count_nonzero(seen)) <= most or resolution == _LEAST_RESOLUTION:
                if resolution < settings.resolution:
                    log.info("The resolution is %d, since `leaves=` or memory allows only %d leaves.", resolution, most)
                return draft.octree.keeping(seen), resolution
            finest = int(found.resolution * 0.95 * (most / count) ** 0.4)
        raise RayloomError(NOTHING_SEEN)

    def _heaviest_weights(self, sightlines: Sightlines) -> np.ndarray:
        """Each leaf's, in the training views. Where leaves are wider than pixels, some of the pixels will do."""
        heaviest = np.zeros(len(self.densities), f32)
        share = max((self.settings.resolution * self.space.pixel_size) ** 2 / 2, _WEIGHING_RAYS / sightlines.pixels)
        batches = math.ceil(min(share, 3) * sightlines.pixels / _RAYS_AT_ONCE)

        def weigh(number: int) -> None:
            rays = sightlines.batch(number, _RAYS_AT_ONCE, together=16).rays
            self.runner.call(partial(kernels.weigh_leaves, self.tree), *rays.arrays(), heaviest)
            report(number / batches)

        with progress_bar("Weighing leaves") as report:
            in_parallel(weigh, range(batches))
        return heaviest[1:]

    # Rendering.

    def render_rays(self, rays: Rays) -> Rendered:
        if not rays.origins.is_cpu:
            count, blank = len(rays.origins), rays.offsets.new_empty
            rendered, bases = Rendered(blank(count, 3), blank(count), blank(count)), self._bases(rays.directions)
            for_each(count, render_leaves, self._tree_here(), rays.tensors(), bases, tuple(rendered))
            return rendered
        return rendered_by(partial(self.runner.call, partial(kernels.render_rays, self.tree)), rays, 8 * LANES)

    def march_grid(self) -> MarchGrid:
        return self.tree.march_grid._replace(resolution=self.tree.march_grid.resolution / f32(CUBE))

    def density(self, points: Tensor) -> Tensor:
        return self.densities[self._leaves_at(points)]

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        leaves, directions = self._leaves_at(points), directions.float().contiguous()
        if not points.is_cpu:
            return self.densities[leaves], colour_of(self.coefficients[leaves], self._bases(directions))
        colours = np.empty((len(points), 3), f32)
        self.runner.call(partial(kernels.colour_leaves, self.tree), leaves.numpy(), directions.numpy(), colours)
        return self.densities[leaves], torch.from_numpy(colours)

    def _leaves_at(self, points: Tensor) -> Tensor:
        leaves = points.new_empty(len(points), dtype=torch.int64)
        for_each(len(points), kernels.find_leaf, self._tree_here(), points.float(), leaves)
        return leaves

    def _tree_here(self) -> Tree:
        """With the buffers themselves, on whichever device they are."""
        buffers: dict[str, Any] = {"density": self.densities, "coefficients": self.coefficients, "table": self.table}
        return self.tree._replace(**buffers)

    def _bases(self, directions: Tensor) -> Tensor:
        bases = directions.new_empty(len(directions), self.coefficients.shape[2])
        for_each(len(directions), fill_bases, self.table, directions, bases)
        return bases


class LeafTuning(RayTrainable):
    """Plain gradient descent on the leaves' values. The shape of the tree stays."""

    def __init__(self, model: Leaves, most_rays: float) -> None:
        super().__init__(model.space, model.settings)
        self.model, self._most_rays, self._rays_left, self._pace = model, most_rays, most_rays, 1.0

    def prepare(self, moment: Moment) -> None:
        self._pace = min(1 - moment.progress, self._rays_left / self._most_rays)

    def batch_samples(self, moment: Moment) -> float:
        return _SEGMENTS_A_SAMPLE * self.settings.batch

    def backward(self, batch: Batch) -> Outcome:
        """The leaves are far too many to keep gradients for, so they move at once. Threads seldom meet in one."""
        settings, colours = self.settings, np.empty((len(batch.targets), 3), f32)
        arrays = *batch.rays.arrays(), batch.targets.numpy(), batch.backgrounds.numpy(), colours
        model, pace = self.model, self._pace
        each = pace * np.array([settings.colour_rate] + [settings.gloss_rate] * (model.coefficients.shape[2] - 1), f32)
        rates = Rates(f32(pace * settings.density_rate), each, f32(settings.huber))
        crossed = model.runner.over_rows(
            lambda work, *rows: kernels.learn_rays(model.tree, work, rates, *rows), arrays, 4 * LANES
        )
        self._rays_left -= len(colours)
        return Outcome(torch.from_numpy(colours), sum(crossed))


def _depth(resolution: int) -> int:
    return (resolution - 1).bit_length()


def _density_at_centres(field: Factorised, octree: Octree, resolution: int) -> np.ndarray:
    """Zero beyond the grid's box, into which the last blocks may reach."""
    places = torch.from_numpy(octree.places())
    density = torch.empty(len(octree))
    extent = torch.tensor(field.space.extent)

    def fill(span: slice) -> None:
        points = (places[span] + 0.5) / resolution
        density[span] = field.density(points) * (points < extent).all(1)

    infer_in_parallel(fill, spans_up_to(len(places), _POINTS_AT_ONCE))
    return density.numpy()
