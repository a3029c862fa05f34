"""Gaussians as a run: every kind of scene, the faults of real captures, and every command that takes a model."""

import functools
import json
import shutil
import zlib
from dataclasses import replace

import numpy as np
import pytest
from methods.test_poses import degrees_off, shaken
from methods.test_wild import blot, blotted, tinted
from safetensors import numpy as tensor_files
from training.test_ranks import torchrun
from training.test_real_scenes import BALLS, around, cut_out, of_type, retouched, room, shoot

import rayloom
from rayloom import Camera, RayloomError, Scene
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import similarity
from rayloom.methods.splats.gaussians import MEANS, table_of
from rayloom.rendering.surfaces import offsets_of
from rayloom.scenes.masks import MaskImage
from rayloom.training.metrics import ground_truth, psnr
from rayloom.training.splats.loop import corner_of

STEPS = 600


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def train(scene, **options):
        return rayloom.train(scene, tmp_path_factory.mktemp("splats"), method="splats", **{"steps": STEPS} | options)

    return train


@pytest.fixture(scope="module")
def usual(trained):
    return functools.cache(lambda kind: trained(of_type(kind)[0]))


@pytest.fixture(scope="module")
def loom_splats(trained, loom_folder):
    return trained(loom_folder)


def picture(model, camera):
    return rayloom.render_view(model, camera).rgb


def off_the_balls(points):
    return np.min([abs(np.linalg.norm(points - centre, axis=1) - radius) for centre, radius in BALLS], 0)


def decibels(model, scene):
    return np.mean([psnr(picture(model, view.camera), ground_truth(view.pixels())) for view in scene.test])


@pytest.mark.parametrize(("kind", "least"), [("object", 30), ("forward", 28), ("unbounded", 24)])
def test_the_defaults_learn_every_type_of_scene(usual, kind, least):
    assert decibels(rayloom.load(usual(kind).folder), of_type(kind)[0]) > least


def test_outlines_are_clean_and_depth_is_true(usual):
    view = cut_out().test[0]
    frame, alpha = rayloom.render_view(usual("object"), view.camera), view.pixels()[..., 3] / 255
    assert abs(frame.alpha - alpha).mean() < 0.01
    assert (
        np.median(off_the_balls(view.camera.position + offsets_of(frame.depth, view.camera)[alpha == 1])) < 0.07
    )  # Two pixels.


def test_where_no_photo_looked_is_no_void(usual):
    backwards = Camera.centred(look_at((0, -2.6, 0), (0, -9, 0)), 32, 32, 1)
    frame = rayloom.render_view(usual("forward"), backwards)
    assert frame.alpha.min() > 0.9
    assert np.allclose(frame.rgb.mean((0, 1)), 0.45 * 255, atol=25)  # As the walls are.


@pytest.mark.parametrize("lens", [{"distortion": (-0.1,)}, {"projection": "fisheye"}, None])
def test_lenses_and_unequal_sizes_train_as_well_as_one_pinhole(trained, usual, lens):
    mixed = [replace(c, width=48, height=64, cx=24, cy=32) if i % 3 == 2 else c for i, c in enumerate(around())]
    scene = shoot(around(**lens) if lens else mixed, BALLS)
    assert decibels(trained(scene), scene) > decibels(usual("object"), cut_out()) - 1.5


def test_a_room_far_from_the_origin_with_masks_and_uneven_exposure_scores_much_the_same(trained, usual):
    rng, far, mask = np.random.default_rng(0), similarity(1, (-4.2e6, -6e5, -4.7e6)), np.ones((48, 64), bool)
    gains, mask[8:20, 10:24] = np.exp(rng.normal(0, 0.12, (len(room().train), 1))), False

    def spoilt(index, view):
        image = (view.image[..., :3] / 255 * gains[index] / np.exp(np.log(gains).mean())).clip(0, 1)
        return (
            replace(view, image=np.where(mask[..., None], image, (0, 1, 0)), masks=[MaskImage(mask)])
            if index % 2
            else replace(view, image=image)
        )

    scene = retouched(room(), spoilt)
    scene = Scene(
        *([replace(view, camera=view.camera.moved(far)) for view in part] for part in (scene.train, scene.test))
    )
    assert decibels(trained(scene), scene) > decibels(usual("unbounded"), room()) - 1.5


def test_wrong_poses_are_corrected(trained, loom):
    run = trained(shaken(loom, 2, 0.05), refine_poses=True)
    assert degrees_off(rayloom.load(run.folder).capture.train.values(), loom).mean() < 0.7


def test_wild_takes_each_photos_light_and_leaves_out_passers_by(trained, loom):
    scene = replace(loom, train=[blotted(tinted(view, number), number) for number, view in enumerate(loom.train)])
    wild, plain = trained(scene, wild=True), trained(scene)
    assert decibels(wild, loom) > decibels(plain, loom) + 0.4
    clean, shown = (
        ground_truth(tinted(loom.train[3], 3).pixels()),
        picture(wild.under(loom.train[3].name), loom.train[3].camera),
    )
    assert psnr(shown, clean) > psnr(picture(wild, loom.train[3].camera), clean) + 1
    assert (
        psnr(shown[blot(3)], clean[blot(3)]) > psnr(shown[blot(3)], ground_truth(scene.train[3].pixels())[blot(3)]) + 8
    )
    assert rayloom.evaluate(wild, replace(loom, test=[tinted(loom.test[0], 5)]), fit_light=True).psnr > 23


@pytest.mark.parametrize("options", [{}, {"wild": True, "refine_poses": True, "rough_poses": "given"}])
def test_a_stopped_run_ends_as_if_never_stopped(trained, tmp_path, options):
    def stop(run):
        if run.record.tally.steps == 70:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        rayloom.train(room(), tmp_path, method="splats", steps=150, on_step=stop, **options)
    resumed = rayloom.train(room(), tmp_path, resume=True)
    assert resumed.record.field_file == trained(room(), steps=150, **options).record.field_file


def test_a_budget_in_seconds_covers_the_nerf_too_and_can_be_extended(loom, tmp_path, steady_clock):
    counters = rayloom.train(loom, tmp_path, method="splats", seconds=1).record.tally
    assert 0.1 < counters.search_seconds < 0.8 and counters.seconds == pytest.approx(1, abs=0.02)
    assert rayloom.train(loom, tmp_path, seconds=1.2, resume=True).record.tally.steps > counters.steps


def test_they_start_from_any_model_of_the_scene(command, loom, loom_folder, loom_run, tmp_path):
    line = "train", loom_folder, "--steps", 300, "--start-from", loom_run.folder, "--out"
    assert command(*line, tmp_path / "run", "--method", "splats")[0] == 0
    assert decibels(rayloom.load(tmp_path / "run"), loom) > decibels(loom_run, loom) - 1
    assert "--method splats" in command(*line, tmp_path / "hash")[2]
    with pytest.raises(RayloomError, match="other cameras"):
        rayloom.train(room(), tmp_path / "other", method="splats", start_from=loom_run)


def test_they_do_not_start_from_a_crop_of_a_real_scene(usual, tmp_path):
    cropped = rayloom.edit(usual("unbounded"), tmp_path / "cropped", crop=(-2, -2, -2, 2, 2, 2))
    with pytest.raises(RayloomError, match="lacks the surroundings"):
        rayloom.train(of_type("unbounded")[0], tmp_path / "run", method="splats", start_from=cropped)


@pytest.mark.parametrize("crop", [None, (-2, -2, -2, 0, 2, 2)])
def test_any_model_is_baked_into_gaussians_from_photos_or_from_renders(loom, loom_run, tmp_path, crop):
    model = rayloom.edit(loom_run, tmp_path / "edit", crop=crop) if crop else loom_run
    rayloom.bake(model, tmp_path / "baked", to="splats", steps=400)
    camera = loom.test[0].camera
    assert rayloom.info(tmp_path / "baked")["method"] == "splats"
    assert psnr(picture(tmp_path / "baked", camera), picture(model, camera)) > 27


def test_edited_gaussians_look_the_same_from_moved_cameras_and_bake_without_what_was_cropped(loom_splats, tmp_path):
    name, camera = next(iter(loom_splats.capture.test.items()))
    turned = rayloom.edit(loom_splats, tmp_path / "turned", scale=3, turn=70, move=(5, 0, 1))
    for model in (turned, rayloom.bake(turned, tmp_path / "baked")):
        assert psnr(picture(model, turned.capture.test[name]), picture(loom_splats, camera)) > 33
    half = rayloom.bake(
        rayloom.edit(loom_splats, tmp_path / "half", crop=(-2, -2, -2, 0, 2, 2)), tmp_path / "half-baked"
    )
    assert half.space.to_world(table_of(half.method.chunks.numpy())[:, MEANS])[:, 0].max() < 0.01  # They are rounded.
    assert psnr(picture(half, camera), picture(tmp_path / "half", camera)) > 26


def test_gaussians_combine_with_a_field(loom_splats, loom_run, tmp_path):
    left = rayloom.edit(loom_splats, tmp_path / "left", crop=(-2, -2, -2, 0, 2, 2))
    right = rayloom.edit(loom_run, tmp_path / "right", crop=(0, -2, -2, 2, 2, 2))
    camera = next(iter(loom_run.capture.test.values()))
    assert psnr(picture(rayloom.edit([left, right], tmp_path / "both"), camera), picture(loom_run, camera)) > 25


def test_their_mesh_lies_on_the_surface(usual, tmp_path):
    vertices = rayloom.mesh(usual("object"), tmp_path / "balls.glb", resolution=48).vertices
    assert np.median(off_the_balls(vertices)) < 0.03


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bake {run} --to snerg --out {out}", "no field"),
        ("render {run} --no-skip --out {out}", "no rays"),
        ("train {scene} --method splats --start-from {run} --space forward --out {out}", "Leave out --space"),
        ("train {scene} --method splats --haste 2 --out {out}", "no setting"),
        ("train {scene} --method splats --gaussians 67000000 --steps 2 --out {out}", "GB of memory"),
    ],
)
def test_what_gaussians_cannot_do_is_explained(command, loom_splats, loom_folder, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr("rayloom.base.memory.available_bytes", lambda: 8e9)
    code, _, error = command(
        *(word.format(run=loom_splats.folder, scene=loom_folder, out=tmp_path / "out") for word in line.split())
    )
    assert (code, message in error) == (2, True), error
    assert not any(tmp_path.iterdir())


def test_ranks_are_refused_with_the_reason(loom_folder, tmp_path):
    done = torchrun(2, "-m", "rayloom", "train", loom_folder, "--method", "splats", "--out", tmp_path / "run")
    assert done.returncode and "one photo at a time" in done.stderr


@pytest.mark.parametrize("damage", [lambda a: a[:, :-1].copy(), lambda a: a[:0], lambda a: a * np.nan, np.ravel])
def test_a_damaged_run_is_refused(loom_splats, tmp_path, damage):
    folder = shutil.copytree(loom_splats.folder, tmp_path / "run")
    record = json.loads((folder / "run.json").read_text())
    arrays = tensor_files.load_file(folder / record["field_file"])
    content = tensor_files.save(arrays | {"chunks": damage(arrays["chunks"])})
    record["field_file"] = f"field-{zlib.crc32(content):08x}.safetensors"
    (folder / record["field_file"]).write_bytes(content)
    (folder / "run.json").write_text(json.dumps(record))
    with pytest.raises(RayloomError, match="damaged"):
        rayloom.load(folder)


@pytest.mark.parametrize("stride", [1, 2, 3, 8])
def test_passes_in_a_row_take_every_corner_once(stride):
    assert {corner_of(5 + turn, stride) for turn in range(stride**2)} == set(np.ndindex(stride, stride))
