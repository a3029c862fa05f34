"""The classic method: its network, its samplers, and training."""

import math
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch
from spaces import SPACES, as_rays, random_rays
from torch.testing import assert_close

import rayloom
from rayloom import Batch, RayloomError
from rayloom.base.threads import using_threads
from rayloom.fields.mlp import in_blocks
from rayloom.methods.nerf.method import Nerf, paper
from rayloom.rendering.samplers import resampled, stratified, through_cells
from rayloom.training.metrics import ground_truth, psnr

SMALL = {"width": 32, "depth": 3, "batch": 4096, "cells": 32**3, "samples": 64, "precision": "float32"}
DENSE = {"skip": False, "cutoff": 0}


def nerf(kind="object", method=Nerf, **settings):
    torch.manual_seed(0)
    return method(SPACES[kind], Nerf.Settings(**SMALL | settings))


def batch_for(space, count=300):
    return Batch(random_rays(space, count), torch.rand(count, 3), torch.rand(count, 3))


def gradient(method):
    return torch.cat([parameter.grad.ravel() for parameter in method.parameters()])


class Wall(Nerf):
    """White, and of density `thick` where x is over 0.6."""

    thick = 1e4

    def query(self, network, points, directions, noise=0):
        return self.thick * (points[:, 0] > 0.6), torch.ones(len(points), 3)


def test_the_papers_preset_has_two_networks_of_the_published_size():
    method = nerf(**paper(SPACES["object"]))
    assert [sum(p.numel() for p in net.parameters()) for net in (method.coarse, method.fine)] == [595_844] * 2
    assert method.fine.trunk.layers[5].in_features == 319
    assert [paper(SPACES[kind])["batch"] // 256 for kind in ("object", "forward")] == [1024, 4096]


@pytest.mark.parametrize("view_dependence", [True, False])
def test_only_colour_depends_on_the_direction(view_dependence):
    method, points = nerf(view_dependence=view_dependence), torch.rand(50, 3)
    (density, colour), (other_density, other_colour) = (method.field(points, torch.randn(50, 3)) for _ in range(2))
    assert torch.equal(density, other_density)
    assert torch.equal(density, method.density(points))
    assert torch.equal(colour, other_colour) != view_dependence


@pytest.mark.parametrize("count", [0, 1, 64, 5000])
def test_blocks_keep_every_row_in_its_place(count):
    a, b = torch.rand(2, count, 3)
    assert torch.equal(in_blocks(torch.add, a, b), a + b)


def test_stratified_places_lie_one_in_each_bin():
    places = stratified(500, 8, torch.Generator().manual_seed(0))
    assert ((places * 8).floor() == torch.arange(8)).all()
    assert (places * 8).frac().std() == pytest.approx(12**-0.5, rel=0.05)


def test_resampled_places_follow_the_weights():
    weights = torch.tensor([[0.1, 0, 0.6, 0.3], [0, 0, 0, 0]])
    places = resampled(stratified(2, 4, None), weights, 1000, torch.Generator().manual_seed(0))
    shares = torch.stack([row.histc(4, 0, 1) / 1000 for row in places])
    assert_close(shares, torch.tensor([[0.1, 0, 0.6, 0.3], [0.25] * 4]), atol=2e-3, rtol=0)


def test_fine_samples_gather_at_a_surface():
    wall = nerf(method=Wall, coarse_samples=32, fine_samples=64, **DENSE)
    _, fine = wall.passes(wall.course(as_rays((-1, 0.4, 0.3), (1, 0, 0))))
    assert len(fine.weights) == 96
    assert ((fine.samples.points[:, 0] - 0.6).abs() < 1 / 20).sum() > 64


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        (DENSE, 0.4),
        (DENSE | {"hierarchical": False}, 0.4),
        (DENSE | {"near": 1, "far": 2.5}, 0.9),
        ({"samples": 512}, 0.4),
    ],
)
def test_a_slab_absorbs_by_its_length_and_a_ray_that_misses_is_empty(settings, length):
    slab = nerf(method=Wall, coarse_samples=256, fine_samples=64, **settings)
    slab.thick = 2
    with torch.no_grad():
        alpha = slab.render_rays(as_rays((-1, 0.4, 0.3), [(-1, 0, 0), (1, 0, 0)])).alpha
    assert alpha.tolist() == pytest.approx([0, 1 - math.exp(-2 * length)], abs=5e-3)


@pytest.mark.parametrize("settings", [DENSE, DENSE | {"near": 1, "far": 2.5}, {}])
def test_a_window_hides_what_lies_beyond_it(settings):
    rays = as_rays((-1, 0.4, 0.3), [(1, 0, 0)] * 3).within(torch.zeros(3), torch.tensor([0.5, 1.5, 1.9]))
    with torch.no_grad():
        assert nerf(method=Wall, **settings).render_rays(rays).alpha.tolist() == pytest.approx([0, 0, 1])


@pytest.mark.parametrize("kind", SPACES)
def test_a_course_is_the_occupied_part_of_a_ray(kind):
    method, rays = nerf(kind), random_rays(SPACES[kind], 200)
    grid, step = method.occupancy, 1 / 512
    whole = through_cells(rays, grid.march_grid(step))
    everywhere = whole.samples(stratified(len(whole.lengths), 1000, None))
    grid.occupy(np.indices(grid.shape)[0] // 6 % 2 == 0)

    def occupied(samples):
        return (samples.points[:, 0] * grid.resolution // 6 % 2 == 0).float()

    course = through_cells(rays, grid.march_grid(step))
    expected = whole.for_all_rays(occupied(everywhere).view(-1, 1000).mean(1) * whole.lengths)
    assert_close(course.for_all_rays(course.lengths), expected, atol=8 * step, rtol=0)
    assert occupied(course.samples(stratified(len(course.lengths), 50, None))).mean() > 0.98


def test_a_forward_facing_scene_is_seen_in_the_papers_ndc():
    method = nerf("forward", **DENSE)
    space = method.space
    course = method.course(as_rays(np.add(space.apex, (0.05, 0, 0)), (0.1, -0.2, 1)))
    samples = course.samples(stratified(1, 20, None))
    x, y, z = (course.rays.origins + samples.distances[:, None] * course.rays.directions - torch.tensor(space.apex)).T
    near, (width, height, _), (cx, cy, _) = -space.apex[2], space.extent, space.apex
    ndc = torch.stack([2 * (near * x / z + cx) / width - 1, 2 * (near * y / z + cy) / height - 1, 1 - 2 * near / z], 1)
    assert_close(method.corner + samples.points * method.size, ndc, atol=1e-3, rtol=0)
    assert (1 / z).diff().std() < 1e-4  # Even steps in disparity...
    assert z[-1] > 20 * near  # ...out towards infinity.


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("threads", [1, 3])
def test_the_shared_backward_pass_gives_the_gradient_of_the_loss(kind, threads, monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda *shape, **_: torch.full(shape, 0.3))
    method = nerf(kind, batch=2**16, distortion=0.01)
    batch = batch_for(method.space)
    loss, outcome = method.loss(batch)
    loss.backward()
    expected = gradient(method)
    method.zero_grad()
    with using_threads(threads):
        shared = method.backward(batch)
    assert all(parameter.grad.abs().sum() > 0 for parameter in method.parameters())
    assert_close(gradient(method), expected, atol=1e-3, rtol=1e-3)
    assert_close(shared.colours, outcome.colours)
    assert shared.samples == outcome.samples


def test_a_batch_that_misses_the_scene_teaches_nothing():
    method, backgrounds = nerf(), torch.rand(4, 3)
    outcome = method.backward(Batch(as_rays((5, 5, 5), [(1, 0, 0)] * 4), torch.rand(4, 3), backgrounds))
    assert outcome.samples == 0
    assert torch.equal(outcome.colours, backgrounds)
    assert not gradient(method).any()


def test_bfloat16_gives_nearly_the_gradient_of_float32():
    batch, gradients = batch_for(SPACES["object"], 100), []
    for precision in ("float32", "bfloat16"):
        method = nerf(precision=precision)
        method.backward(batch)
        gradients.append(gradient(method))
    assert 0.99 < torch.cosine_similarity(*gradients, dim=0) < 1


@pytest.fixture(scope="module")
def trained(loom_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nerf")
    return rayloom.train(loom_folder, folder, method="nerf", steps=300, downscale=2, threads=1, **SMALL)


def test_it_learns_and_both_ways_of_rendering_agree(trained, loom, tmp_path):
    marched = rayloom.evaluate(rayloom.load(trained.folder), out=tmp_path / "a", lpips=False).psnr
    photos = [ground_truth(view.pixels()) for view in loom.test]
    assert marched > 5 + np.mean([psnr(np.full_like(photo, 255), photo) for photo in photos])
    method, rays = rayloom.load(trained.folder).method, random_rays(trained.space, 500)
    method.settings = replace(method.settings, coarse_samples=64)
    with torch.no_grad():
        course = method.course(rays)
        assert (method.passes(course)[-1].rendered.rgb - method.render_rays(course.rays).rgb).abs().mean() < 0.01


def test_a_seeded_run_repeats_exactly_interrupted_or_not(loom, tmp_path):
    def stop(run):
        if run.record.tally.steps == 6:
            signal.raise_signal(signal.SIGINT)

    options = {"method": "nerf", "steps": 12, "downscale": 4, "threads": 2, "noise": 1, **SMALL, "precision": "auto"}
    whole = rayloom.train(loom, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        rayloom.train(loom, tmp_path / "cut", on_step=stop, **options)
    resumed = rayloom.train(loom, tmp_path / "cut", resume=True, threads=2)
    assert_close(whole.method.state_dict(), resumed.method.state_dict(), rtol=0, atol=0)


def test_the_preset_and_the_ablations_are_flags(command, loom_folder, tmp_path):
    start = ["train", loom_folder, "--out", tmp_path, "--downscale", 4, "--method", "nerf", "--preset", "paper"]
    flags = ["--no-encoding", "--no-view-dependence", "--no-hierarchical", "--width", 16, "--cells", 4096]
    assert command(*start, "--steps", 2, *flags)[0] == 0
    method = rayloom.load(tmp_path).method
    assert (method.settings.depth, method.settings.width, method.adam[1]) == (8, 16, 0.999)
    assert (method.coarse, method.fine.position.width, method.fine.shader.layers[0].in_features) == (None, 3, 16)
    assert command(*start, "--steps", 3, "--resume", *flags, "--json")[1]["steps"] == 3


@pytest.mark.parametrize(("encoding", "tensor"), [("gaussian", "frequencies"), ("hash", "grid.table")])
def test_other_encodings_train_and_open_again(loom, tmp_path, encoding, tensor):
    run = rayloom.train(loom, tmp_path, method="nerf", steps=8, downscale=4, encoding=encoding, scale=8, **SMALL)
    camera = loom.downscaled(4).test[0].camera
    assert (rayloom.render_view(rayloom.load(tmp_path), camera).rgb == rayloom.render_view(run, camera).rgb).all()
    assert run.method.state_dict()[f"fine.position.{tensor}"].abs().max() > 1e-3  # A table starts at a tenth of this.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "nerf", "scale": 3}, "`scale=` is for"),
        ({"method": "nerf", "preset": "best"}, "no preset 'best'. It has: paper"),
        ({"preset": "paper"}, "hash has no preset"),
        ({"method": "nerf", "near": 2}, "go together"),
        ({"method": "nerf", "near": 6, "far": 2}, "the smaller first"),
        ({"method": "nerf", "coarse_samples": 0}, "coarse_samples"),
    ],
)
def test_bad_choices_are_refused_and_leave_nothing(loom, tmp_path, options, message):
    with pytest.raises(RayloomError, match=message):
        rayloom.train(loom, tmp_path / "run", steps=1, **options)
    assert not (tmp_path / "run").exists()
