"""Volumes whose pictures are known on paper."""

import math

import numpy as np
import pytest
import torch
from spaces import SPACES, as_rays, random_rays

from rayloom import Camera, Method
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import Space
from rayloom.rendering.frames import render_frame

CENTRE, ORANGE, BLUE = torch.tensor([0.5, 0.4, 0.3]), torch.tensor([1, 0.5, 0]), torch.tensor([0, 0, 1.0])


def volume(density, colour=lambda points: ORANGE, space=SPACES["object"], **settings):
    class Analytic(Method):
        asked = 0

        def field(self, points, directions):
            self.asked += len(points)
            return density(points).float(), colour(points).expand(len(points), 3)

    return Analytic(space, Method.Settings(**{"samples": 1024, "cutoff": 0} | settings)).eval()


def ball(points, radius=0.25):
    return (points - CENTRE).norm(dim=1) < radius


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("miss", [0, 0.15, 0.3])
def test_a_ball_of_fog_absorbs_along_its_chord(miss):
    rendered = volume(lambda points: 3 * ball(points)).render_rays(as_rays((-2, 0.4 + miss, 0.3), (1, 0, 0)))
    alpha = 1 - math.exp(-3 * 2 * math.sqrt(max(0, 0.25**2 - miss**2)))
    assert rendered.alpha.item() == pytest.approx(alpha, abs=2e-3)
    assert rendered.rgb[0].tolist() == pytest.approx((alpha * ORANGE).tolist(), abs=2e-3)


def test_the_nearer_slab_dims_the_farther():
    slabs = volume(lambda points: torch.full((len(points),), 2), lambda p: torch.where(p[:, :1] < 0.5, ORANGE, BLUE))
    each = 1 - math.exp(-1)
    rendered = slabs.render_rays(as_rays([(-1, 0.4, 0.3), (2, 0.4, 0.3)], [(1, 0, 0), (-1, 0, 0)]))
    expected = [each * (ORANGE + (1 - each) * BLUE), each * (BLUE + (1 - each) * ORANGE)]
    torch.testing.assert_close(rendered.rgb, torch.stack(expected), atol=2e-3, rtol=0)


def test_a_wall_two_units_ahead_has_depth_two_everywhere_in_the_inputs_units():
    corner = np.array([4e6, -5, 3])
    space = Space.around(corner, corner + 6, pixel_size=0.01)
    wall = volume(lambda points: 1e5 * (points[:, 0] > 0.5), space=space, cutoff=0.005)
    frame = render_frame(wall, Camera.centred(look_at(corner + np.array([1, 3, 3]), corner + 3), 33, 21, 1.2))
    assert frame.depth == pytest.approx(2, rel=5e-3)
    assert (frame.rgb == (255, 128, 0)).all() or (frame.rgb == (255, 127, 0)).all()


@pytest.mark.parametrize("kind", ["forward", "unbounded"])
def test_a_far_wall_keeps_its_depth_through_the_contraction(kind):
    space = SPACES[kind]
    wall = volume(lambda p: 1e5 * torch.tensor(space.from_grid(p.numpy())[:, 2] > 3), space=space, cutoff=0.005)
    frame = render_frame(wall, Camera.centred(look_at((0.5, 0.4, -0.6), (0.5, 0.4, 1)), 16, 12, 0.7))
    assert frame.depth == pytest.approx(3.6, rel=0.04)


def test_empty_pixels_show_the_background_and_have_no_depth():
    frame = render_frame(
        volume(lambda points: 1e4 * ball(points)), Camera.centred(look_at((3, 0, 0), CENTRE), 20, 20, 0.6)
    )
    assert (frame.rgb[0] == 255).all()
    assert not frame.alpha[0].any()
    assert not frame.depth[0].any()
    assert frame.alpha[10, 10] == pytest.approx(1)


@pytest.mark.parametrize("cutoff", [0.001, 0.01, 0.1])
def test_early_termination_errs_by_at_most_the_cutoff_and_saves_work(cutoff):
    full, early = (volume(lambda p: 60 * p[:, 0], lambda p: p, samples=128, cutoff=c) for c in (0, cutoff))
    rays = random_rays(full.space, 500)
    error = (full.render_rays(rays).rgb - early.render_rays(rays).rgb).abs().max()
    assert cutoff / 10 < error <= cutoff
    assert early.asked < 0.75 * full.asked


def test_skipping_changes_little_and_saves_most_of_the_work():
    dense, sparse = (volume(lambda points: 50 * ball(points, 0.15), samples=256, skip=flag) for flag in (False, True))
    for seed in range(8):
        sparse.occupancy.refresh(sparse.density, 1, np.random.default_rng(seed))
    sparse.asked, rays = 0, random_rays(dense.space, 2000)
    assert (dense.render_rays(rays).rgb - sparse.render_rays(rays).rgb).abs().mean() < 1e-3
    assert sparse.asked < dense.asked / 10


@pytest.mark.parametrize("kind", SPACES)
def test_windows_cut_a_ray_into_pieces_that_add_up_to_the_whole(kind):
    fog = volume(lambda points: 3 * points[:, 0], lambda points: points, space=SPACES[kind])
    rays, zeros = random_rays(fog.space, 200), torch.zeros(200)
    cuts = torch.rand(200, generator=torch.Generator().manual_seed(0)) * 2.5
    front, back = fog.render_rays(rays.within(zeros, cuts)), fog.render_rays(rays.within(cuts, zeros + math.inf))
    assert ((front.alpha > 0.05) & (back.alpha > 0.05)).sum() > 10
    torch.testing.assert_close(front.over(back.rgb), fog.render_rays(rays).rgb, atol=5e-3, rtol=0)
    assert (front.alpha <= front.disparity * cuts + 1e-6).all()
    assert not fog.render_rays(rays.within(cuts + 0.1, cuts)).alpha.any()
