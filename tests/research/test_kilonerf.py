"""KiloNeRF: its kernels against a plain loop over cells, what makes it the method that it is, and its bake."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from comparing import assert_alike, likeness
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from rayloom.baking.students.base import DistillationContext
from rayloom.baking.teachers import Source
from rayloom.base.threads import using_threads
from rayloom.methods.losses import huber_loss, ray_penalties
from rayloom.methods.steps import Batch
from rayloom.rendering.volume import Volume
from rayloom.research.kilonerf import fused as kilonerf_fused
from rayloom.research.kilonerf.cells import voxel_grid
from rayloom.research.kilonerf.model import KiloNerf, Tuning
from rayloom.training.budget import Budget, Counters

SMALL = KiloNerf.Settings(resolution=4, voxels=8, samples=48, batch=64, distortion=0.05, crowding=0.1)
PUBLISHED = replace(SMALL, position_octaves=10, direction_octaves=4, lowest=1, feature=True, activation="relu")


@torch.no_grad()
def lumpy(kind="object", settings=SMALL):
    """Unlike networks that give air, haze and walls. Some voxels are empty, and so are a few whole cells."""
    torch.manual_seed(0)
    occupied = (torch.rand(voxel_grid(SPACES[kind], 32).shape) < 0.6).numpy()
    occupied[:16, 8:16, :8] = False
    student = KiloNerf(SPACES[kind], settings, occupied)
    student.occupancy.occupy(occupied)
    student.initialise()
    student.weights[1:] += 0.1 * torch.randn_like(student.weights[1:])
    student.weights[1:, -5] *= 20 if settings.activation == "relu" else 2
    return student


def queries(student, count=3000):
    return torch.rand(count, 3) * torch.tensor(student.space.extent), random_rays(student.space, count).directions


@pytest.mark.parametrize("settings", [SMALL, PUBLISHED, replace(SMALL, position_octaves=0, direction_octaves=0)])
@pytest.mark.parametrize("threads", [1, 5])
@torch.no_grad()
def test_grouped_evaluation_equals_a_plain_loop_over_cells(settings, threads):
    student = lumpy(settings=settings)
    points, directions = queries(student)
    with using_threads(threads):
        grouped = kilonerf_fused.evaluate(student.networks, points, directions)
    plain = student.cell_by_cell(points, directions)
    assert_alike(grouped[:, 0].exp(), plain[:, 0].exp())
    assert_close(grouped[:, 1:], plain[:, 1:], atol=5e-3, rtol=0)


@torch.no_grad()
def test_changing_one_network_changes_only_its_cell():
    student = lumpy()
    points, directions = queries(student)
    before = student.field(points, directions)
    student.weights[student.networks.numbers[2, 1, 1]] += 0.05
    density, colour = (old != new for old, new in zip(before, student.field(points, directions), strict=True))
    inside = ((points * 4).long() == torch.tensor([2, 1, 1])).all(1)
    assert inside.sum() > 50
    assert torch.equal(density | colour.any(1), inside)


@torch.no_grad()
def test_there_is_nothing_outside_the_occupied_voxels():
    points = torch.tensor([[0.1, 0.3, 0.1], [-0.1, 0.5, 0.5], [0.5, 7, 0.5], [0.5, 0.5, 1e30]])
    density, colour = lumpy().field(points, torch.eye(3)[[0, 1, 2, 2]])
    assert not density.any()
    assert colour.isfinite().all()


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("windowed", [False, True])
@torch.no_grad()
def test_the_fused_kernel_renders_what_the_general_path_does(kind, windowed):
    student, rays = lumpy(kind), random_rays(SPACES[kind], 2501)
    if windowed:
        rays = rays.within(torch.rand(2501), 1 + torch.rand(2501))
    plain = Volume.render_rays(student, rays)
    assert 0.1 < plain.alpha.mean() < 0.99
    for a, b in zip(student.render_rays(rays), plain, strict=True):
        assert_alike(a, b)


@pytest.mark.parametrize(("kind", "settings", "threads"), [("unbounded", SMALL, 3), ("object", PUBLISHED, 1)])
def test_the_kernels_give_the_gradient_that_autograd_does(kind, settings, threads):
    fused, general = lumpy(kind, settings), lumpy(kind, settings)
    for student in (fused, general):  # The general path caps the gradient of an opaque sample only for `hash`.
        student.networks.weights[:, -5] *= 0.2
    batch = Batch(random_rays(SPACES[kind], 1501), torch.rand(1501, 3), torch.rand(1501, 3))
    with using_threads(threads):
        fast = Tuning(fused).backward(batch)
    loss, plain = huber_loss(settings, trace := general.trace(batch.rays), batch)
    (loss + ray_penalties(settings, trace)).backward()
    assert fast.samples == pytest.approx(plain.samples, abs=3)
    assert_alike(fast.colours, plain.colours)
    assert (fused.weights.grad - general.weights.grad).norm() < 0.02 * general.weights.grad.norm()


def test_the_penalty_is_on_the_norms_of_the_layers_that_see_the_direction():
    student = lumpy(settings=replace(PUBLISHED, gloss_penalty=0.5))
    student.occupancy.gaps[:] = 1
    Tuning(student).backward(Batch(random_rays(student.space, 10), torch.rand(10, 3), torch.rand(10, 3)))
    weights = student.weights.detach().clone().requires_grad_()
    *_, shader, heads = weights.split(student.heights, 1)
    norms = sum(part.norm() for part in (shader[:, :-1], shader[:, -1], heads[:, 1:4], heads[:, 4, 1:4]))
    (0.5 * norms * 30 / 2).backward()
    assert_close(student.weights.grad, weights.grad, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def test_distilled_students_have_less_fog_in_free_space_than_ones_trained_from_scratch(loom_run):
    teacher, fog = loom_run.method, []
    few = loom_run.capture.model_copy(update={"train": dict(list(loom_run.capture.train.items())[::8])})
    everywhere = np.ones(voxel_grid(teacher.space, 32).shape, bool)
    for distil_steps in (150, 0):
        torch.manual_seed(0)
        student = KiloNerf(
            teacher.space, replace(SMALL, batch=8192, distil_steps=distil_steps, examples=1024), everywhere
        )
        context = DistillationContext(Source(teacher, few, None), Budget(steps=60), 0, Counters())
        student.initialise()
        student.distil(context)
        context.train(Tuning(student), 1, "Tuning")
        points = queries(student)[0]
        fog.append(float(student.density(points[~teacher.occupancy.holds(points)]).clamp(max=48).mean()))
    assert fog[0] < fog[1] / 2


@pytest.fixture(scope="module")
def baked(loom_run, tmp_path_factory):
    return rayloom.bake(loom_run, tmp_path_factory.mktemp("kilonerf") / "baked", to="kilonerf", steps=60)


def test_a_bake_looks_like_its_teacher_and_the_same_when_opened_again(baked, loom_run):
    facts = rayloom.info(baked.folder)
    assert (facts["form"], facts["tuned_on"]) == ("kilonerf", "photos")
    assert 100 < facts["networks"] < 400
    assert likeness(baked, loom_run) > 20
    assert likeness(rayloom.load(baked.folder), baked) > 60


def test_a_bake_is_a_model_like_any_other(baked, command, tmp_path):
    assert command("eval", baked.folder, "--no-lpips", "--json")[1]["psnr"] > 18
    assert command("edit", baked.folder, "--size", 1, "--out", tmp_path / "edit")[0] == 0
    again = rayloom.bake(baked, tmp_path / "again", to="kilonerf", steps=20, networks=50)
    assert likeness(again, baked) > 18


def test_the_paper_preset_has_the_published_network_and_learns(loom_run, tmp_path):
    brief = {"resolution": 4, "voxels": 8, "samples": 64, "examples": 2048, "distil_steps": 200, "distil_rate": 0.005}
    student = rayloom.bake(loom_run, tmp_path / "paper", to="kilonerf", preset="paper", steps=15, rays=512, **brief)
    assert student.method.facts()["weights_a_network"] == 64 * 32 + 33 * 32 + 33 + 33 * 32 + 60 * 32 + 33 * 3
    assert likeness(student, loom_run) > 14


@pytest.mark.parametrize("change", [{"voxels": 200}, {"resolution": None}, {"resolution": 3}, {"position_octaves": 9}])
def test_settings_that_do_not_fit_the_stored_arrays_are_refused(baked, tmp_path, change):
    path = shutil.copytree(baked.folder, tmp_path / "copy") / "student.json"
    record = json.loads(path.read_bytes())
    path.write_text(json.dumps(record | {"settings": record["settings"] | change}))
    with pytest.raises(rayloom.RayloomError, match="copy"):
        rayloom.load(path.parent)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--resolution 64 --voxels 64", "from 32 to 512"), ("--resolution 4 --no-only-seen --threshold 1e30", "nowhere")],
)
def test_impossible_settings_are_refused_in_a_line(command, loom_run, tmp_path, flags, message):
    code, _, err = command("bake", loom_run.folder, "--to", "kilonerf", "--out", tmp_path / "out", *flags.split())
    assert code == 2
    assert message in err.splitlines()[-1]
    assert not list(tmp_path.iterdir())
