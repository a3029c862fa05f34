"""Neural sparse voxel fields: the voxels, pruning and splitting, training, and editing."""

import math
import shutil

import numpy as np
import pytest
import torch
from spaces import SPACES, as_rays, random_rays
from torch.testing import assert_close

import rayloom
from rayloom import Batch, Moment, RayloomError
from rayloom.base.threads import using_threads
from rayloom.fields.groups import Group
from rayloom.fields.rows import Rows
from rayloom.methods.nsvf.method import Nsvf, paper
from rayloom.training import runs
from rayloom.training.metrics import ground_truth, psnr
from rayloom.training.optimiser import Optimiser

SMALL = {"cells": 500, "splits": (0.15, 0.4), "samples": 64, "batch": 4096, "prune_every": 30}
KINDS = pytest.mark.parametrize("kind", SPACES)


def nsvf(kind="object", **settings):
    """A rough random field in a random half of the voxels."""
    torch.manual_seed(0)
    method = Nsvf(SPACES[kind], Nsvf.Settings(**SMALL | {"spread": 0.5} | settings)).eval()
    method.voxels.keep(torch.rand(method.voxels.count) < 0.5)
    return method


def points_in(space, count=2000):
    return torch.rand(count, 3) * torch.tensor(space.extent)


def pictures(model, cameras):
    return np.vstack([rayloom.render_view(model, camera).rgb for camera in cameras])


@pytest.fixture(scope="module")
def run(loom, tmp_path_factory):
    return rayloom.train(loom, tmp_path_factory.mktemp("nsvf") / "run", method="nsvf", steps=300, **SMALL)


def test_the_kernel_finds_the_corners_that_pytorch_does():
    voxels = nsvf().voxels
    points = torch.cat([1.4 * torch.rand(2000, 3) - 0.2, torch.tensor([[math.nan, 0.1, 0.1], [0.1, math.inf, 0.1]])])
    fast, plain = voxels(points), voxels(points.requires_grad_())
    assert_close(fast, plain)
    assert torch.equal(fast[1][:-2], voxels.holds(points[:-2]))
    assert 100 < fast[1].sum() < 1000
    assert not fast[0][~fast[1]].any()


def test_embeddings_that_are_their_own_places_interpolate_to_the_point_with_its_gradient():
    voxels, points = nsvf().voxels, points_in(SPACES["object"]).requires_grad_()
    voxels.embeddings.data[:, :3] = voxels.corner_points()
    found, inside = voxels(points)
    assert_close(found[inside, :3], points[inside])
    assert_close(torch.autograd.grad(found[:, :3].sum(), points)[0], inside[:, None].expand(-1, 3).float())


def test_neighbours_share_their_corners_so_the_field_is_continuous_across_faces():
    method = nsvf()
    voxels, points, ways = method.voxels, points_in(method.space), torch.eye(3)[torch.randint(3, (2000,))]
    on_faces = points.lerp((points * voxels.resolution).round() / voxels.resolution, ways)
    before, after = (method.field(on_faces + nudge * ways, ways) for nudge in (-1e-6, 1e-6))
    both = (before[0] > 0) & (after[0] > 0)
    assert both.sum() > 200
    assert_close([part[both] for part in before], [part[both] for part in after], atol=1e-3, rtol=2e-3)
    assert len(voxels.embeddings) == len(voxels.corner_rows().unique()) < 4 * voxels.count


@KINDS
def test_splitting_leaves_the_field_unchanged(kind):
    method, points, directions = nsvf(kind), points_in(SPACES[kind]), torch.randn(2000, 3)
    before, count = method.field(points, directions), method.voxels.count
    for _ in range(2):
        method.voxels.split()
    assert 48 * count < method.voxels.count <= 64 * count  # Children beyond the scene's bounds are dropped.
    assert_close(method.field(points, directions), before, atol=1e-4, rtol=1e-3)


@KINDS
def test_samples_lie_only_in_voxels_and_stand_for_no_gap(kind):
    method = nsvf(kind, cutoff=0)
    samples = method.trace(random_rays(method.space, 500)).samples
    assert len(samples.points) > 3000
    nudged = torch.stack([method.voxels(samples.points + 1e-6 * torch.randn(3))[1] for _ in range(20)])
    assert nudged.any(0).all()  # A sample may lie on a face.
    assert (samples.lengths == 1 / 64).all()


def test_a_ray_is_dimmed_by_every_voxel_that_it_crosses_and_not_by_the_gaps():
    method = Nsvf(SPACES["object"], Nsvf.Settings(cells=round(0.48 * 160**3), splits=(), samples=1280, embedding=8))
    method.voxels.confine(np.indices(method.voxels.shape)[0] % 2 == 0)  # 80 sheets, more than the paper's 60 hits.
    torch.nn.init.zeros_(method.network.trunk.weights[-1])  # A density of 1.
    with torch.no_grad():
        alpha = method.eval().render_rays(as_rays([-1, 0.4, 0.3], [1, 0, 0])).alpha
    assert float(alpha) == pytest.approx(1 - math.exp(-0.5), abs=2e-3)


def test_only_colour_depends_on_the_direction_and_nothing_on_the_position():
    method, points = nsvf(), points_in(SPACES["object"])
    (density, colour), (same, other) = (method.field(points, torch.randn(2000, 3)) for _ in range(2))
    assert torch.equal(density, same)
    assert_close(density, method.density(points), atol=0, rtol=1e-3)
    assert not torch.allclose(colour, other)
    method.voxels.embeddings.data[:] = torch.randn(16)
    assert method.density(points)[density > 0].log().std() < 1e-4


@pytest.mark.parametrize("settings", [{}, {"embedding": 8, "embedding_octaves": 3, "features": 24, "width": 40}])
def test_the_fused_network_has_the_values_and_gradients_of_its_layers(settings):
    results = []
    for fused in (True, False):
        method = nsvf(fused=fused, **settings)
        points, directions = points_in(method.space, 333).requires_grad_(), torch.randn(333, 3)
        density, colour = method.field(points, directions)
        loss = (torch.cat([density[:, None], colour], 1) * torch.randn(333, 4)).sum()
        with torch.no_grad():
            results.append([density, colour, method.density(points)])
        results[-1] += torch.autograd.grad(loss, [points, *method.parameters()])
    for fast, plain in zip(*results, strict=True):
        assert (fast - plain).norm() < 1e-3 * plain.norm()


def test_pruning_keeps_exactly_the_voxels_with_a_dense_probe():
    method = nsvf(probes=4)
    cells = torch.from_numpy(np.argwhere(method.voxels.present))
    places = torch.cartesian_prod(*[torch.linspace(1e-4, 1 - 1e-4, 4)] * 3)
    peaks = method.density((cells[:, None] + places).flatten(0, 1) / method.voxels.resolution).view(-1, 64).amax(1)
    threshold = float(peaks.detach().mean())
    clear = (peaks / threshold - 1).abs() > 0.01
    assert torch.equal(method.solid(threshold)[clear], (peaks > threshold)[clear])


def test_a_split_waits_for_room_and_nothing_prunes_the_last_voxel():
    method = nsvf(most_voxels=4000, threshold=1e9)
    method.prepare(Moment(600, 0.9, np.random.default_rng(0)))
    assert (method.voxels.level, method.marcher.coarseness) == (1, 1)
    assert 1000 < method.voxels.count <= 4000


def test_the_regulariser_spares_rays_that_are_stopped_or_let_through():
    method = nsvf(decisiveness=2)
    trace = method.trace(random_rays(method.space, 1))

    def penalty(alpha):
        return float(method.penalty(trace._replace(rendered=trace.rendered._replace(alpha=torch.tensor([alpha])))))

    assert [penalty(alpha) for alpha in (0, 0.5, 1)] == pytest.approx([0, 2 * math.log(1 + 0.25 / 0.11), 0])


@pytest.mark.parametrize("threads", [1, 3])
def test_a_lean_step_is_rmsprop_on_autograds_gradient_and_leaves_unused_rows_alone(threads):
    method = nsvf(cells=20000)
    rows, batch = method.voxels.embeddings, Batch(random_rays(method.space, 200), *torch.rand(2, 200, 3))
    with using_threads(threads):
        method.backward(batch)
        gradient, before = rows.grad, rows.detach().clone()
        method.zero_grad()
        optimiser = Optimiser(method)
        method.backward(batch)
        assert rows.grad is None
        optimiser.step(1, lambda _: 0.1)
    size = gradient.square().mean(1, keepdim=True).sqrt()
    assert 0.1 < (size == 0).float().mean() < 0.9
    assert_close(rows.detach(), before - 0.1 * gradient / (size + 1e-11), atol=1e-3, rtol=0)


@pytest.mark.parametrize("lean", [True, False])
def test_the_optimisers_state_follows_rows_that_are_dropped_and_copied(lean):
    def descend(module, optimiser, count, weights):
        module.rows.blend(torch.arange(len(weights))[:, None], weights[:, None]).square().sum().backward()
        optimiser.step(count, lambda _: 0.1)

    results, weights, origins = [], torch.tensor([1.0, 20, 0.1, 3]), torch.tensor([3, 1, 1])
    for changed in (False, True):
        module = torch.nn.Module()
        module.rows = Rows(torch.linspace(-1, 1, 32).view(4, 8))
        module.parameter_groups = lambda rows=module.rows: [Group("rows" if lean else "adam", [rows])]
        descend(module, optimiser := Optimiser(module), 1, weights)
        for picks in ([1, 3], [1, 0, 0]) * changed:
            module.rows.replace(module.rows.detach()[picks], torch.tensor(picks))
        descend(module, optimiser, 2, weights[origins] if changed else weights)
        results.append(module.rows.detach())
    assert_close(results[1], results[0][origins])


def test_training_learns_the_scene_in_few_voxels(run, loom):
    blank = np.mean(
        [psnr(np.full((64, 64, 3), 255, np.uint8), ground_truth(view.pixels(), (1, 1, 1))) for view in loom.test]
    )
    assert rayloom.evaluate(run, loom, lpips=False).psnr > blank + 7
    facts = rayloom.info(run.folder)
    assert (facts["splits_done"], facts["corners"]) == (2, len(run.method.voxels.embeddings))
    assert 0 < facts["voxels"] < 0.5 * math.prod(facts["voxel_grid"])


def test_pruning_cuts_the_voxels_and_hardly_changes_the_picture(run):
    model, cameras = rayloom.load(run.folder), run.capture.test.values()
    voxels = model.method.voxels
    voxels.split()
    count = voxels.count
    voxels.keep(model.method.solid(1.0))
    assert voxels.count < 0.85 * count
    assert psnr(pictures(model, cameras), pictures(run, cameras)) > 35


@pytest.mark.parametrize("lean", [True, False])
def test_resuming_across_prunes_and_splits_repeats_exactly(loom, tmp_path, lean):
    options = SMALL | {"prune_every": 5, "threshold": 30, "lean": lean, "method": "nsvf", "steps": 30, "threads": 2}
    counts = []

    def stop(run):
        if run.record.tally.steps in (10, 13):  # Before a prune, and after a split.
            raise StopIteration

    whole = rayloom.train(loom, tmp_path / "a", on_step=lambda run: counts.append(run.method.voxels.count), **options)
    for _ in range(2):
        with pytest.raises(StopIteration):
            rayloom.train(loom, tmp_path / "b", on_step=stop, resume=True, **options)
    resumed = rayloom.train(loom, tmp_path / "b", resume=True, threads=2)
    assert {-1, 1} <= set(np.sign(np.diff(counts[10:]))), counts
    assert_close(resumed.method.state_dict(), whole.method.state_dict(), atol=0, rtol=0)


def test_the_papers_preset_has_the_published_sizes_and_steps():
    method = Nsvf(SPACES["object"], Nsvf.Settings(**paper(SPACES["object"])))
    assert (method.network.embedding.width, method.voxels.count) == (32 * 13, pytest.approx(1000, rel=0.2))
    assert sum(value.numel() for value in method.network.parameters()) == pytest.approx(0.55e6, rel=0.02)
    assert method.settings.samples == 8 * 8 * method.voxels.resolution
    losses = []
    optimiser, batch = Optimiser(method, method.adam), Batch(random_rays(method.space, 16), *torch.rand(2, 16, 3))
    for step in range(4):
        method.prepare(Moment(1 + 1700 * step, 1700 * step / 150_000, np.random.default_rng(0)))
        (loss := method.loss(batch)[0]).backward()
        optimiser.step(step + 1, lambda _: 1e-4)
        losses.append(loss.item())
    assert method.voxels.level == 1
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--splits 0.1,2", "splits"), ("--splits 0,0,0,0,0,0,0,0", "fewer --splits"), ("--embedding 12", "embedding")],
)
def test_a_wrong_setting_gets_one_line(command, loom_folder, tmp_path, flags, message):
    code, _, err = command("train", loom_folder, "--out", tmp_path / "run", "--method", "nsvf", *flags.split())
    assert (code, len(err.splitlines())) == (2, 1)
    assert message in err


@pytest.mark.parametrize(
    ("settings", "flag"),
    [
        ({"cells": 64, "splits": (0.1,) * 5}, "`most_voxels=`"),
        ({"cells": 200_000, "splits": ()}, "`cells=`"),
        ({"cells": 50_000, "splits": (), "most_voxels": 64, "lean": False, "space": "unbounded"}, "`cells=`"),
    ],
)
def test_too_little_memory_is_refused_before_a_run_is_replaced(run, loom, tmp_path, monkeypatch, settings, flag):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    monkeypatch.setattr("rayloom.base.memory.available_bytes", lambda: 10**7)
    with pytest.raises(RayloomError, match=f"GB is free.*{flag}"):
        rayloom.train(loom, folder, method="nsvf", steps=1, force=True, **settings)
    assert runs.record_of(folder).field_file == run.record.field_file


@pytest.mark.parametrize("damage", [lambda gaps: gaps[1:], np.ones_like, np.zeros_like, lambda gaps: gaps + 0.5])
def test_voxels_that_do_not_fit_their_embeddings_are_refused(run, tmp_path, damage):
    record, tensors = runs.read_run(run.folder)
    runs.write_run(tmp_path, record, tensors | {"occupancy.gaps": damage(tensors["occupancy.gaps"])}, None)
    with pytest.raises(RayloomError, match="damaged"):
        rayloom.load(tmp_path)


def test_voxels_that_are_cut_apart_are_stored_apart_and_compose_to_the_whole(command, run, tmp_path):
    box, cameras = "0.1,-9,-9,9,9,9", run.capture.test.values()
    assert command("edit", run.folder, "--remove", box, "--out", tmp_path / "rest")[0] == 0
    halves = [rayloom.load(tmp_path / "rest"), rayloom.edit(run, tmp_path / "piece", crop=box)]
    counts = [half.parts[0].source.method.voxels.count for half in halves]
    assert max(counts) < 0.8 * run.method.voxels.count < 0.8 * sum(counts)
    assert f"{counts[0]:,} voxels" in rayloom.info(tmp_path / "rest")["parts"][0]
    assert psnr(pictures(halves[0], cameras), pictures(run, cameras)) < 25
    assert psnr(pictures(rayloom.edit(halves, tmp_path / "whole"), cameras), pictures(run, cameras)) > 32
    apart = rayloom.edit([halves[0], rayloom.edit(halves[1], tmp_path / "moved", move=(1, 0, 0))], tmp_path / "apart")
    x = rayloom.mesh(apart, tmp_path / "apart.ply", resolution=48).vertices[:, 0]
    assert (x.min(), x.max()) == pytest.approx((-1, 2), abs=0.25)


def test_it_bakes_and_switches_like_any_run(run, tmp_path):
    cameras = run.capture.test.values()
    assert psnr(pictures(rayloom.load(run.folder, skip=False), cameras), pictures(run, cameras)) > 45
    assert psnr(pictures(rayloom.bake(run, tmp_path, seconds=0, max_mb=1), cameras), pictures(run, cameras)) > 22
