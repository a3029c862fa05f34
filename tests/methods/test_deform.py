"""D-NeRF and Nerfies: the warp, its penalties, and time from the scene's files to the rendered frames."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from rayloom.fields.twists import exponential
from rayloom.geometry.space import transformed
from rayloom.methods.deform import Clock, Deform, robust, strain
from rayloom.methods.steps import Moment
from rayloom.rendering.model import Capture
from rayloom.scenes.puppet import puppet_scene
from rayloom.scenes.raytracer import Material, Sphere, plain, trace
from rayloom.scenes.writers import write_blender
from rayloom.training.metrics import psnr

SMALL = {"batch": 8192, "table_bits": 12, "cells": 24**3, "samples": 48, "warp_width": 32, "warp_depth": 2}
RADIUS = 0.45


def centre(time):
    return (1.2 * (time - 0.5), 0.0, 0.0)


@pytest.fixture(scope="module")
def rolling():
    """A ball that travels more than its own width, seen from a new place at every instant. Time runs from 10 to 12."""
    scene = puppet_scene(48, 30, 4)

    def shot(view):
        ball = Sphere(centre(view.time), RADIUS, Material(plain("#27407a")))
        return replace(view, image=trace(view.camera, [ball]), time=10 + 2 * view.time)

    return rayloom.Scene(*([shot(view) for view in views] for views in (scene.train, scene.test)))


@pytest.fixture(scope="module")
def folder(rolling, tmp_path_factory):
    """In D-NeRF's layout: Blender's, with a time in each frame."""
    write_blender(rolling, path := tmp_path_factory.mktemp("rolling") / "scene")
    return path


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    return rayloom.train(folder, tmp_path_factory.mktemp("deform") / "run", method="deform", steps=300, **SMALL)


def fresh(scene, points=None, **settings):
    torch.manual_seed(0)
    method = Deform(SPACES["object"], Deform.Settings(**SMALL | settings))
    method.set_up(Capture.of(scene, None), points)
    return method


@pytest.mark.parametrize("settings", [{}, {"screw": False}, {"warp_depth": 6}], ids=str)
def test_the_warp_starts_as_the_identity(rolling, settings):
    method, points = fresh(rolling, **settings), torch.rand(30, 3)
    codes = method.codes(torch.arange(30), 30)
    assert_close(method.warp(points, codes), points)
    assert_close(method.warp.jacobians(points, codes), torch.eye(3).expand(30, 3, 3), atol=1e-3, rtol=0)


def test_only_stretching_is_strain_and_its_slope_is_finite_at_rest():
    torch.manual_seed(0)
    turns, rest = exponential(torch.randn(9, 6))[:, :3, :3], torch.eye(3, requires_grad=True)
    assert strain(turns).max() < 1e-10
    assert_close(strain(turns * torch.tensor([2, 1, 0.5])), torch.full((9,), 2 * np.log(2) ** 2))
    assert torch.autograd.grad(robust(strain(rest), 0.03), rest)[0].abs().max() < 1e-5
    assert robust(torch.tensor(1e6), 0.03) == pytest.approx(0.06, rel=1e-3)


def test_the_window_hides_the_highest_octave_at_first_and_never_again(rolling):
    method, points = fresh(rolling), torch.rand(50, 3)
    for progress, shown in [(0, False), (0.9, True), (0.1, True)]:
        method.prepare(Moment(0, progress, np.random.default_rng(0)))
        assert method.warp.encoding(points)[:, -3:].any() == shown


@pytest.mark.parametrize("penalty", ["elastic", "background"])
def test_each_penalty_is_zero_at_rest_and_grows_with_the_warp(rolling, penalty):
    space = SPACES["object"]
    weights = {"elastic": 0, "background": 0, penalty: 1}
    method = fresh(rolling, space.to_world(np.random.default_rng(0).random((99, 3)) * space.extent), **weights)
    rays = random_rays(space, 200)._replace(photos=torch.arange(200) % 30)
    at_rest = method.penalty(method.trace(rays))
    torch.nn.init.normal_(method.warp.network.weights[-1], std=0.1)
    assert method.penalty(method.trace(rays)) > 0.05 > 100 * at_rest


def test_learnt_codes_are_interpolated_between_frames():
    clock = Clock(torch.tensor([1.0, 0.0, 0.5]), 0, learnt=True)
    before = clock(phases := torch.tensor([0.0, 0.25, 1.0]))
    clock.codes.data[:, 0] = torch.tensor([7.0, 1.0, 3.0])
    assert_close((clock(phases) - before)[:, 0], torch.tensor([1.0, 2.0, 7.0]))


def test_it_beats_the_static_model_which_alone_warns(run, folder, tmp_path, caplog):
    rayloom.train(folder, tmp_path / "one", method="deform", steps=1, **SMALL)
    assert "different times" not in caplog.text
    static = rayloom.train(folder, tmp_path / "static", steps=150, batch=8192, table_bits=12)
    assert "`method='deform'`" in caplog.text
    assert rayloom.evaluate(run.folder, lpips=False).psnr > rayloom.evaluate(static, lpips=False).psnr + 4


def test_occupancy_covers_every_instant_and_little_else(run):
    tops = np.array([centre(time) for time in np.linspace(0, 1, 9)]) + np.array([0, 0, 0.9 * RADIUS])
    assert run.method.occupancy.holds(torch.tensor(transformed(run.space.field_from_world, tops)).float()).all()
    assert (run.method.occupancy.gaps == 0).float().mean() < 0.7


def test_render_plays_time_and_shows_views_at_their_own(run, folder, rolling, command, tmp_path):
    def rendered(name, *flags):
        assert command("render", run.folder, "--out", tmp_path / name, "--outputs", "rgb,cameras", *flags)[0] == 0
        frames = json.loads((tmp_path / name / "transforms.json").read_bytes())["frames"]
        pictures = [np.asarray(Image.open(tmp_path / name / frame["file_path"])) for frame in frames]
        return [frame.get("time") for frame in frames], pictures

    times, played = rendered("played", "--cameras", "still", "--frames", 3)
    assert times == [10, 11, 12] and psnr(played[0], played[2]) < 20
    held = rendered("held", "--cameras", "still", "--frames", 2, "--time", 12)[1]
    assert np.array_equal(held[0], held[1]) and np.array_equal(held[0], played[2])
    for name, cameras in [("test", "test"), ("file", folder / "transforms_test.json")]:
        assert rendered(name, "--cameras", cameras)[0] == [view.time for view in rolling.test]
    assert "from 10.0 to 12.0" in command("render", run.folder, "--out", tmp_path / "late", "--time", 13)[2]


def test_meshes_and_bakes_take_an_instant(run, rolling, command, tmp_path):
    flags = "--time", 11.6, "--resolution", 32, "--texture-size", 128, "--json"
    bounds = command("mesh", run.folder, "--out", tmp_path / "ball.ply", *flags)[1]
    assert np.add(bounds["low"], bounds["high"]) / 2 == pytest.approx(centre(0.8), abs=0.2)
    baked = rayloom.bake(run.at(11.6), tmp_path / "baked", seconds=0.1)
    made, then, first = (rayloom.render_view(m, rolling.test[0].camera).rgb for m in (baked, run.at(11.6), run))
    assert psnr(made, then) > psnr(made, first) + 5


def test_without_times_frames_get_codes_in_the_order_of_their_names(rolling, tmp_path):
    frames = [replace(view, name=f"frame_{number}", time=None) for number, view in enumerate(rolling.train)]
    scene = rayloom.Scene(frames[11::-1]).holding_out(5)
    run = rayloom.train(scene, tmp_path, method="deform", steps=20, wild=True, **SMALL)
    assert run.capture.instants("test") == {"frame_0": 0, "frame_3": 3, "frame_8": 8}
    assert rayloom.load(tmp_path).period == (1, 11) and run.method.clock.codes.any()
    assert rayloom.evaluate(run, scene, lpips=False).views == 3


def test_an_exported_test_view_is_placed_at_its_own_frame(rolling, tmp_path, monkeypatch, caplog):
    scene, instants = rayloom.Scene([replace(view, time=None) for view in rolling.train[:12]]).holding_out(5), {}
    run = rayloom.train(scene, tmp_path / "run", method="deform", steps=1, refine_poses=True, **SMALL)
    assert "may make poses worse" in caplog.text

    def note(model, view, _):
        instants[view.name] = model.method.viewing.time
        return view

    monkeypatch.setattr("rayloom.training.alignment.registered", note)
    assert not rayloom.export_poses(run, tmp_path / "scene", scene=scene).has_times
    assert instants == {"train_000": 1, "train_005": 5, "train_010": 10}  # The period begins at frame 1.


def test_a_view_without_a_time_among_others_is_refused(rolling, tmp_path):
    scene = replace(rolling, train=[replace(rolling.train[0], time=None), *rolling.train[1:]])
    with pytest.raises(rayloom.RayloomError, match="train_000 has no time"):
        rayloom.train(scene, tmp_path, method="deform", steps=1)


def test_the_preset_has_the_published_networks(rolling, tmp_path):
    scene = rolling.downscaled(4)
    method = rayloom.train(scene, tmp_path, method="deform", preset="paper", steps=2, batch=2048, samples=16).method
    assert [layer.out_features for layer in method.warp.network[0].layers] == [128] * 6
    assert [layer.out_features for layer in method.canonical.fine.trunk.layers] == [256] * 8
    assert method.warp.network[1].weight.any()
