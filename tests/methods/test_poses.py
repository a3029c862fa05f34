"""`--refine-poses`: its gradients, its frame, and what every command does with the refined cameras."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from comparing import assert_alike
from methods.test_fused import SMALL, twins
from scipy.spatial.transform import Rotation
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from benchmarks.rows.refinement import shaken, unposed
from rayloom.base.threads import using_threads
from rayloom.fields.twists import screwed
from rayloom.geometry.alignment import aligning, differences
from rayloom.geometry.cameras import Camera, look_at, same_place
from rayloom.geometry.space import similarity
from rayloom.methods.corrections.poses import Poses
from rayloom.methods.steps import Batch
from rayloom.rendering.samplers import march
from rayloom.scenes.writers import write_blender

PHOTOS = 5
QUICK = {"refine_poses": True, "rough_poses": "during", "batch": 2048, "table_bits": 12, "threads": 1}


def moving_poses(space):
    places = np.random.default_rng(0).normal((0.5, 0.4, -1), 0.2, (PHOTOS, 3))
    poses = Poses([Camera.centred(look_at(place, (0.5, 0.4, 0.3), (0, 1, 0)), 8, 8, 1) for place in places], space)
    poses.rate = 1
    return poses


def rays_of_photos(space, count):
    return random_rays(space, count)._replace(photos=torch.arange(count) % PHOTOS)


def cameras_of(scene):
    return [view.camera for view in scene.train]


def degrees_off(cameras, scene):
    cameras, truth = list(cameras), cameras_of(scene)
    return differences([camera.moved(aligning(cameras, truth)) for camera in cameras], truth)[0]


@pytest.mark.parametrize("kind", SPACES)
def test_tied_points_follow_their_cameras_through_every_region(kind):
    space, (method, _) = SPACES[kind], twins(kind)
    poses, rays = moving_poses(space), rays_of_photos(space, 200)
    samples = march(rays, method.march_grid(), method.field, 0, 4)[0]
    with torch.no_grad():
        poses.moves.normal_()
        slopes = poses.tie(rays, samples, samples.points) - samples.points
        twists = (poses.mixers @ poses.moves[..., None])[rays.photos[samples.ray_indices], :, 0].double()
    places, along = (
        torch.from_numpy(space.from_grid(samples.points.double().numpy())),
        rays.directions[samples.ray_indices],
    )
    motions = screwed(1e-7 * twists, places) - places
    motions -= along * (motions * along).sum(1, keepdim=True)
    assert_alike(
        slopes, torch.from_numpy(space.to_grid((places + motions).numpy()) - space.to_grid(places.numpy())) / 1e-7
    )


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize(("threads", "opening"), [(1, 1), (16, 0.5)])
def test_both_paths_give_cameras_the_same_gradients_under_any_window(kind, threads, opening):
    methods = twins(kind, replace(SMALL, batch=64))
    batch = Batch(rays_of_photos(SPACES[kind], 9001), torch.rand(9001, 3), torch.rand(9001, 3))
    for method in methods:
        method.poses = moving_poses(SPACES[kind])
        method.set_frequency_window(opening)
        with using_threads(threads):
            method.backward(batch)
    fused, general = methods
    for a, b in zip(fused.parameters(), general.parameters(), strict=True):
        assert (a.grad - b.grad).norm() < 0.02 * b.grad.norm()
    assert fused.grid.table.grad[fused.grid.spans[-1]].any() == (opening == 1)


def test_cameras_cannot_move_as_one():
    poses = moving_poses(SPACES["object"])
    before = poses.field_from_camera.clone()
    with torch.no_grad():
        poses.moves[:] = torch.linalg.solve(
            poses.mixers, torch.tensor([0.01, 0.02, 0, 0, 0.03, 0.01]).expand(PHOTOS, 6)
        )
    poses.move()
    assert_close(poses.field_from_camera, before, atol=1e-5, rtol=0)


@pytest.mark.parametrize("in_a_row", [False, True])
def test_frames_are_aligned_in_spite_of_a_stray_camera(loom, in_a_row):
    cameras = cameras_of(loom)
    if in_a_row:
        cameras = [cameras[0].moved(similarity(1, (step, 0, 0))) for step in range(12)]
    truth = similarity(3, (5, -2, 1e5), Rotation.from_rotvec([1, 2, 0.5]).as_matrix())
    goals = [camera.moved(truth) for camera in cameras]
    goals[4] = goals[4].posed(look_at(goals[4].position + 1, (0, 0, 0)))
    assert aligning(cameras, goals) == pytest.approx(truth, abs=1e-4)


@pytest.fixture(scope="module")
def wrong(loom):
    return shaken(loom, 4, 0.1)


@pytest.fixture(scope="module")
def refined(wrong, tmp_path_factory):
    folder = tmp_path_factory.mktemp("refined")
    write_blender(wrong, folder / "scene")
    return rayloom.train(folder / "scene", folder / "run", steps=400, batch=16384, refine_poses=True)


def test_wrong_poses_are_corrected_and_keep_their_frame(loom, wrong, refined):
    cameras = list(rayloom.load(refined.folder).capture.train.values())
    assert degrees_off(cameras_of(wrong), loom).mean() > 3.5
    assert degrees_off(cameras, loom).mean() < 1
    assert aligning(cameras, cameras_of(wrong)) == pytest.approx(np.eye(4), abs=0.03)


def test_eval_aligns_any_frame_and_refines_test_poses_without_touching_the_field(loom, loom_run, refined, command):
    before = {name: tensor.clone() for name, tensor in refined.method.state_dict().items()}
    elsewhere = similarity(7, (1, 2, 3), Rotation.from_rotvec([1, 0, 2]).as_matrix())
    off = shaken(replace(loom, train=loom.test[:2]), 2, 0.05).train
    train, test = (
        [view.posed(elsewhere @ view.camera.world_from_camera) for view in views] for views in (loom.train, off)
    )
    scores, as_given = (
        rayloom.evaluate(refined, rayloom.Scene(train, test), lpips=False, refine_poses=flag) for flag in (None, False)
    )
    true_poses = rayloom.evaluate(loom_run, replace(loom, test=loom.test[:2]), lpips=False, out=refined.folder / "true")
    assert scores.psnr > max(as_given.psnr + 3, true_poses.psnr - 2)
    assert scores.pose_errors.degrees < 1
    assert (scores.test_poses_refined, as_given.test_poses_refined, true_poses.pose_errors) == (True, False, None)
    assert_close(refined.method.state_dict(), before, rtol=0, atol=0)
    assert "test poses refined" in command("eval", refined.folder, "--no-lpips")[1]
    assert rayloom.evaluate(refined, split="train", lpips=False).psnr > scores.psnr - 2
    with pytest.raises(rayloom.RayloomError, match="were trained on"):
        rayloom.evaluate(refined, rayloom.Scene(train, train[:3]))


def test_exported_poses_are_a_scene_that_the_run_knows_as_its_own(refined, loom_run, command, tmp_path):
    assert command("poses", refined.folder, "--out", tmp_path / "scene", "--json")[1]["train_views"] == 32
    scene = rayloom.load_scene(tmp_path / "scene")
    assert len(scene.test) == 4
    assert all(same_place(view.camera, refined.capture.train[view.name]) for view in scene.train)
    assert command("poses", refined.folder, "--out", refined.capture.scene, "--force")[0] == 2
    assert "--refine-poses" in command("poses", loom_run.folder, "--out", tmp_path / "other")[2]


def test_a_moved_edit_is_still_aligned_to_its_photos_and_exports_them(loom, refined, command, tmp_path):
    edited, scene = rayloom.edit(refined, tmp_path / "edit", turn=40, scale=2), replace(loom, test=loom.test[:1])
    before, after = (rayloom.evaluate(model, scene, lpips=False) for model in (refined, edited))
    assert after.test_poses_refined and after.psnr == pytest.approx(before.psnr, abs=1)
    assert command("poses", edited.folder, "--scene", refined.capture.scene, "--out", tmp_path / "scene")[0] == 0
    exported = rayloom.load_scene(tmp_path / "scene").train
    assert all(same_place(view.camera, edited.capture.train[view.name]) for view in exported)


def test_render_says_that_test_poses_are_not_refined(refined, loom_run, tmp_path, caplog):
    for name, run in {"plain": loom_run, "refined": refined}.items():
        rayloom.render(run, tmp_path / name, cameras="test", size=(8, 8))
        assert ("Only the training poses" in caplog.text) == (run is refined)


def test_the_search_takes_from_the_seconds_but_skips_no_part_of_the_schedule(wrong, tmp_path, steady_clock):
    options, seen = QUICK | {"rough_poses": "before"}, []

    def note(run):
        seen.append((run.record.budget.progress(run.record.tally), run.method.poses.rate))

    counters = rayloom.train(wrong, tmp_path, seconds=1, on_step=note, **options).record.tally
    assert counters.search_seconds == 0.5 and counters.seconds == pytest.approx(1, abs=0.01)
    assert seen[0] == (pytest.approx(0.01), 0) and seen[-1][0] == 1 and any(rate for _, rate in seen)
    assert rayloom.train(wrong, tmp_path, seconds=0.5, resume=True).record.tally.steps == counters.steps
    longer = rayloom.train(wrong, tmp_path, seconds=1.1, resume=True).record.tally
    assert longer.steps - counters.steps == pytest.approx(20, abs=2)


def test_a_bake_is_tuned_on_the_photos_from_the_refined_poses(refined, tmp_path):
    baked = rayloom.bake(refined, tmp_path / "baked", scene=refined.capture.scene, seconds=1)
    field, voxels = (rayloom.evaluate(model, split="train", lpips=False).psnr for model in (refined, baked))
    assert voxels > field - 3


@pytest.mark.parametrize("options", [{}, {"method": "nerf", "width": 16, "depth": 2}, {"wild": True}], ids=str)
def test_a_stopped_run_keeps_its_window_and_ends_as_if_never_stopped(wrong, tmp_path, options):
    options = {
        name: value for name, value in QUICK.items() if name != "table_bits" or "method" not in options
    } | options
    camera, pictures = wrong.test[0].camera.downscaled(4), []

    def stop(run):
        if run.record.tally.steps == 9:
            run.method.eval()
            pictures.append(rayloom.render_view(run, camera).rgb)
            raise InterruptedError

    whole = rayloom.train(wrong, tmp_path / "whole", steps=20, **options)
    with pytest.raises(InterruptedError):
        rayloom.train(wrong, tmp_path / "parts", steps=20, on_step=stop, **options)
    assert np.array_equal(rayloom.render_view(rayloom.load(tmp_path / "parts"), camera).rgb, pictures[0])
    parts = rayloom.train(wrong, tmp_path / "parts", resume=True, threads=1)
    assert_close(parts.method.state_dict(), whole.method.state_dict(), rtol=0, atol=0)
    assert differences(list(parts.capture.train.values()), cameras_of(wrong))[0].min() > 0.01


def test_resuming_needs_the_poses_that_the_run_began_with(loom, refined, tmp_path):
    with pytest.raises(rayloom.RayloomError, match="other views"):
        rayloom.train(loom, shutil.copytree(refined.folder, tmp_path / "run"), resume=True, steps=401)


def test_photos_without_poses_are_taken_only_for_refinement(loom, tmp_path):
    scene = unposed(replace(loom, train=loom.train[:4], test=loom.test[:1]))
    with pytest.raises(rayloom.RayloomError, match="`refine_poses=True`"):
        rayloom.train(scene, tmp_path / "plain", steps=20)
    run = rayloom.train(scene, tmp_path / "run", steps=20, **QUICK)
    assert run.space.kind == "forward"
    assert np.ptp([camera.position for camera in run.capture.train.values()], axis=0).min() > 0
    assert rayloom.evaluate(run, scene, lpips=False).pose_errors is None
