"""`bake`, and baked folders as models."""

import json
import math
import shutil

import numpy as np
import pytest
from comparing import files_in
from fog import RADIUS, ball, camera_from
from PIL import Image

import rayloom
from rayloom import RayloomError
from rayloom.baking.snerg.baker import Recipe, bake_snerg
from rayloom.baking.snerg.folder import write_bake
from rayloom.training.metrics import ground_truth, psnr

ENOUGH = 600  # Seconds of tuning. These scenes are through all their passes long before.


def decibels(model, scene):
    return np.mean(
        [psnr(rayloom.render_view(model, view.camera).rgb, ground_truth(view.pixels())) for view in scene.test]
    )


def stored_bytes(model):
    return sum((model.folder / name).stat().st_size for name in model.record.files)


def opened(source, recipe, folder):
    folder.mkdir()
    write_bake(folder, bake_snerg(source, recipe))
    return rayloom.load(folder)


@pytest.fixture(scope="module")
def baked(loom_run, tmp_path_factory):
    return rayloom.bake(loom_run, tmp_path_factory.mktemp("baked"), seconds=ENOUGH)


@pytest.fixture(scope="module")
def untuned(loom_run, tmp_path_factory):
    return rayloom.bake(loom_run, tmp_path_factory.mktemp("untuned"), seconds=0)


def test_a_bake_loses_little_and_tuning_recovers_quality(loom, loom_run, baked, untuned):
    assert decibels(baked, loom) > decibels(loom_run, loom) - 0.5
    assert decibels(baked, loom) > decibels(untuned, loom) + 0.1


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_lossy_codecs_are_smaller_for_little_more_loss(loom, loom_run, baked, tmp_path, codec):
    lossy = rayloom.bake(loom_run, tmp_path, codec=codec, seconds=ENOUGH)
    assert stored_bytes(lossy) < 0.8 * stored_bytes(baked)
    assert decibels(lossy, loom) > decibels(baked, loom) - 0.8


def test_the_page_keeps_to_its_budget_by_a_lower_resolution(loom_run, baked, tmp_path):
    budget = (baked.folder / "index.html").stat().st_size / 3e6
    small = rayloom.bake(loom_run, tmp_path, max_mb=budget, seconds=0)
    assert 0.5 * budget < (tmp_path / "index.html").stat().st_size / 1e6 <= budget
    assert small.record.resolution < baked.record.resolution


def test_fog_keeps_the_opacity_and_colour_that_it_has_on_paper(tmp_path):
    model = opened(ball(density=2, voxels=64), Recipe(seconds=0), tmp_path / "fog")
    frame = rayloom.render_view(model, camera_from((0.6, 0, 0.8), 33))
    assert frame.alpha[16, 16] == pytest.approx(1 - math.exp(-2 * 2 * RADIUS), abs=0.04)
    assert frame.alpha[0, 0] == 0
    assert frame.rgb[16, 16, 1] / 255 == pytest.approx(1 - frame.alpha[16, 16] / 2, abs=0.02)


def test_visibility_culling_hollows_a_solid_and_changes_no_picture(tmp_path):
    source, camera = ball(density=300, voxels=64), camera_from((0.6, 0, 0.8), 40)
    culled, whole = (opened(source, Recipe(seconds=0, visibility=flag), tmp_path / f"{flag}") for flag in (True, False))
    middle = (culled.record.resolution // 2,) * 3
    assert culled.method.blocks.gaps[middle] > 0 == whole.method.blocks.gaps[middle]
    assert culled.record.blocks < 0.7 * whole.record.blocks
    assert psnr(*(rayloom.render_view(model, camera).rgb for model in (culled, whole))) > 35


def test_a_method_without_deferred_shading_is_fitted_to_its_renders(tmp_path):
    source, camera = ball(density=60, voxels=64), camera_from((0.6, 0, 0.8), 40)
    model = opened(source, Recipe(seconds=ENOUGH), tmp_path / "ball")
    assert model.record.tuned_on == "renders"
    assert psnr(rayloom.render_view(model, camera).rgb, rayloom.render_view(source.field, camera).rgb) > 30


def test_an_empty_field_is_refused():
    with pytest.raises(RayloomError, match="nothing to bake"):
        bake_snerg(ball(density=0, voxels=16, size=8), Recipe())


def test_the_sparsity_loss_shrinks_the_bake(loom_folder, tmp_path):
    def size(sparsity):
        run = rayloom.train(loom_folder, tmp_path / f"{sparsity}", steps=150, batch=16384, sparsity=sparsity)
        return stored_bytes(rayloom.bake(run, tmp_path / f"baked {sparsity}", seconds=0))

    assert size(2e-4) < 0.97 * size(0)


def test_a_moved_run_without_photos_bakes_and_so_does_a_bake(loom, loom_run, baked, tmp_path):
    record = json.loads((shutil.copytree(loom_run.folder, tmp_path / "run") / "run.json").read_bytes())
    record["capture"]["scene"] = str(tmp_path / "gone")
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    alone = rayloom.bake(tmp_path / "run", tmp_path / "alone", seconds=ENOUGH)
    again = rayloom.bake(alone, tmp_path / "again", codec="jpeg", scene=loom, seconds=ENOUGH)
    assert (baked.record.tuned_on, alone.record.tuned_on, again.record.tuned_on) == ("photos", "renders", "photos")
    assert min(decibels(alone, loom), decibels(again, loom)) > decibels(loom_run, loom) - 0.8


def test_a_bake_repeats_on_one_thread_whatever_the_test_photos_show(loom_folder, loom_run, tmp_path):
    for path in (shutil.copytree(loom_folder, tmp_path / "scene") / "test").iterdir():
        Image.new("RGBA", (64, 64), "red").save(path)
    first, second = (
        rayloom.bake(loom_run, tmp_path / name, scene=scene, max_mb=0.3, seconds=ENOUGH, threads=1)
        for name, scene in [("a", loom_folder), ("b", tmp_path / "scene")]
    )
    assert first.record.files == second.record.files


def test_commands_take_a_baked_folder_like_a_run(command, loom, loom_run, tmp_path):
    made = command("bake", loom_run.folder, "--out", tmp_path / "a", "--seconds", 0, "--max-mb", 0.5, "--json")[1]
    moved = (tmp_path / "a").rename(tmp_path / "b")
    facts, scores = (command(*line, moved, "--json")[1] for line in (["info"], ["eval", "--no-lpips"]))
    assert (facts["kind"], facts["blocks"], facts["test_views"]) == ("baked", made["blocks"], 4)
    assert scores["psnr"] == pytest.approx(decibels(moved, loom))
    assert command("render", moved, "--cameras", "test", "--outputs", "depth", "--out", tmp_path / "views")[0] == 0
    ours, theirs = (
        np.load(tmp_path / "views" / "test_000.depth.npy"),
        rayloom.render_view(loom_run, loom.test[0].camera),
    )
    assert np.median(abs(ours / np.maximum(theirs.depth, 1e-9) - 1)[theirs.alpha > 0.95]) < 0.01


def test_force_replaces_a_bake_and_keeps_other_files(loom_run, baked, tmp_path):
    folder = shutil.copytree(baked.folder, tmp_path / "baked")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(RayloomError, match="`force=True`"):
        rayloom.bake(loom_run, folder)
    files = rayloom.bake(loom_run, folder, codec="jpeg", max_mb=0.2, seconds=0, force=True).record.files
    assert set(files_in(folder)) == {*files, "bake.json", "index.html", "notes.txt"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(format=2), "newer Rayloom"),
        (lambda record: record.update(blocks=record["blocks"] + 1), "other blocks"),
        (lambda record: record.update(blocks=10**6), "sheets do not fit"),
        (lambda record: record.update(resolution=2000), "gaps do not fit"),
        (lambda record: record.update(resolution=2 * record["resolution"]), "wrong size"),
        (lambda record: record.update(step=0), "step"),
        (lambda record: record.update(gain=math.nan), "gain"),
        (lambda record: record.update(codec="h264"), "Cannot decode"),
        (lambda record: record.update(gaps=["../gaps-0-00000000.png"]), "gaps"),
        (lambda record: record.update(gaps=["gaps-0-00000000.png"]), "Cannot read"),
        (lambda record: record["shader"][1].pop(), "matrices"),
        (lambda record: record["basis"][3].pop(), "matrices"),
    ],
)
def test_a_damaged_record_is_refused_before_a_kernel_sees_it(baked, tmp_path, change, message):
    path = shutil.copytree(baked.folder, tmp_path / "baked") / "bake.json"
    change(record := json.loads(path.read_bytes()))
    path.write_text(json.dumps(record))
    with pytest.raises(RayloomError, match=message):
        rayloom.load(path.parent)


def test_a_truncated_picture_is_named(baked, tmp_path):
    path = shutil.copytree(baked.folder, tmp_path / "baked") / baked.record.channels[2][0]
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(RayloomError, match=f"{path.name} does not match its checksum"):
        rayloom.load(path.parent)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{run} --out {out} --max-mb 0", "--max-mb"),
        ("{run} --out {out} --max-mb nan", "--max-mb"),
        ("{run} --out {out} --seconds -1", "--seconds"),
        ("{run} --out {out} --codec gif", "gif"),
        ("{run} --out {out} --scene nowhere", "nowhere"),
        ("{run} --out {run} --force", "another kind of result"),
        ("{scene} --out {out}", "has no run.json"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, loom_folder, loom_run, tmp_path, line, message):
    places = {"scene": loom_folder, "run": loom_run.folder, "out": tmp_path / "out"}
    code, out, err = command("bake", *(word.format(**places) for word in line.split()))
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
