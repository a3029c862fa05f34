"""Voxels that are still floats: filling them from a field, and tuning them and their shader on the training views."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch

from rayloom.baking.blocks import VOXELS, Blocks
from rayloom.baking.sightlines import Sightlines
from rayloom.baking.snerg.kernels import voxels as kernels
from rayloom.baking.snerg.kernels.voxels import AIR, ROCK, FloatVoxels, Grid, ShaderGradients
from rayloom.baking.teachers import Teacher
from rayloom.base.memory import Pool, aligned_zeros
from rayloom.base.progress import Report
from rayloom.base.threads import spans_up_to, thread_count
from rayloom.devices.seeding import seeded
from rayloom.fields.networks import TinyNetwork, gradient_array
from rayloom.geometry.harmonics import HARMONICS
from rayloom.kernels.blocks import BLOCK
from rayloom.kernels.fused import CHANNELS
from rayloom.kernels.network import Matrices
from rayloom.kernels.pixels import TILE
from rayloom.methods.steps import Moment
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.volume import Volume, unwrapped
from rayloom.training.budget import Budget, Counters
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import optimise

# The bake's step in voxels is interpolated from the number of steps that the field takes across a pixel.
_STEPS, _FIELD_STEPS = (1.75, 1.2), (0.8, 1.1)
RATES = np.array([60, *[0.2] * 7], np.float32)
SHADER_RATE, _HUBER, _WARM_UP_STEPS = 3e-4, np.float32(0.1), 20
MOST_PASSES = 3.0  # Over all pixels. After that, voxels mostly overfit single photos.
_BLOCKS_AT_ONCE = 256
_PATCH, _BATCH = TILE * TILE, 8192  # Rays that lie close together, and rays in a thread's task.
_SHADER_WIDTH = 32


@dataclass(frozen=True, eq=False)
class Draft:
    blocks: Blocks
    step: float  # In the grid.
    voxels: (
        np.ndarray
    )  # (64 blocks + 1, 8): the log optical depth less `AIR`, colour and features. The last is the void.
    seen: np.ndarray  # Each voxel's summed weight in the rays of the tuning.
    shader: TinyNetwork


def draft_of(field: Volume, blocks: Blocks, direction: np.ndarray, report: Report) -> Draft:
    """Ask `field` at each voxel. One without deferred shading gives its colour along `direction`, and no features."""
    stride = float(np.interp(field.settings.samples * blocks.space.pixel_size, _FIELD_STEPS, _STEPS))
    voxels, step = aligned_zeros(len(blocks) * VOXELS + 1, CHANNELS), stride / (BLOCK * blocks.resolution)
    along = torch.tensor(direction, dtype=torch.float32)

    def fill(span: slice) -> None:
        points = torch.from_numpy(blocks.points(span))
        density, values = field.viewed_field(points, along.expand_as(points))
        rows = torch.from_numpy(voxels[span.start * VOXELS : span.stop * VOXELS])
        rows[:, 0] = ((density * step).log() - AIR).nan_to_num(0).clamp(0, ROCK - AIR)
        if values.shape[1] == CHANNELS - 1:
            rows[:, 1:] = values
        else:
            rows[:, 1:4], rows[:, 4:] = values[:, :3], 0.5
        report(span.start / len(blocks))

    infer_in_parallel(fill, spans_up_to(len(blocks), _BLOCKS_AT_ONCE))
    voxels[-1, 1:] = voxels[: -1 : len(voxels) // 10_000 + 1, 1:].mean(0)
    return Draft(blocks, step, voxels, np.zeros(len(voxels), np.float32), shader_for(field))


def shader_for(field: Volume) -> TinyNetwork:
    own, inputs = getattr(unwrapped(field), "shader", None), CHANNELS + HARMONICS
    if isinstance(own, TinyNetwork) and (len(own.weights[0]), own.weights[-1].shape[1]) == (inputs, CHANNELS):
        return copy.deepcopy(own).cpu()
    with seeded():
        shader = TinyNetwork(inputs, _SHADER_WIDTH, _SHADER_WIDTH, CHANNELS)
    torch.nn.init.zeros_(shader.weights[-1])
    return shader


@dataclass(frozen=True)
class _CappedBudget(Budget):
    most_steps: float = math.inf

    def progress(self, counters: Counters) -> float:
        return max(super().progress(counters), min(1, counters.steps / self.most_steps))


def tune(draft: Draft, sightlines: Sightlines, teacher: Teacher, seconds: float, pace: float, report: Report) -> None:
    """Descend for `seconds` at most. `pace` scales all rates: at 0 nothing changes but `draft.seen`.

    Threads move the shared voxels without locks. They seldom meet, and then only lose one small step.
    """
    blocks, shader, each = draft.blocks, draft.shader, 3 * thread_count()
    identity = np.eye(CHANNELS, dtype=np.float32)
    grid = Grid(blocks.march_grid(draft.step), blocks.entries, np.float32(1), identity, shader.arrays())
    floats = FloatVoxels(blocks.owners(), draft.voxels, draft.seen)
    workspaces = Pool(lambda: kernels.new_workspace(grid.shader, kernels.MOST_ROUNDS))
    # A patch is spread until its rays are about a voxel apart. Closer ones would repeat the same gradient.
    pixels_a_voxel = (BLOCK * blocks.resolution * blocks.space.pixel_size) ** -2
    tiles = 2 ** min(max(round(math.log2(pixels_a_voxel)), 0), 4)

    def learn(task: tuple[int, float, Matrices]) -> Matrices:
        number, rate, transposed = task
        batch = teacher(sightlines.batch(number, _BATCH, _PATCH, tiles), np.random.default_rng(number))
        arrays = *batch.rays.arrays(), batch.targets.numpy(), batch.backgrounds.numpy()
        into, colours = ShaderGradients(transposed, tuple(map(np.zeros_like, grid.shader))), np.empty_like(arrays[-1])
        with workspaces.borrowed() as work:
            kernels.learn_rays(grid, floats, work, into, RATES * np.float32(rate), _HUBER, *arrays, colours)
        return into.d_shader

    def backward(moment: Moment) -> float:
        transposed = tuple(matrix.T.copy() for matrix in grid.shader)
        tasks = [(moment.step * each + task, pace * (1 - moment.progress), transposed) for task in range(each)]
        for gradients in infer_in_parallel(learn, tasks):
            for matrix, gradient in zip(shader.parameters(), gradients, strict=True):
                gradient_array(matrix)[:] += gradient
        return 0  # The error is not measured.

    def shader_rate(_: str, moment: Moment) -> float:
        return SHADER_RATE * pace * (1 - moment.progress) * min(1, (moment.step + 1) / _WARM_UP_STEPS)

    budget = _CappedBudget(seconds, most_steps=MOST_PASSES * sightlines.pixels / (each * _BATCH))
    for step in optimise(backward, Optimiser(shader), shader_rate, budget, Counters()):
        report(step.progress)
    np.clip(draft.voxels[:, 0], 0, ROCK - AIR, out=draft.voxels[:, 0])
