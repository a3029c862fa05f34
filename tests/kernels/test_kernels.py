"""Each kernel against a plain reference."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from spaces import SPACES, as_rays, random_rays
from torch.testing import assert_close

from rayloom.base.threads import using_threads
from rayloom.fields.groups import Group
from rayloom.fields.hashgrid import HashGrid
from rayloom.fields.networks import TinyNetwork
from rayloom.geometry.harmonics import harmonics
from rayloom.kernels.occupancy import LONGEST_GAP, chessboard_distance
from rayloom.kernels.simd import HAS_FLOAT16
from rayloom.kernels.variation import KNEE
from rayloom.rendering.compositing import composite, distortion
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.samplers import Samples, march, ray_lengths, samples_at
from rayloom.training.optimiser import Optimiser
from rayloom.training.weights import arrays_of


def plain_encoding(grid, points):
    table, features = grid.table.view(-1, 4), []
    for scale, step_y, step_z, mask, start in list(zip(*grid.levels, strict=True))[: len(grid.spans)]:
        place = points * float(scale)
        cell = place.detach().floor()
        share, total = place - cell, 0
        for corner in itertools.product((0, 1), repeat=3):
            i, j, k = cell.long().T
            index = start + ((i + (j + corner[1]) * step_y + (k + corner[2]) * step_z) & mask) + corner[0]
            weight = torch.where(torch.tensor(corner) == 1, share, 1 - share).prod(1, keepdim=True)
            total = total + weight * table[index]
        features.append(total)
    return torch.cat(features, 1)


def random_grid(resolutions=(3, 7, 20, 61), size=1024):
    torch.manual_seed(0)
    grid = HashGrid((1, 0.7, 0.5), resolutions, size)
    torch.nn.init.normal_(grid.table)
    return grid


@pytest.mark.parametrize(("count", "threads"), [(1, 1), (33, 2), (20_000, 16)])
@pytest.mark.parametrize("levels", [2, 6, 16])
def test_the_hash_grid_matches_plain_pytorch_with_both_gradients(count, threads, levels):
    grid = random_grid(np.geomspace(3, 60, levels).round())
    points = (torch.rand(count, 3) * torch.tensor([1, 0.7, 0.5])).requires_grad_()
    pull = torch.randn(count, grid.width)
    with using_threads(threads):
        fast = grid(points)
        gradients = torch.autograd.grad(fast, [grid.table, points], pull)
    plain = plain_encoding(grid, points)
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    assert_close(gradients, torch.autograd.grad(plain, [grid.table, points], pull), atol=5e-3, rtol=1e-3)


def test_no_point_can_make_the_grid_read_outside_its_table():
    grid = random_grid()
    wild = torch.tensor([[-5, 9, 1e6], [1e30, -1e30, 0], [float("nan"), float("inf"), 0.5]])
    assert grid(wild)[0].abs().max() <= grid.table.abs().max()


def test_coarse_levels_have_no_collisions():
    grid = random_grid([8], 4096)
    corners = torch.cartesian_prod(torch.arange(9), torch.arange(6), torch.arange(5)) / 8
    assert len(grid(corners).unique(dim=0)) == len(corners)


@pytest.mark.parametrize("widths", [(8, 8), (32, 32, 8), (24, 40, 72, 16)])
@pytest.mark.parametrize("rows", [0, 1, 67, 5001])
def test_a_tiny_network_matches_plain_pytorch(widths, rows):
    torch.manual_seed(0)
    network, values = TinyNetwork(*widths), torch.randn(rows, widths[0], requires_grad=True)
    plain = values @ network.weights[0]
    for matrix in network.weights[1:]:
        plain = plain.relu() @ matrix
    fast, pull = network(values), torch.randn_like(plain)
    assert_close(fast, plain)
    assert_close(
        *(torch.autograd.grad(y, [values, *network.weights], pull) for y in (fast, plain)), atol=1e-3, rtol=1e-3
    )


def packed(counts):
    counts = torch.tensor(counts)
    starts, owners = torch.cat([torch.zeros(1, dtype=int), counts.cumsum(0)]), torch.repeat_interleave(counts)
    paths = torch.rand(len(owners)).cumsum(0)
    return Samples(starts, owners, None, torch.rand(len(owners)), paths, paths)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any))
def test_compositing_and_distortion_match_their_formulas(counts):
    torch.manual_seed(sum(counts))
    samples = packed(counts)
    density, values = (3 * torch.rand(sum(counts))).requires_grad_(), torch.rand(sum(counts), 5, requires_grad=True)
    weights, sums = composite(samples, density, values)
    fast = weights, sums, distortion(samples, weights)

    same_ray = (samples.ray_indices[:, None] == samples.ray_indices).float()
    thickness = density * samples.lengths
    weights = torch.exp(-same_ray.tril(-1) @ thickness) * (1 - torch.exp(-thickness))
    sums = torch.zeros(len(counts), 5).index_add(0, samples.ray_indices, weights[:, None] * values)
    plain = weights, sums, weights @ (same_ray * abs(samples.t[:, None] - samples.t)) @ weights

    pulls = [torch.randn_like(part) for part in plain]
    assert_close(fast, plain, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(parts, [density, values], pulls) for parts in (fast, plain)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def air(points, directions):
    return torch.zeros(len(points)), torch.zeros(len(points), 1)


@pytest.mark.parametrize("kind", SPACES)
def test_samples_lie_on_their_rays_a_step_apart_and_cover_them(kind):
    space, step = SPACES[kind], 0.01
    rays, march_grid = random_rays(space, 300), Occupancy(space, 32**3).march_grid(step)
    samples = march(rays, march_grid, air, 0, 8)[0]
    on_rays = (
        rays.origins[samples.ray_indices] + samples.distances[:, None] * rays.directions[samples.ray_indices]
    ).double()
    misses = np.linalg.norm(space.to_grid(on_rays.numpy()) - samples.points.numpy(), axis=1)
    assert np.mean(misses < 2e-3) > 0.995  # The rest lie on a border between regions, where the map jumps.
    within = samples.ray_indices.diff() == 0
    assert (samples.distances.diff()[within] > 0).all()
    assert samples.points.diff(dim=0).norm(dim=1)[within].quantile(0.9) == pytest.approx(step, rel=0.01)
    assert_close(samples.starts.diff() * step, ray_lengths(rays, march_grid).clamp(min=0), atol=1.01 * step, rtol=0)

    probes = rays.origins[:, None] + torch.logspace(-1.4, 1.5, 400)[:, None] * rays.directions[:, None]
    inside = np.isfinite(space.to_grid(probes.reshape(-1, 3).double().numpy())[:, 0]).reshape(300, -1)
    assert (samples.starts.diff()[inside.sum(1) > 20] > 0).all()
    if kind == "unbounded":
        assert samples.distances[samples.starts[1:] - 1].min() > 3  # Every ray goes on to the far shell.


@pytest.mark.parametrize("kind", SPACES)
@given(seed=st.integers(0, 99))
def test_skipping_keeps_exactly_the_samples_in_occupied_cells(kind, seed):
    occupancy, rays = Occupancy(SPACES[kind], 40**3), random_rays(SPACES[kind], 60, seed)
    dense = march(rays, occupancy.march_grid(0.007), air, 0, 8)[0]
    occupied = ndimage.maximum_filter(np.random.default_rng(seed).random(occupancy.shape) < 0.001, 3)
    occupancy.occupy(occupied)
    sparse = march(rays, occupancy.march_grid(0.007), air, 0, 3)[0]
    wanted = occupied[tuple((dense.points * occupancy.resolution).long().T)]
    keys = [set(zip(s.ray_indices.tolist(), s.t.tolist(), strict=True)) for s in (dense, sparse)]
    expected = set(zip(dense.ray_indices[wanted].tolist(), dense.t[wanted].tolist(), strict=True))
    assert keys[1] <= keys[0]
    assert len(keys[1] ^ expected) <= 1  # A sample on a cell's face may round either way.


@pytest.mark.parametrize("kind", SPACES)
def test_samples_placed_by_path_are_those_that_marching_finds(kind):
    space = SPACES[kind]
    march_grid, rays = Occupancy(space, 16**3).march_grid(0.02), as_rays((0.45, 0.4, -0.7), (0.1, 0.05, 1), 0)
    marched = march(rays, march_grid, air, 0, 8)[0]
    placed = samples_at(rays, march_grid, marched.t[None], marched.lengths[None])
    assert len(marched.points) > 15
    assert_close(placed.points, marched.points)


@pytest.mark.parametrize("kind", SPACES)
def test_broken_and_degenerate_rays_stay_inside_the_grid(kind):
    values = [0, 1, -1, 0.25, 1e-30, 1e7, -1e30, np.inf, np.nan]
    numbers = torch.tensor(np.random.default_rng(0).choice(values, (5000, 6)), dtype=torch.float32)
    rays = random_rays(SPACES[kind], 5000)._replace(origins=numbers[:, :3], directions=numbers[:, 3:])
    points = march(rays, Occupancy(SPACES[kind], 16**3).march_grid(0.05), air, 0, 8)[0].points
    assert len(points)
    assert ((points >= 0) & (points <= torch.tensor(SPACES[kind].extent))).all()


@given(st.integers(0, 99))
def test_gaps_never_overstate_the_distance_to_an_occupied_cell(seed):
    occupied = np.random.default_rng(seed).random((45, 40, 50)) < 0.0002
    occupied[22, 20, 25] = True
    exact = np.minimum(ndimage.distance_transform_cdt(~occupied, "chessboard"), LONGEST_GAP)
    gaps, inner = chessboard_distance(occupied), (slice(LONGEST_GAP, -LONGEST_GAP),) * 3
    assert (gaps <= exact).all()
    assert ((gaps == 0) == occupied).all()
    assert (gaps[inner] == exact[inner]).all()


def test_harmonics_are_orthonormal():
    directions = torch.nn.functional.normalize(torch.randn(400_000, 3, generator=torch.Generator().manual_seed(0)))
    basis = torch.stack(harmonics(*directions.T))
    assert_close(4 * torch.pi * basis @ basis.T / len(directions), torch.eye(16), atol=0.02, rtol=0)


def test_adam_matches_pytorchs():
    torch.manual_seed(0)
    ours, theirs = torch.nn.Linear(300, 301), torch.nn.Linear(300, 301)
    theirs.load_state_dict(ours.state_dict())
    optimiser, reference = Optimiser(ours), torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99), 1e-12)
    for count in range(1, 6):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = other.grad.clone()
        optimiser.step(count, lambda name: 0.01)
        reference.step()
    assert_close(ours.state_dict(), theirs.state_dict())
    assert not ours.weight.grad.any()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_the_table_update_matches_its_formula(threads):
    grid, twin = random_grid(), random_grid()
    grid.parameter_groups = lambda: [Group("table", [grid.table], grid, decay=0.1)]
    optimiser, squares = Optimiser(grid), torch.zeros(len(grid.table) // 4, 1)
    for count in range(1, 4):
        points, pull = torch.rand(300, 3) / 2, torch.randn(300, grid.width)
        with using_threads(threads):
            grid(points).backward(pull)
            optimiser.step(count, lambda name: 0.01)
        slope = torch.autograd.grad(plain_encoding(twin, points), twin.table, pull)[0].view(-1, 4)
        touched, rate = slope.square().mean(1, keepdim=True), 0.01 * (1 - 0.99**count) ** 0.5
        squares = torch.where(touched > 0, squares.lerp(touched, 0.01), squares)
        values = twin.table.detach().view(-1, 4)
        values -= rate * (slope / (squares.sqrt() + 1e-12) + 0.1 * values * (slope != 0))
    assert_close(grid.table, twin.table, atol=1e-4, rtol=1e-3)


def plain_variation(grid, axis):
    table, total = grid.table.view(-1, 4), 0
    for _, step_y, step_z, mask, start in list(zip(*grid.levels, strict=True))[: len(grid.spans)]:
        entries = torch.arange(mask + 1)
        neighbours = (entries + (1, step_y, step_z)[axis]) & mask
        pair = table[start + entries], table[start + neighbours]
        total = total + torch.nn.functional.smooth_l1_loss(*pair, reduction="sum", beta=float(KNEE))
    return total


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("path", ["kernel", "general"])
def test_the_gradient_of_total_variation_matches_autograd(axis, path):
    grid = random_grid()
    torch.nn.init.normal_(grid.table, std=float(KNEE))
    gradient = torch.ones_like(grid.table)
    for level, span in enumerate(grid.spans):
        grid.add_variation_gradient(level, axis, 0.3, gradient[span].numpy() if path == "kernel" else gradient[span])
    assert_close(gradient, 1 + 0.3 * torch.autograd.grad(plain_variation(grid, axis), grid.table)[0])


@pytest.mark.parametrize("threads", [1, 16])
def test_total_variation_smooths_a_table_along_every_axis(threads):
    grid = random_grid()
    grid.parameter_groups = lambda: [Group("table", [grid.table], grid, half=True, variation=1e-5)]
    optimiser = Optimiser(grid)
    with using_threads(threads):
        for count in range(1, 61):
            optimiser.step(count, lambda name: 0.05)
    optimiser.release()
    for axis in range(3):
        assert plain_variation(grid, axis) < 0.2 * plain_variation(random_grid(), axis)


@pytest.mark.parametrize("threads", [1, 16])
def test_a_halved_table_learns_the_same_up_to_rounding_and_is_stored_whole(threads):
    halved, whole = random_grid(), random_grid()
    halved.parameter_groups = lambda: [Group("table", [halved.table], halved, half=True)]
    points, pull = torch.rand(300, 3) / 2, torch.randn(300, whole.width)
    for grid in (halved, whole):
        optimiser = Optimiser(grid)
        with using_threads(threads):
            grid(points).backward(pull)
            optimiser.step(1, lambda name: 0.1)
        assert grid.table.element_size() == (2 if grid is halved and HAS_FLOAT16 else 4)
        stored = arrays_of(grid)["table"]
        optimiser.release()
        assert_close(grid.table.detach(), torch.from_numpy(stored), rtol=0, atol=0)
    assert_close(halved.table, whole.table, atol=1e-3, rtol=1e-3)
    assert (whole.table - random_grid().table).abs().max() > 0.05


def test_soap_outruns_adam_on_correlated_inputs():
    def error(soap):
        torch.manual_seed(0)
        network, truth = TinyNetwork(16, 8), torch.randn(16, 8)
        inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ torch.linalg.qr(torch.randn(16, 16)).Q
        network.parameter_groups = lambda: [Group("soap" if soap else "adam", network.weights)]
        optimiser = Optimiser(network)
        for step in range(300):
            (network(inputs) - inputs @ truth).square().sum().backward()
            optimiser.step(step + 1, lambda name, step=step: 0.05 * (1 - step / 300))
        return (network.weights[0] - truth).square().mean()

    assert error(soap=True) < error(soap=False) / 10


@pytest.mark.filterwarnings("error")
def test_soap_passes_a_diverged_gradient_on_without_a_word():
    network = TinyNetwork(8, 8)
    network.parameter_groups = lambda: [Group("soap", network.weights)]
    network.weights[0].grad = torch.full((8, 8), torch.inf)
    Optimiser(network).step(1, lambda name: 0.1)
    assert not network.weights[0].isfinite().any()


def test_a_cell_that_is_only_partly_full_is_seldom_lost():
    def density(points):  # Just over the threshold, in half of every cell.
        return (points[:, 0] * occupancy.resolution % 1 < 0.5) * 1.1 + (points[:, 1] < 0.1) * 1000

    occupancy = Occupancy(SPACES["object"], 20**3)
    for seed in range(3):
        occupancy.refresh(density, 1, np.random.default_rng(seed))
        assert (occupancy.gaps == 0).float().mean() > 0.98
