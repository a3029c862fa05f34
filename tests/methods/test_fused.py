"""The fused path against its oracle, the general path."""

from dataclasses import replace

import pytest
import torch
from comparing import assert_alike
from spaces import SPACES, random_rays
from torch.testing import assert_close

from rayloom.base.threads import using_threads
from rayloom.methods.hash.method import Hash, jittered
from rayloom.methods.steps import Batch

SMALL = Hash.Settings(
    samples=48,
    cells=20**3,
    coarsest=3,
    finest=40,
    table_bits=11,
    distortion=0.05,
    sparsity=0.002,
    crowding=0.1,
    batch=64,
)


def twins(kind, settings=SMALL):
    """The same lumpy field on both paths. It has air, haze and walls, and holes in its occupancy grid."""
    torch.manual_seed(0)
    fused, general = (Hash(SPACES[kind], replace(settings, fused=flag)) for flag in (True, False))
    torch.nn.init.normal_(fused.grid.table, std=3)
    torch.nn.init.normal_(fused.shader.weights[-1], std=0.2)
    fused.occupancy.occupy((torch.rand(fused.occupancy.shape) < 0.6).numpy())
    general.load_state_dict(fused.state_dict())
    return fused, general


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("threads", [1, 16])
def test_both_paths_render_the_same(kind, threads):
    rays = random_rays(SPACES[kind], 2501)
    with torch.no_grad(), using_threads(threads):
        fast, plain = (method.render_rays(rays) for method in twins(kind))
    assert 0.1 < plain.alpha.mean() < 0.99
    for a, b in zip(fast, plain, strict=True):
        assert_alike(a, b)


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(
    ("threads", "settings"), [(1, SMALL), (16, SMALL), (2, replace(SMALL, levels=6, width=24, shader_width=40))]
)
def test_both_paths_give_the_same_gradients(kind, threads, settings):
    fused, general = twins(kind, settings)
    batch = Batch(random_rays(SPACES[kind], 2501), torch.rand(2501, 3), torch.rand(2501, 3))
    with using_threads(threads):
        fast, plain = fused.backward(batch), general.backward(batch)
    assert fast.samples == pytest.approx(plain.samples, abs=3)
    assert_alike(fast.colours, plain.colours)
    for a, b in zip(fused.parameters(), general.parameters(), strict=True):
        assert_alike(a.grad, b.grad)


def test_both_paths_find_the_same_density():
    points = torch.rand(5000, 3)
    with torch.no_grad():
        assert_close(*(method.density(points) for method in twins("object")), rtol=1e-3, atol=0)


def test_rays_that_meet_nothing_show_the_background_and_teach_nothing():
    for method in twins("object"):
        method.occupancy.gaps[:] = 1
        batch = Batch(random_rays(method.space, 70), torch.rand(70, 3), torch.rand(70, 3))
        assert_close(method.backward(batch).colours, batch.backgrounds)
        assert not any(parameter.grad.any() for parameter in method.parameters() if parameter.grad is not None)


def test_rays_of_thousands_of_samples_reach_their_ends():
    fused, general = twins("object", replace(SMALL, samples=4096, cutoff=0))
    batch = Batch(random_rays(SPACES["object"], 130), torch.rand(130, 3), torch.rand(130, 3))
    fast, plain = fused.backward(batch), general.backward(batch)
    assert plain.samples > 600 * 130
    assert_alike(fast.colours, plain.colours)


def test_jitter_spreads_rays_evenly_round_their_own_directions():
    rays = random_rays(SPACES["forward"], 5000)
    turned = jittered(rays, 0.01).directions
    assert_close(turned.norm(dim=1), torch.ones(5000))
    turns = turned - rays.directions
    assert turns.mean(0).abs().max() < 2e-4
    assert float(turns.square().sum(1).mean()) == pytest.approx(2 * 0.01**2 / 12, rel=0.05)
