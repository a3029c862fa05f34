"""Every GPU kernel gives what the CPU gives. Inputs are tiny, because the simulator is Python."""

import copy
import pkgutil
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rayloom
from rayloom import Camera, Method, Scene, View
from rayloom.baking.blocks import VOXELS, Blocks, grid_shape
from rayloom.baking.snerg.model import Snerg
from rayloom.devices.launching import for_each
from rayloom.devices.tensors import CPU, moved, on_host
from rayloom.fields import networks
from rayloom.fields.groups import Group
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.cameras import look_at
from rayloom.geometry.lenses import project
from rayloom.kernels.items import PerItem
from rayloom.kernels.occupancy import spread_cell
from rayloom.methods.corrections.exposure import Exposure
from rayloom.methods.hash.kernels.gpu import hash_pre_pass
from rayloom.methods.hash.method import Hash
from rayloom.methods.steps import Batch, Draw
from rayloom.rendering.frames import render_frame
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.samplers import stratified, through_cells
from rayloom.research.fastnerf.model import FastNerf
from rayloom.research.kilonerf.cells import voxel_grid
from rayloom.research.kilonerf.model import KiloNerf
from rayloom.research.plenoctree.model import PlenOctree
from rayloom.research.plenoctree.octree import Octree
from rayloom.scenes.photos import Photos
from rayloom.training.optimiser import Optimiser
from rayloom.training.ray_sampler import RaySampler
from rayloom.training.ray_sampler_gpu import GpuRaySampler
from tests.gpu.card import HOST, REAL, SIMULATED
from tests.spaces import SPACES, random_rays

SMALL = Hash.Settings(
    samples=14, cells=9**3, levels=2, coarsest=3, finest=20, table_bits=8, distortion=0.05, sparsity=0.002, crowding=0.1
)


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(networks, "fast_dtype", lambda _: torch.float32)


def lumpy(kind, **settings):
    """Air, haze and walls, with holes in the occupancy grid."""
    method = Hash(SPACES[kind], replace(SMALL, **settings)).eval()
    torch.nn.init.normal_(method.grid.table, std=5)
    torch.nn.init.normal_(method.shader.weights[-1], std=0.2)
    method.occupancy.occupy(torch.rand(method.occupancy.shape) < 0.6)
    return method


def twin_of(module, device):
    return copy.deepcopy(module).to(device)


def assert_alike(ours, theirs, tolerance=2e-3):
    for a, b in zip(ours, theirs, strict=True):
        assert b.float().norm() > 0
        assert (a.cpu().float() - b.float()).norm() <= tolerance * b.float().norm()


@pytest.mark.parametrize("kind", SPACES)
@torch.no_grad()
def test_the_scout_renders_what_the_fused_path_does(engine, kind):
    method, rays = lumpy(kind), random_rays(SPACES[kind], 24)
    if kind == "unbounded":
        rays = rays.within(torch.rand(24) / 2, 0.5 + 3 * torch.rand(24))
    assert_alike(twin_of(method, engine).render_rays(moved(rays, engine)), method.render_rays(rays))


@pytest.mark.parametrize("fused", [True, False])
def test_both_gpu_paths_give_the_gradients_of_the_fused_path(engine, fused):
    method, rays = lumpy("unbounded"), random_rays(SPACES["unbounded"], 16)
    twin = Hash(method.space, replace(SMALL, fused=fused)).eval()
    twin.load_state_dict(method.state_dict())
    batch = Batch(rays, *torch.rand(2, 16, 3))
    ours, theirs = twin.to(engine).backward(moved(batch, engine)), method.backward(batch)
    assert ours.samples == theirs.samples
    assert_alike([ours.colours], [theirs.colours])
    assert_alike(*([value.grad for value in module.parameters()] for module in (twin, method)))


def test_the_grid_and_its_gradients_for_positions(engine):
    grid = HashGrid((1, 0.8, 0.6), [3, 40], 256)
    torch.nn.init.normal_(grid.table)
    points, pull = torch.rand(40, 3), torch.randn(40, 8)

    def results(grid, points, pull):
        features = grid(points.requires_grad_())
        return features, *torch.autograd.grad(features, [grid.table, points], pull)

    assert_alike(results(twin_of(grid, engine), *moved((points, pull), engine)), results(grid, points, pull), 1e-5)


def test_samples_at_chosen_places(engine):
    method, rays = lumpy("unbounded"), random_rays(SPACES["unbounded"], 24)

    def samples(method, rays):
        course = through_cells(rays, method.march_grid())
        return course.samples(stratified(len(course.lengths), 5, None, method.device))

    assert_alike(samples(twin_of(method, engine), moved(rays, engine)), samples(method, rays))


def test_occupancy(engine):
    def density(points):  # Constant within each cell, so that it does not matter where the probes fall.
        return ((points * ours.resolution).floor().sum(1) < 3) * 5.0

    theirs = Occupancy(SPACES["object"], 300)
    ours, possible = twin_of(theirs, engine), np.random.default_rng(0).random(theirs.shape) < 0.7
    for occupancy in (ours, theirs):
        occupancy.confine(possible)
        occupancy.refresh(density, 1, np.random.default_rng(0))
    assert theirs.gaps.max() > 3
    assert_close(moved((ours.gaps, ours.peaks), CPU), (theirs.gaps, theirs.peaks))


@torch.no_grad()
def test_baked_voxels(engine):
    rng, space = np.random.default_rng(0), SPACES["unbounded"]
    blocks = Blocks.of(space, 5, rng.random(grid_shape(space, 5)) < 0.5)
    codes = rng.integers(256, size=(len(blocks) * VOXELS + 1, 8), dtype=np.uint8)
    basis = (np.eye(8) + rng.normal(0, 0.1, (8, 8))) / 255
    codes[-1, 0], basis[:, 0] = 0, np.eye(8)[0]
    snerg = Snerg(blocks, 1 / 25, codes, 0.04, basis, TinyNetwork(24, 16, 8))
    twin, rays, points = twin_of(snerg, engine), random_rays(space, 32), 1.2 * torch.rand(2, 60, 3) - 0.1
    assert_alike(twin.render_rays(moved(rays, engine)), snerg.render_rays(rays))
    assert_alike(twin.field(*points.to(engine)), snerg.field(*points))


@pytest.mark.parametrize("more", [{}, {"feature": True, "activation": "relu"}])
@torch.no_grad()
def test_kilonerf(engine, more):
    space, settings = SPACES["object"], KiloNerf.Settings(resolution=4, voxels=8, samples=10, **more)
    occupied = np.random.default_rng(0).random(voxel_grid(space, 32).shape) < 0.5
    kilonerf = KiloNerf(space, settings, occupied).eval()
    kilonerf.occupancy.occupy(occupied)
    kilonerf.weights[1:].normal_(std=0.25)
    twin, rays, points = twin_of(kilonerf, engine), random_rays(space, 16), 0.8 * torch.rand(2, 24, 3) - 0.05
    assert_alike(twin.render_rays(moved(rays, engine)), kilonerf.render_rays(rays))
    assert_alike(twin.field(*points.to(engine)), kilonerf.field(*points))


@pytest.mark.parametrize("kind", [PlenOctree, FastNerf])
@torch.no_grad()
def test_octrees(engine, kind):
    rng, space = np.random.default_rng(0), SPACES["unbounded"]
    places = np.argwhere(rng.random((40, 36, 32)) < 0.3)
    octree = Octree.of(places[(rng.random((5, 5, 5)) < 0.3)[tuple(places.T // 8)]], 6)
    model = kind.holding(space, kind.Settings(resolution=40, cutoff=0.1), octree).eval()
    model.densities[1:].uniform_(0, 60)
    model.coefficients[1:] = 1000 * torch.randn(model.coefficients[1:].shape)
    model.table.normal_(std=0.3)
    twin, rays, points = twin_of(model, engine), random_rays(space, 32), torch.rand(64, 3) * 0.8
    assert_alike(twin.render_rays(moved(rays, engine)), model.render_rays(rays), 1e-2)
    directions = rays.directions.repeat(2, 1)
    assert_alike(twin.field(*moved((points, directions), engine)), model.field(points, directions))


class Compass(Method):
    def render_rays(self, rays):
        return rayloom.rendering.rays.Rendered(rays.directions.abs(), rays.directions[:, 0].abs(), rays.origins.sum(1))


@pytest.mark.parametrize("lens", [{}, {"distortion": (0.1, -0.02), "projection": "fisheye"}])
def test_frames(engine, lens):
    camera = replace(Camera.centred(look_at((2, 1, 1), (0, 0, 0)), 9, 6, 1), **lens)
    compass = Compass(SPACES["object"], Method.Settings(cells=64))
    ours, theirs = render_frame(twin_of(compass, engine), camera), render_frame(compass, camera)
    assert np.abs(ours.rgb.astype(int) - theirs.rgb).max() <= 1
    assert_close((ours.alpha, ours.disparity), (theirs.alpha, theirs.disparity), atol=1e-5, rtol=1e-4)


def test_the_optimiser(engine):
    theirs = torch.nn.ModuleList([HashGrid((1, 1, 1), [3], 256), torch.nn.Linear(5, 7)])
    ours = twin_of(theirs, engine)
    for grid in (ours[0], theirs[0]):
        grid.parameter_groups = lambda grid=grid: [Group("table", [grid.table], grid, decay=0.1, variation=0.2)]
    optimisers = Optimiser(ours), Optimiser(theirs)
    for step in (1, 2, 3):
        for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
            b.grad = torch.randn_like(b) * (torch.rand_like(b) < 0.3)
            a.grad = b.grad.to(engine)
        for optimiser in optimisers:
            optimiser.step(step, lambda _: 0.01)
    assert_close(moved(tuple(ours.parameters()), CPU), tuple(theirs.parameters()))
    assert_close(*({name: on_host(value) for name, value in each.state.items()} for each in optimisers))


def test_picked_rays_have_their_pixels_and_teach_the_sampler(engine):
    rng, space = np.random.default_rng(0), SPACES["unbounded"]
    cameras = [Camera.centred(look_at((2, n, 1), (0, 0, 0)), 61 + n, 45, 1) for n in range(3)]
    images = [rng.integers(1, 256, (c.height, c.width, 4), np.uint8) for c in cameras]
    photos = Photos.load(Scene([View(f"{n}", c, images[n]) for n, c in enumerate(cameras)]).train)
    photos.image(1)[:] = rayloom.kernels.pixels.MASKED
    ours, theirs = GpuRaySampler(photos, space, 0.3, None, engine), RaySampler(photos, space, 0.3, None)
    draw = ours.draw(48, rng)
    batch, tiles, _ = moved(draw, CPU)
    owners = batch.rays.photos
    usable, lenses = batch.rays.windows[:, 1] > 0, photos.lenses(space.field_from_world).view(np.recarray)
    assert torch.equal(usable, owners != 1) and set(owners.tolist()) == {0, 1, 2}
    assert torch.equal(batch.targets[~usable], batch.backgrounds[~usable])
    for ray in usable.nonzero()[:, 0]:
        photo = int(owners[ray])
        u, v, _ = project(lenses[photo], *(batch.rays.origins + batch.rays.directions)[ray].numpy())
        *rgb, alpha = images[photo][int(v), int(u)] / np.float32(255)
        assert_close(batch.targets[ray], batch.backgrounds[ray].lerp(torch.tensor(rgb), float(alpha)))
        assert photos.tiles_of(photo, np.arange(len(theirs.errors)))[int(v) // 8, int(u) // 8] == tiles[ray]

    colours = torch.rand(48, 3)
    theirs.floor[0] = theirs.errors.mean() * 0.7 / 0.3
    wanted = theirs.observe(same := Draw(batch.pick(usable), tiles[usable].numpy()), colours[usable])
    assert ours.observe(draw, colours.to(engine)) == pytest.approx(wanted, rel=1e-4)
    once = [tile for tile in tiles[usable].tolist() if tiles.tolist().count(tile) == 1]
    assert_close(on_host(ours.state()["errors"])[once], theirs.errors[once])

    exposure = Exposure(3)
    exposure.gains.uniform_(0.8, 1.2)
    on_gpu = twin_of(exposure, engine)
    for correction, drawn, rendered in (on_gpu, draw, colours.to(engine)), (exposure, same, colours[usable]):
        correction.correct(drawn)
        correction.observe(drawn, rendered)
    assert_close(draw.batch.targets.cpu()[usable], same.batch.targets)
    assert torch.equal(draw.batch.targets.cpu()[~usable], batch.backgrounds[~usable])
    assert_close(on_gpu.sums.cpu(), exposure.sums, atol=1e-4, rtol=1e-5)


def test_a_tensor_of_another_device_never_reaches_a_kernel(gpu):
    gaps = torch.zeros(4, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="one is on cpu"):
        for_each(4, spread_cell, gaps.to(gpu), 1, gaps)


@pytest.mark.skipif(REAL, reason="A card has run them.")
def test_the_tests_above_have_compiled_and_simulated_every_kernel():
    found = pkgutil.walk_packages(rayloom.__path__, "rayloom.")
    modules = [import_module(each.name) for each in found if "kernels" in each.name]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, PerItem)]
    names = {kernel.name for kernel in [*kernels, hash_pre_pass(SMALL.width)]}
    assert names - SIMULATED == names - set(HOST.ptx) == set()
    # Most cards take 64 times as long over float64. It is left only where a ray needs a little of it, once.
    assert {name for name in names if ".f64" in HOST.ptx[name]} <= {
        "draw_ray",
        "note_ray",
        "expand_directions",
        "fill_bases",
    }
