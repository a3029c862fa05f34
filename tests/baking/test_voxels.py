"""The baked form's kernels against the general path and plain PyTorch, on random voxels."""

import numpy as np
import pytest
import torch
from comparing import assert_alike
from spaces import SPACES, random_rays
from torch.nn import functional

from rayloom.baking.blocks import VOXELS, Blocks, grid_shape
from rayloom.baking.snerg.kernels import voxels as kernels
from rayloom.baking.snerg.kernels.sheets import round_thriftily
from rayloom.baking.snerg.model import Snerg
from rayloom.baking.snerg.pictures import CODECS
from rayloom.baking.snerg.sheets import from_sheet, to_sheet
from rayloom.base.threads import using_threads
from rayloom.fields.networks import TinyNetwork
from rayloom.methods.hash.method import deferred_shading
from rayloom.rendering.compositing import composite, per_ray
from rayloom.rendering.samplers import march
from rayloom.rendering.volume import Volume

RESOLUTION, STEP, GAIN = 9, 1 / 25, 0.04


def lumpy(kind, filled=0.3):
    """Air, haze and walls in random blocks. Returns the renderer and its voxels' levels."""
    rng, space = np.random.default_rng(0), SPACES[kind]
    torch.manual_seed(0)
    blocks = Blocks.of(space, RESOLUTION, rng.random(grid_shape(space, RESOLUTION)) < filled)
    codes = rng.integers(256, size=(len(blocks) * VOXELS + 1, 8), dtype=np.uint8)
    codes[-1, 0] = 0
    basis = (np.eye(8) + rng.normal(0, 0.1, (8, 8))) / 255
    basis[:, 0] = np.eye(8)[0]
    return Snerg(blocks, STEP, codes, GAIN, basis, TinyNetwork(24, 32, 16, 8)), codes


def interpolated(blocks, voxels, points):
    """Trilinear interpolation in the dense grid that the blocks stand for."""
    numbers = np.full(np.add(blocks.gaps.shape, 1) * 4, len(voxels) - 1)
    for block, (x, y, z) in enumerate(4 * blocks.places):
        numbers[x : x + 4, y : y + 4, z : z + 4] = np.arange(VOXELS).reshape(4, 4, 4) + block * VOXELS
    places = points * 4 * blocks.resolution / (torch.tensor(numbers.shape) - 1) * 2 - 1
    dense = voxels[torch.from_numpy(numbers)].permute(3, 0, 1, 2)[None]
    return functional.grid_sample(dense, places.flip(1)[None, None, None], align_corners=True)[0, :, 0, 0].T


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(("threads", "windowed"), [(1, False), (5, True)])
def test_bundles_render_what_the_general_path_does(kind, threads, windowed):
    snerg, rays = lumpy(kind)[0], random_rays(SPACES[kind], 2501)
    if windowed:
        rays = rays.within(torch.rand(2501), 0.5 + 3 * torch.rand(2501))
    with torch.no_grad(), using_threads(threads):
        fast, plain = snerg.render_rays(rays), Volume.render_rays(snerg, rays)
    assert 0.05 < plain.alpha.mean() < 0.95
    for a, b in zip(fast, plain, strict=True):
        assert_alike(a, b, 5e-3)


def test_the_shader_runs_once_a_ray_however_many_samples_that_has():
    snerg, rays, rows = lumpy("unbounded")[0], random_rays(SPACES["unbounded"], 300), []
    snerg.shader.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    with torch.no_grad():
        trace = snerg.trace(rays)
    assert rows == [300]
    assert len(trace.weights) > 900


def test_blocks_interpolate_across_their_borders_like_one_dense_grid():
    snerg, codes = lumpy("object", filled=0.7)
    points = torch.rand(20_000, 3) * torch.tensor(snerg.space.extent)
    points = points[snerg.blocks.gaps[tuple((points * RESOLUTION).int().numpy().T)] == 0]
    levels = np.empty((len(points), 8), np.float32)
    kernels.look_up(snerg.grid, snerg.atlas, points.numpy(), levels)
    assert abs(levels - interpolated(snerg.blocks, torch.tensor(codes).float(), points).numpy()).max() < 0.02


@pytest.mark.parametrize("kind", SPACES)
def test_rays_that_are_not_numbers_show_nothing_and_leave_their_neighbours_alone(kind):
    snerg, rays = lumpy(kind)[0], random_rays(SPACES[kind], 96)
    before = snerg.render_rays(rays)
    rays.origins[0::12], rays.origins[3::12], rays.directions[6::12], rays.directions[9::12] = np.nan, np.inf, np.nan, 0
    after, sound = snerg.render_rays(rays), torch.arange(96) % 3 > 0
    assert torch.equal(after.rgb[sound], before.rgb[sound])
    assert not after.alpha[~sound].any()


@pytest.mark.parametrize("kind", SPACES)
def test_tuning_follows_the_gradient_that_autograd_finds(kind):
    (snerg, codes), rays = lumpy(kind), random_rays(SPACES[kind], 1024)
    blocks, shader, (targets, backgrounds) = snerg.blocks, snerg.shader, torch.rand(2, 1024, 3)
    voxels = (torch.tensor(codes) * torch.tensor([0.03, *[1 / 255] * 7])).requires_grad_()

    def field(points, _):
        channels = interpolated(blocks, voxels, points)
        thickness = (channels[:, 0] + kernels.AIR).exp()
        return thickness * (thickness > kernels.FAINTEST) / STEP, channels[:, 1:]

    samples = march(rays, snerg.march_grid(), field, kernels.CUTOFF, 64)[0]
    weights, sums = composite(samples, *field(samples.points, None))
    alpha = per_ray(samples, weights)
    colours = deferred_shading(shader, sums, alpha, rays.directions) + (1 - alpha[:, None]) * backgrounds
    functional.huber_loss(colours, targets, reduction="sum", delta=0.1).backward()

    rate, matrices = np.float32(3e-3), shader.arrays()  # So slow that later rays meet nearly the same voxels.
    floats = kernels.FloatVoxels(blocks.owners(), voxels.detach().numpy().copy(), np.zeros(len(codes), np.float32))
    grid = snerg.grid._replace(gain=np.float32(1), basis=np.eye(8, dtype=np.float32))
    into = kernels.ShaderGradients(tuple(m.T.copy() for m in matrices), tuple(map(np.zeros_like, matrices)))
    arrays = *rays.arrays(), targets.numpy(), backgrounds.numpy(), np.empty((1024, 3), np.float32)
    work = kernels.new_workspace(matrices, kernels.MOST_ROUNDS)
    kernels.learn_rays(grid, floats, work, into, np.full(8, rate), np.float32(0.1), *arrays)
    moves = (voxels.detach() - torch.from_numpy(floats.voxels)) / float(rate)
    assert_alike(moves[:-1, 1:], voxels.grad[:-1, 1:], 0.03)
    assert_alike(moves[:-1, 0], voxels.grad[:-1, 0], 0.06)
    assert not moves[-1].any()
    for ours, theirs in zip(into.d_shader, shader.parameters(), strict=True):
        assert_alike(torch.from_numpy(ours), theirs.grad, 0.02)


def test_sheets_give_their_voxels_back():
    voxels = np.random.default_rng(0).integers(256, size=777 * VOXELS, dtype=np.uint8)
    assert np.array_equal(from_sheet(to_sheet(voxels), 777), voxels)


@pytest.mark.parametrize(("codec", "error"), [("png", 0), ("jpeg", 3), ("h264", 4)])
def test_codecs_keep_the_whole_range_of_levels(codec, error):
    picture = np.tile(np.arange(256, dtype=np.uint8).repeat(8), (64, 1))
    decoded = CODECS[codec].decode(CODECS[codec].encode(picture), picture.shape)
    assert abs(decoded.astype(int) - picture).max() <= error
    for content, shape in [(CODECS[codec].encode(picture), (128, 2048)), (b"no picture at all", picture.shape)]:
        with pytest.raises(ValueError, match="it "):
            CODECS[codec].decode(content, shape)


def test_thrifty_rounding_stays_within_its_slack_and_saves_bytes():
    values = np.random.default_rng(0).normal(128, 3, (64, 256)).astype(np.float32)
    exact, thrifty = np.empty((2, *values.shape), np.uint8)
    round_thriftily(values, np.zeros_like(values), 255.0, exact)
    round_thriftily(values, np.full_like(values, 4), 1.0, thrifty)
    assert abs(exact - values).max() <= 0.5001
    assert (thrifty - values).min() >= -4.5001
    assert (thrifty - values).max() <= 1.5001
    assert len(CODECS["png"].encode(thrifty)) < 0.75 * len(CODECS["png"].encode(exact))
