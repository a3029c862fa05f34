"""KiloNeRF (Reiser et al. 2021). Sections and figures are that paper's.

The scene is cut into cubic cells, and each has a tiny network of its own, which costs a hundredth of NeRF's to ask.
Trained from nothing, such networks fill free space with fog. So they first copy a teacher, and only then are they tuned
on the photos. The defaults suit a CPU, and `paper` has the published settings.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.baking.students.base import DistillationContext, Student
from rayloom.base.jit import working_seconds
from rayloom.base.memory import aligned_zeros, require_memory
from rayloom.base.progress import progress_bar
from rayloom.base.settings import Positive, Share, Weight
from rayloom.devices.launching import for_each
from rayloom.fields.base import Preset
from rayloom.fields.encodings import FourierFeatures, positional_encoding
from rayloom.fields.networks import gradient_array
from rayloom.geometry.space import Space
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT
from rayloom.kernels.marching import MarchGrid
from rayloom.methods.losses import HuberSettings, PenaltySettings, loss_defaults
from rayloom.methods.steps import Batch, Moment, Outcome
from rayloom.methods.trainable import RayTrainable
from rayloom.rendering.marcher import Cells
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.volume import BackwardSettings
from rayloom.research.kilonerf import cells, fused
from rayloom.research.kilonerf.kernels import grouped
from rayloom.research.kilonerf.kernels.gpu import ask_network
from rayloom.research.kilonerf.kernels.grouped import AIR, HEADS, LEAST, UNIT, WIDTH, Distillation, Networks
from rayloom.training.optimiser import Adam
from rayloom.training.weights import Arrays

Octaves = Annotated[int, Field(ge=0, le=12)]

_BYTES_A_WEIGHT = 20  # Itself, its gradient, Adam's two moments, and a copy to save.
_WARM_UP_STEPS = 20
_ASKED_AT_ONCE = 2**15


def paper(space: Space) -> dict[str, Any]:
    """Section 4 and the authors' configuration for lego, whose box is 2.4 of their units long.

    They tune for a million steps. Unlike theirs, examples lie in occupied voxels and along the training cameras'
    directions, and transparent photos lie over random colours.
    """
    encodings = {"position_octaves": 10, "direction_octaves": 4, "lowest": 1}
    networks = {"resolution": 16, **encodings, "feature": True, "activation": "relu"}
    sampling = {"voxels": 16, "probes": 3, "threshold": 10 * 2.4, "samples": 384, "cutoff": 0.01}
    distilling = {"examples": 10**6, "distil_steps": 150_000, "distil_batch": 128, "distil_rate": 1e-3}
    tuning = {"rays": 8192, "learning_rate": 1e-3, "schedule": "paper", "gloss_penalty": 1e-6, "huber": 1}
    later_ideas = {
        "only_seen": False,
        "weigh_colour": False,
        "focus": 0,
        "negligible": 0,
        "distortion": 0,
        "crowding": 0,
    }
    return {**networks, **sampling, **distilling, "stretch": 0.0211 / 2.4, **tuning, **later_ideas}


class KiloNerf(Student):
    @dataclass(frozen=True)
    class Settings(BackwardSettings, HuberSettings, PenaltySettings, Student.Settings, RayTrainable.Settings):
        networks: Annotated[int, Field(ge=1, le=2**17)] = 2000
        """About how many cells should be occupied. Each has a network."""
        resolution: Annotated[int, Field(ge=1, le=cells.MOST_CELLS)] | None = None
        """Cells along the longest side, in place of `networks=`."""
        position_octaves: Octaves = 4
        """Of the positional encoding of points."""
        direction_octaves: Octaves = 2
        """Of the positional encoding of directions."""
        lowest: Positive = 2.0
        """The lowest frequency of points, in radians for half a cell."""
        activation: Literal["relu", "exp"] = "exp"
        """Of density."""
        feature: bool = False
        """The paper's linear layer before the direction's. It adds nothing that the next cannot do."""
        voxels: Annotated[int, Field(ge=1)] | None = None
        """Of the occupancy grid, along a cell's side, in place of `cells=`."""
        probes: Annotated[int, Field(ge=1, le=8)] = 2
        """The teacher is probed at the cube of so many points in a voxel."""
        threshold: Positive | None = None
        """The density that occupies a voxel. By default, what gives a step an optical depth of 0.5."""
        only_seen: bool = True
        """Leave out what no training camera saw."""
        examples: Annotated[int, Field(ge=64, le=2**22)] = 4096
        """Points at which each network is distilled."""
        distil_steps: Annotated[int, Field(ge=0, le=10**7)] = 500
        """For each network. 0 trains from scratch."""
        distil_batch: Annotated[int, Field(ge=1, le=2**16)] = 64
        """Examples in a step of distillation."""
        distil_rate: Positive = 0.015
        """Distillation's learning rate. `learning_rate=` is that of tuning."""
        stretch: Positive | None = None
        """The length whose opacity distillation compares. By default, one step."""
        weigh_colour: bool = True
        """Weigh distillation's colour error by the teacher's opacity, since the colour of air shows nowhere."""
        rays: Annotated[int, Field(ge=64, le=2**17)] | None = None
        """In a step of tuning, in place of `batch=`."""
        schedule: Literal["linear", "paper"] = "linear"
        """How the learning rates fall."""
        gloss_penalty: Weight = 0.0
        """The penalty on the norms of the two layers that see the direction."""
        cells: Cells = 64**3
        """About how many voxels the occupancy grid has."""
        cutoff: Share = 0.01
        learning_rate: Positive = 0.005

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}
    rays_at_once = 32768

    def __init__(self, space: Space, settings: Any, occupied: np.ndarray) -> None:
        """Only cells with `occupied` voxels get a network. By now `settings` must have `resolution` and `voxels`."""
        super().__init__(space, settings)
        self.occupancy = cells.voxel_grid(space, settings.resolution * settings.voxels)
        self.occupancy.register_buffer("peaks", torch.empty(0), persistent=False)  # It is never probed again.
        self.position = FourierFeatures(settings.lowest * positional_encoding(3, settings.position_octaves).frequencies)
        self.direction = positional_encoding(3, settings.direction_octaves)
        # The rows of a network's matrix, as research/kilonerf/kernels/grouped.py describes them.
        inputs = [self.position.width, *[WIDTH] * (1 + settings.feature), WIDTH + self.direction.width, HEADS]
        self.heights = [count + 1 for count in inputs]
        numbers = cells.number_cells(occupied, settings.voxels)
        shape = 1 + int(numbers.max()), sum(self.heights), WIDTH
        need = _BYTES_A_WEIGHT * math.prod(shape)
        require_memory(f"A bake of {shape[0]:,} networks", need, "Lower `networks=` or `resolution=`.")
        self.weights = nn.Parameter(torch.from_numpy(aligned_zeros(*shape)))
        self.networks = Networks(
            weights=self.weights.detach().numpy(),
            edges=np.cumsum([0, *self.heights[:-1]], dtype=np.int64),
            numbers=numbers,
            resolution=np.float32(settings.resolution),
            position=grouped.encoding_table(self.position.frequencies.numpy()),
            direction=grouped.encoding_table(self.direction.frequencies.numpy()),
            rectified=settings.activation == "relu",
        )

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """More time buys more networks, until their cells are too few pixels wide to be worth one each."""
        time, pixels = min(seconds, 3600) / 120, 1 / space.pixel_size
        networks = round(max(200, min(2800 * time**0.35, 3 * (pixels / 12) ** 2)))
        samples = round(max(96, min(0.55 * pixels, 384 if space.kind == "object" else 480)))
        steps = round(max(100, 400 * time**0.65))
        return loss_defaults(space) | {
            "networks": networks,
            "batch": 120 * networks,  # Every step passes over all weights.
            "samples": samples,
            "cells": min(round((0.85 * samples) ** 3 * math.prod(space.extent)), 2**25),
            "distil_steps": steps,
            "examples": 8 * steps,
        }

    # The field.

    def network(self, weights: Tensor, points: Tensor, directions: Tensor) -> Tensor:
        """Figure 3: one network, at points of its cell's own [-1, 1]^3. Gives log density, and colour's logits."""
        first, second, *to_feature, shader, heads = weights.split(self.heights)
        trunk = _linear(_linear(self.position(points), first).relu(), second).relu()
        feature = _linear(trunk, *to_feature) if to_feature else trunk
        shaded = _linear(torch.cat([feature, self.direction(directions)], 1), shader).relu()
        density, colour = trunk @ heads[:1].T + heads[HEADS, :1], shaded @ heads[1:HEADS].T + heads[HEADS, 1:HEADS]
        return torch.cat([(UNIT * density).clamp(min=LEAST).log() if self.networks.rectified else density, colour], 1)

    def cell_by_cell(self, points: Tensor, directions: Tensor) -> Tensor:
        """Section 3.2 as a plain loop. The kernels do the same many times as fast, but not under autograd."""
        places, numbers = points * self.settings.resolution, torch.from_numpy(self.networks.numbers)
        owners = numbers[places.long().clamp(min=0).minimum(torch.tensor(numbers.shape) - 1).unbind(1)]
        outputs, weights = points.new_zeros(len(points), HEADS), self.weights.unbind()
        for number in owners.unique().tolist():
            own = owners == number
            outputs[own] = self.network(weights[number], 2 * places[own].frac() - 1, directions[own])
        return outputs

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        if not points.is_cpu:  # Only the CPU trains these networks.
            weights: Any = self.weights
            outputs, networks = points.new_empty(len(points), HEADS), self.networks._replace(weights=weights)
            for_each(len(points), ask_network, networks, points, directions, outputs)
        elif torch.is_grad_enabled():
            outputs = self.cell_by_cell(points, directions)
        else:
            outputs = fused.evaluate(self.networks, points, directions)
        density = outputs[:, 0].clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp()
        return density * self.occupancy.holds(points), outputs[:, 1:].sigmoid()

    def march_grid(self) -> MarchGrid:
        return self.occupancy.march_grid(1 / self.settings.samples)

    def render_rays(self, rays: Rays) -> Rendered:
        """Section 3.4: skip empty voxels, end opaque rays, and group the samples by network."""
        if not rays.origins.is_cpu:
            return super().render_rays(rays)
        return fused.render(self.networks, rays, self.march_grid(), self.settings.cutoff)

    # Training: section 3.3.

    @classmethod
    def taught(cls, context: DistillationContext, settings: Settings) -> Self:
        began = working_seconds()
        student = cls.untrained(context, settings)
        student.distil(context)
        context.spent.seconds += working_seconds() - began
        share = max(0.25, 1 - context.spent.seconds / (context.budget.seconds or math.inf))
        context.train(Tuning(student), share, "Tuning")
        return student

    @classmethod
    def untrained(cls, context: DistillationContext, settings: Settings) -> Self:
        """A network for each cell in which the teacher has anything."""
        space, only_seen = context.space, settings.only_seen
        finest = min(space.grid(settings.cells)[1], cells.MOST_VOXELS)
        seen = cells.surfaces(context, finest) if only_seen or not settings.resolution else np.empty((0, 3))
        resolution = settings.resolution or cells.resolution_for(seen, settings.networks)
        voxels = settings.voxels or max(finest // resolution, math.ceil(cells.FEWEST_VOXELS / resolution))
        grid, threshold = cells.voxel_grid(space, resolution * voxels), settings.threshold or settings.samples / 2
        occupied = cells.occupied_voxels(context, grid, threshold, settings.probes, seen if only_seen else None)
        student = cls(space, replace(settings, resolution=resolution, voxels=voxels), occupied)
        student.occupancy.occupy(occupied)
        student.initialise()
        return student

    def initialise(self) -> None:
        """All networks begin with the same weights, which make a thin haze."""
        *layers, heads = (part.zero_() for part in torch.empty(self.weights.shape[1:]).split(self.heights))
        for layer in layers:
            layer[:-1].normal_(std=math.sqrt(2 / len(layer)))
        heads[:HEADS].normal_(std=0.5 / math.sqrt(WIDTH))
        heads[HEADS, 0] = 1 if self.networks.rectified else math.log(0.1 * self.settings.samples)
        self.networks.weights[AIR + 1 :] = torch.cat([*layers, heads]).numpy()
        self.networks.weights[AIR, -1, 0] = -LOGIT_LIMIT

    def distil(self, context: DistillationContext) -> None:
        """Each network copies the teacher at random points of its cell's occupied voxels, in random directions."""
        settings, networks = self.settings, self.networks
        stretch, steps = settings.stretch or 1 / settings.samples, np.arange(1, settings.distil_steps + 1)
        rates = settings.distil_rate * np.sqrt(1 - Adam().beta_2 ** steps) / (1 - Adam().beta_1 ** steps)
        if settings.schedule == "linear":
            rates *= np.minimum(1, steps / _WARM_UP_STEPS) * (1 - 0.99 * steps / max(1, len(steps)))
        plan = np.float32(stretch), settings.distil_batch, rates.astype(np.float32), Adam().descent(0)
        places, sightlines = np.argwhere(networks.numbers), context.sightlines.batch(0, 2**14).rays.directions

        def targets(points: Tensor, directions: Tensor) -> Tensor:
            """Opacity, not density: huge densities all look alike, yet would swamp the loss."""
            (density, colour), rows = context.query(points, directions), torch.zeros(len(points), CHANNELS)
            rows[:, 0], rows[:, 1:HEADS] = 1 - (-stretch * density).exp(), colour
            rows[:, -1] = rows[:, 0] if settings.weigh_colour else 1
            return rows

        def teach(number: int) -> None:
            rng = np.random.default_rng([context.seed, number])
            points = cells.points_within(self.occupancy, places[number - 1], settings.voxels, settings.examples, rng)
            directions = sightlines[rng.integers(len(sightlines), size=settings.examples)]
            answers = torch.cat(list(map(targets, points.split(_ASKED_AT_ONCE), directions.split(_ASKED_AT_ONCE))))
            distillation = Distillation(fused.as_queries(points, directions), answers.numpy(), *plan)
            state = aligned_zeros(3, *self.weights.shape[1:])
            grouped.distil(networks, number, grouped.new_block_workspace(networks), distillation, state)
            report(number / len(places))

        if settings.distil_steps:
            with progress_bar("Distilling") as report:
                infer_in_parallel(teach, range(AIR + 1, len(networks.weights)))

    # Storage.

    @classmethod
    def shaped_for(cls, space: Space, settings: Settings, arrays: Arrays) -> Self:
        gaps, voxels = arrays["occupancy.gaps"], (settings.resolution or 0) * (settings.voxels or 0)
        if gaps.ndim != 3 or max(gaps.shape) != voxels:
            raise ValueError("its occupancy grid does not fit its settings")
        return cls(space, settings, gaps == 0)

    def facts(self) -> dict[str, int | float | str]:
        return {
            "networks": len(self.weights) - 1,
            "cells": "x".join(map(str, self.networks.numbers.shape)),
            "weights_a_network": sum(self.heights[:-1]) * WIDTH + HEADS * (WIDTH + 1),
        }


class Tuning(RayTrainable):
    """All networks together, on pixels. The occupancy grid and the step stay as they are."""

    def __init__(self, student: KiloNerf) -> None:
        super().__init__(student.space, student.settings)
        self.student, self._tuner, self._samples_a_ray = student, fused.Tuner(), 1.0

    def backward(self, batch: Batch) -> Outcome:
        gradients, networks, settings = gradient_array(self.student.weights), self.student.networks, self.settings
        outcome = self._tuner.backward(networks, gradients, batch, self.student.march_grid(), settings)
        self._samples_a_ray = max(1, outcome.samples) / max(1, len(batch.targets))
        if settings.gloss_penalty:  # The loss here sums half squares, where the paper's is their mean.
            weight, (*_, shader, heads) = settings.gloss_penalty * batch.targets.numel() / 2, networks.edges
            for part in np.s_[:, shader : heads - 1], np.s_[:, heads - 1], np.s_[:, -4:-1], np.s_[:, -1, 1:HEADS]:
                values = networks.weights[part]
                gradients[part] += values * np.float32(weight / (np.linalg.norm(values) + 1e-12))
        return outcome

    def batch_samples(self, moment: Moment) -> float:
        return self.settings.rays * self._samples_a_ray if self.settings.rays else super().batch_samples(moment)

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        if self.settings.schedule == "paper":
            return self.settings.learning_rate * 0.01**moment.progress
        return super().learning_rate(parameter, moment)


def _linear(inputs: Tensor, layer: Tensor) -> Tensor:
    return functional.linear(inputs, layer[:-1].T, layer[-1])
