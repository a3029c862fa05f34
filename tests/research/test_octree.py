"""PlenOctrees and FastNeRF: the tree, its traversal and gradients, and what defines each method."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from fog import ball
from scipy.spatial.transform import Rotation
from scipy.special import sph_harm_y
from spaces import SPACES, as_rays, random_rays

import rayloom
from rayloom import Batch, RayloomError
from rayloom.baking.students.base import DistillationContext
from rayloom.baking.teachers import Source
from rayloom.geometry.cameras import unit
from rayloom.geometry.space import similarity
from rayloom.rendering.frames import camera_rays
from rayloom.rendering.volume import Volume
from rayloom.research.fastnerf.model import FastNerf, table_directions
from rayloom.research.plenoctree.kernels.octree import UNIT
from rayloom.research.plenoctree.leaves import LeafTuning
from rayloom.research.plenoctree.model import Harmonics, PlenOctree
from rayloom.research.plenoctree.octree import Octree
from rayloom.training.budget import Budget, Counters
from rayloom.training.metrics import ground_truth, psnr

RESOLUTION = 40  # Not a power of two, so the root reaches beyond the grid.
DIRECTIONS = torch.tensor(unit(np.random.default_rng(0).normal(size=(200, 3))), dtype=torch.float32)


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def random_tree(space, kind=PlenOctree, densest=30, **settings):
    """Clumps of random leaves, with empty space of every size between them."""
    rng, shape = np.random.default_rng(0), (np.array(space.extent) * RESOLUTION).round().astype(int)
    filled = (rng.random(shape) < 0.5) & (rng.random((5, 5, 5)) < 0.3)[tuple(np.indices(shape) // 8)]
    octree = Octree.of(np.argwhere(filled), 6)
    model = kind.holding(space, kind.Settings(resolution=RESOLUTION, **{"cutoff": 0} | settings), octree).eval()
    model.densities.numpy()[1:] = densest * rng.random(len(octree))
    model.coefficients.numpy()[1:] = rng.normal(0, 1 / UNIT, model.coefficients[1:].shape)
    model.table.numpy()[:] = rng.normal(0, 0.3, model.table.shape)
    return model


def test_a_tree_keeps_its_leaves_through_storing_splitting_and_pruning():
    places = np.unique(np.random.default_rng(0).integers(32, size=(500, 3)), axis=0)
    tree = Octree.from_bytes(Octree.of(places, 5).to_bytes(), 5)
    assert np.array_equal(np.unique(tree.places(), axis=0), places)
    assert np.array_equal(tree.split().places() // 2, tree.places().repeat(8, 0))
    kept = tree.places()[:, 0] < 9
    assert np.array_equal(tree.keeping(kept).to_bytes(), Octree.of(tree.places()[kept], 5).to_bytes())


def test_the_harmonics_are_orthonormal():
    heights, weights = np.polynomial.legendre.leggauss(8)  # Exact for these polynomials.
    z, turn = np.meshgrid(heights, np.arange(16) * np.pi / 8, indexing="ij")
    directions = np.stack([np.sqrt(1 - z**2) * np.cos(turn), np.sqrt(1 - z**2) * np.sin(turn), z], 2).reshape(-1, 3)
    basis = Harmonics()(torch.tensor(directions)).numpy()
    assert basis.T @ (basis * weights.repeat(16)[:, None] * np.pi / 8) == pytest.approx(np.eye(16), abs=1e-6)


@pytest.mark.parametrize("kind", [PlenOctree, FastNerf])
@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_traversal_agrees_with_dense_fine_marching(space, kind, monkeypatch):
    model, rays = random_tree(space, kind), random_rays(space, 101)
    rays = rays.within(torch.linspace(0.1, 0.4, 101), torch.full((101,), 5.0))
    exact, march_grid = model.render_rays(rays), model.tree.march_grid
    fine = march_grid._replace(gaps=np.zeros([RESOLUTION] * 3, np.uint8), step=march_grid.step / np.float32(100))
    monkeypatch.setattr(model, "march_grid", lambda: fine)
    marched = Volume.render_rays(model, rays)
    assert exact.alpha.mean() > 0.15
    assert exact.rgb.numpy() == pytest.approx(marched.rgb.numpy(), abs=0.01)
    assert exact.alpha.numpy() == pytest.approx(marched.alpha.numpy(), abs=0.01)
    assert exact.disparity.sum().item() == pytest.approx(marched.disparity.sum().item(), rel=0.03)


def test_an_interval_has_its_exact_length_even_along_a_face():
    model = random_tree(SPACES["object"], densest=5)
    places, densities = model.octree.places(), model.densities.numpy()[1:]
    x, _, z = places[len(places) // 2]
    row = densities[(places[:, 0] == x) & (places[:, 2] == z)].sum() / RESOLUTION
    origins = [(x / RESOLUTION, -1, z / RESOLUTION), ((x + 0.5) / RESOLUTION, 2, (z + 0.5) / RESOLUTION)]
    alpha = model.render_rays(as_rays(origins, [(0, 1, 0), (0, -1, 0)])).alpha
    assert alpha.numpy() == pytest.approx(1 - np.exp(-row), abs=1e-3)
    nowhere = as_rays([(np.nan, 0, 0), (0.5, 0.5, 0.5), (np.inf, 0, 0)], [(1, 0, 0), (np.nan, 0, 0), (-1, 0, 0)])
    assert not model.render_rays(nowhere).alpha.any()


@pytest.mark.parametrize("cutoff", [0, 0.3])
def test_tuning_moves_leaves_by_their_finite_differences(cutoff):
    rates = {"colour_rate": 50, "gloss_rate": 50, "density_rate": 1, "huber": 9, "cutoff": cutoff}
    model, generator = random_tree(SPACES["object"], **rates), torch.Generator().manual_seed(0)
    batch = Batch(random_rays(model.space, 16), *torch.rand(2, 16, 3, generator=generator))
    densities, coefficients = model.densities.clone(), model.coefficients.clone()
    LeafTuning(model, 16).backward(batch)
    d_densities, d_coefficients = (densities / model.densities).log().nan_to_num(), coefficients - model.coefficients

    def loss_with(tensor, index, value):
        model.densities[:], model.coefficients[:] = densities, coefficients
        tensor[index] = value
        return float((model.render_rays(batch.rays).over(batch.backgrounds) - batch.targets).square().sum() / 2)

    for leaf in d_densities.abs().topk(5).indices:
        more, less = (loss_with(model.densities, leaf, densities[leaf] * np.exp(by)) for by in (0.004, -0.004))
        assert (more - less) / 0.008 == pytest.approx(float(d_densities[leaf]), rel=0.05)
    for at in zip(*torch.unravel_index(d_coefficients.abs().ravel().topk(5).indices, coefficients.shape), strict=True):
        more, less = (loss_with(model.coefficients, at, coefficients[at] + by) for by in (100, -100))
        assert (more - less) / (200 * UNIT) == pytest.approx(float(d_coefficients[at]) * UNIT / 50, rel=0.03)


def test_tuning_beats_the_raw_conversion(loom, loom_run, tmp_path):
    def decibels(name, **options):
        model = rayloom.bake(loom_run, tmp_path / name, to="plenoctree", resolution=48, batch=4096, **options)
        return np.mean([psnr(rayloom.render_view(model, v.camera).rgb, ground_truth(v.pixels())) for v in loom.test])

    assert decibels("tuned", steps=80, tuning=0.5) > decibels("raw", steps=40, tuning=0) + 0.3


def test_the_npz_means_to_svox_what_the_tree_means_to_us(tmp_path):
    turned = similarity(0.4, (3, -2, 1), Rotation.from_rotvec((0.3, 0.2, -1)).as_matrix())
    model = random_tree(replace(SPACES["object"], field_from_world=turned))
    model.write_npz(tmp_path / "tree.npz")
    file, points = dict(np.load(tmp_path / "tree.npz")), np.random.default_rng(0).random((200, 3)) * model.space.extent
    assert (file["data_format"].item(), file["data_dim"], file["data"].dtype) == ("SH16", 49, np.float16)
    slots = file["parent_depth"][1:, 0]
    assert np.array_equal(slots // 8 + file["child"].ravel()[slots], np.arange(1, file["n_internal"]))

    def values_at(place, node=0):
        octant = (node, *(2 * place).astype(int))
        return values_at(2 * place % 1, node + skip) if (skip := file["child"][octant]) else file["data"][octant]

    places = file["offset"] + file["invradius3"] * (model.space.to_world(points) @ file["tree_from_world"].T)
    values, (x, y, z) = np.array(list(map(values_at, places)), float), DIRECTIONS.numpy().T
    waves = [(m, sph_harm_y(n, abs(m), np.arccos(z), np.arctan2(y, x))) for n in range(4) for m in range(-n, n + 1)]
    basis = np.stack([(wave.imag if m < 0 else wave.real) * (2**0.5 if m else 1) for m, wave in waves], 1)
    density, colours = model.field(torch.tensor(points), DIRECTIONS)
    assert density.count_nonzero() > 10
    assert values[:, -1] == pytest.approx(0.4 * density.numpy(), rel=2e-3)
    assert (values[:, :-1].reshape(-1, 3, 16) * basis[:, None]).sum(2) == pytest.approx(colours.logit(), abs=0.01)


@pytest.fixture(scope="module")
def fast_field(loom_run):
    """FastNeRF's two networks, with colours that depend strongly on the direction."""
    context = DistillationContext(Source(loom_run.method, loom_run.capture, None), Budget(steps=1), 0, Counters())
    settings = FastNerf.Settings(samples=512, cutoff=0)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        field = FastNerf.untrained_field(context, settings)
        field.to_colour.weights[-1].view(-1, 3, 8)[..., 1:] *= 30
    return field.eval()


def test_colours_over_points_and_directions_have_rank_d(fast_field):
    points = torch.rand(60, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor(fast_field.space.extent)
    colours = fast_field.field(points.repeat_interleave(200, 0), DIRECTIONS.repeat(60, 1))[1].double()
    logits = colours.logit().view(60, 200, 3).transpose(1, 2).reshape(-1, 200)
    strengths = torch.linalg.svdvals(logits[logits.abs().amax(1) < 5])  # Further out, the sigmoid rounds.
    assert strengths[7] > 30 * strengths[8]


def test_the_cache_approaches_the_networks_as_it_grows_and_calls_none(fast_field, loom):
    rays = camera_rays(loom.test[0].camera, fast_field.space.field_from_world)
    wanted, errors = fast_field.render_rays(rays).rgb, []
    for resolution in (16, 40, 128):
        fast_field.settings = replace(fast_field.settings, resolution=resolution)
        cache = FastNerf.extracted(fast_field)
        errors.append((cache.render_rays(rays).rgb - wanted).square().mean())
        assert not list(cache.parameters())
    assert errors[0] > 2 * errors[1] > 4 * errors[2]
    assert errors[2] < 1e-3


def test_the_directions_cache_covers_the_sphere_and_wraps():
    model = random_tree(SPACES["object"], FastNerf, latitudes=64)
    model.table[:] = Harmonics()(table_directions(64).view(-1, 3))[:, :8].view_as(model.table)
    edges = torch.tensor([(0, 0, 1.0), (0, 0, -1), (-1, 1e-7, 0), (-1, -1e-7, 0), (-1, 0, 0)])
    directions = torch.cat([edges, DIRECTIONS])
    point = torch.tensor((model.octree.places()[0] + 0.5) / RESOLUTION).expand_as(directions)
    wanted = (Harmonics()(directions)[:, :8] @ (UNIT * model.coefficients[1].T)).sigmoid()
    assert model.field(point, directions)[1].numpy() == pytest.approx(wanted.numpy(), abs=2e-3)


@pytest.mark.parametrize("kind", [PlenOctree, FastNerf])
def test_the_papers_preset_trains_a_narrowed_network_and_tabulates_it(kind):
    source = ball(density=20, voxels=16, size=16)
    chosen = kind.presets["paper"](source.field.space) | {"resolution": 16, "batch": 256, "samples": 8, "width": 8}
    settings = kind.Settings(**chosen | {"leaf_samples": min(2, chosen.get("leaf_samples", 1))})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind.taught(DistillationContext(source, Budget(steps=4), 0, Counters()), settings)
    assert (settings.trunk, settings.depth) == ("mlp", 8)
    assert model.render_rays(as_rays((0.5, 0.5, -1), (0, 0, 1))).alpha > 0.1


def test_too_many_leaves_lower_the_resolution_and_none_are_refused(loom_run, tmp_path):
    facts = rayloom.bake(loom_run, tmp_path / "a", to="fastnerf", steps=2, leaves=3000).record.facts
    assert 500 < facts["leaves"] <= 3000
    assert facts["resolution"] < 64
    with pytest.raises(RayloomError, match="nothing to bake"):
        rayloom.bake(loom_run, tmp_path / "b", to="fastnerf", steps=2, resolution=16, faintest=1e9)
