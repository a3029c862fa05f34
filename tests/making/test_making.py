"""`make` and `demo`."""

import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import sys

import av
import numpy as np
import pytest
import trimesh
from comparing import files_in

import rayloom
from rayloom import RayloomError
from rayloom.base.store import output_folder
from rayloom.commands import make as making
from rayloom.exchange.formats import ply
from rayloom.geometry.cameras import look_at
from rayloom.geometry.rigs import frame_along
from rayloom.geometry.space import similarity, transformed
from rayloom.making.budgets import default_seconds
from rayloom.rendering.paths import tour_seconds
from rayloom.scenes.writers import write_blender

SMALL = {"seconds": 0.3, "max_mb": 0.3}
AGAIN = SMALL | {"hold_out": 8}


@pytest.fixture(scope="module", autouse=True)
def few_frames():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(making, "_TOUR_FPS", 1)
        yield


def test_the_demo_runs_as_a_real_program_without_research_and_continues_after_ctrl_c(spawn, loom_run, tmp_path):
    line, done = ("demo", "--size", 32, "--seconds", 2, "--json"), set()
    if sys.platform != "win32":  # There a child cannot be sent Ctrl-C on its own.
        process = spawn(
            *line, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        assert any("training views of" in message for message in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        done = {"scene"}
    process = spawn(*line, cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    out, err = process.communicate()
    assert process.returncode == 0, err
    assert "rayloom.exchange" in err  # The interpreter has listed every import.
    assert "rayloom.research" not in err
    made = json.loads(out)
    assert set(made["seconds"]) == set(made["products"]) - done
    assert err.index("The page is ready") < err.index("Meshing")
    assert rayloom.info(tmp_path / "rayloom-demo" / "baked")["method"] == "splats"
    assert (made["views"], made["psnr"] > 12) == (8, True)
    assert [path.name for path in (tmp_path / "rayloom-demo" / "web").iterdir()] == ["index.html"]


@pytest.fixture
def without_mesh_and_tour(monkeypatch):
    monkeypatch.setattr(making, "STAGES", [stage for stage in making.STAGES if stage.name not in ("mesh", "tour")])


@pytest.mark.usefixtures("steady_clock", "without_mesh_and_tour")
def test_make_repeats_only_what_is_missing_or_has_other_options(command, loom_folder, tmp_path):
    def worked(source=loom_folder, **options):
        return list(rayloom.make(source, tmp_path / "out", **SMALL | options).seconds)

    assert worked() == ["train", "splats", "bake", "export"]
    assert worked(shutil.copytree(loom_folder, tmp_path / loom_folder.name)) == []
    (tmp_path / "out" / "web" / "index.html").unlink()
    assert worked() == ["bake"]
    gaussians = files_in(tmp_path / "out" / "splats")
    assert worked(codec="jpeg") == ["train", "bake"]  # The NeRF has had only its share of the time.
    assert rayloom.info(tmp_path / "out" / "baked")["codec"] == "jpeg"
    assert rayloom.info(tmp_path / "out" / "run")["budget"] == "0.3 s"
    assert files_in(tmp_path / "out" / "splats") == gaussians
    steps = rayloom.info(tmp_path / "out" / "run")["steps"]
    scores = rayloom.evaluate(tmp_path / "out" / "baked", out=tmp_path / "out" / "eval", lpips=False)
    assert worked(seconds=rayloom.info(tmp_path / "out" / "run")["seconds"] + 0.01) == ["train", "bake"]
    assert rayloom.info(tmp_path / "out" / "run")["steps"] > steps
    assert not scores.pictures.exists()  # They were the earlier model's.
    assert worked(to="splats") == ["train", "bake"]
    assert files_in(tmp_path / "out" / "splats") == gaussians

    (tmp_path / loom_folder.name / "train" / "train_000.png").unlink()
    with pytest.raises(RayloomError, match="other input"):
        worked(tmp_path / loom_folder.name)
    code, out, _ = command("make", loom_folder, "--out", tmp_path / "out", "--seconds", 0.3, "--max-mb", 0.3, "--force")
    assert code == 0
    assert "splats.ply" in out
    assert f"Open {tmp_path / 'out' / 'web' / 'index.html'}" in out.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere.mp4 --out {out}", "does not exist"),
        ("{mine}/notes.mp4 --out {out}", "notes.mp4"),
        ("{mine} --out {out}", "too few photos"),
        ("{scene} --out {mine}", "not empty"),
        ("{mine} --out {mine} --force", "the input itself"),
        ("{scene} --out {out} --max-mb -3", "--max-mb"),
        ("{scene} --out {out} --seconds 0", "more than 0"),
        ("{scene} --out {out} --hold-out 1", "--hold-out"),
        ("{scene} --out {out} --to splats --codec png", "is for SNeRG"),
        ("{scene} --out {out} --frames 50", "has poses already"),
        ("{scene} --out {out} --length 0", "--length"),
        ("{scene} --out {out} --background reddish", "--background"),
        ("{scene} --out {out} --first-view nobody", "--first-view takes"),
        ("{mine}/notes.mp4 --out {out} --size 2", "--size is the long side"),
        ("{mine}/notes.mp4 --out {out} --frames 1", "--frames must be"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(command, loom_folder, tmp_path, line, message):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.mp4").write_text("not a video")
    code, out, err = command(
        "make", *(w.format(scene=loom_folder, mine=mine, out=tmp_path / "out") for w in line.split())
    )
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert sorted(tmp_path.rglob("*")) == [mine, mine / "notes.mp4"]


def test_the_default_budget_grows_with_a_large_capture_but_more_slowly_and_not_with_huge_photos():
    def seconds(count, side):
        return default_seconds([rayloom.Camera.centred(np.eye(4), side, side, 1)] * count)

    assert seconds(20, 500) == seconds(140, 1000) < seconds(600, 1000) < 4 * seconds(150, 1000)
    assert seconds(200, 2000) == seconds(200, 4000) < seconds(20_000, 2000) <= 600


@pytest.mark.usefixtures("steady_clock", "without_mesh_and_tour")
def test_the_stages_share_the_budget_and_one_reading_of_the_photos(loom_folder, tmp_path, monkeypatch):
    decoded, pixels = [], rayloom.View.pixels
    monkeypatch.setattr(rayloom.View, "pixels", lambda view: decoded.append(view.name) or pixels(view))
    scene = shutil.copytree(loom_folder, tmp_path / "Grandma's loom" / "images")
    page = rayloom.make(scene, tmp_path / "out", **SMALL).page
    assert len(decoded) == len(set(decoded)) == 32
    nerf, splats = (rayloom.load(tmp_path / "out" / name).record.budget.seconds for name in ("run", "splats"))
    assert nerf + splats == pytest.approx(SMALL["seconds"])
    assert "<title>Grandma&#x27;s loom</title>" in page.read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def first_made(loom, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    write_blender(rayloom.Scene(loom.train[::2]), folder / "scene")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayloom.training.optimising.working_seconds", itertools.count(step=0.005).__next__)
        assert "mesh" in rayloom.make(folder / "scene", folder / "out", **AGAIN).products
        rayloom.make(folder / "scene", folder / "voxels", to="snerg", **AGAIN)
    return folder


@pytest.fixture
def made(first_made, tmp_path):
    """Calls `make` again, on a copy of a finished one and of its scene."""
    shutil.copytree(first_made, tmp_path, dirs_exist_ok=True)
    return lambda **options: rayloom.make(tmp_path / "scene", tmp_path / "out", **AGAIN | options)


def change_the_focal_length(folder):
    listing = folder / "scene" / "transforms_train.json"
    text, count = re.subn(r'("fl_x": \d+\.)\d', lambda found: f"{found[1]}{9 - int(found[0][-1])}", listing.read_text())
    assert count
    listing.write_text(text)


@pytest.mark.parametrize(
    ("meddle", "options", "message"),
    [
        (lambda _: None, {"hold_out": None}, "was trained with `hold_out=8`"),
        (lambda _: None, {"hold_out": 4}, "was trained with `hold_out=8`"),
        (lambda _: None, {"wild": True}, "was trained without `wild=`"),
        (lambda at: shutil.rmtree(at / "out/run"), {"hold_out": 4}, "splats was trained with `hold_out=8`"),
        (lambda at: (at / "out/splats.ply").write_text("cleaned up"), {"upright": True}, "splats.ply has changed"),
        (change_the_focal_length, {}, "the input has changed"),
        (lambda at: (at / "out/mesh.glb").write_text("cleaned up"), {"seconds": 5}, "mesh.glb has changed"),
        (lambda at: (at / "out/web/index.html").write_text("restyled"), {"title": "New"}, "index.html has changed"),
        (lambda at: (at / "out/splats/curve.png").write_text("annotated"), {"seconds": 5}, "curve.png has changed"),
    ],
)
def test_what_would_cost_a_run_or_an_edited_file_is_refused_before_any_work(made, tmp_path, meddle, options, message):
    meddle(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(RayloomError, match=message):
        made(**options)
    assert files_in(tmp_path) == before


def test_an_edited_file_that_is_not_due_is_no_obstacle(made, tmp_path):
    (tmp_path / "out" / "mesh.glb").write_text("cleaned up")
    (tmp_path / "scene" / "notes.txt").write_text("no part of the scene")
    (tmp_path / "out" / "tour.mp4").unlink()
    assert list(made().seconds) == ["tour"]
    assert (tmp_path / "out" / "mesh.glb").read_text() == "cleaned up"


@pytest.mark.parametrize(("name", "stages"), [("run", []), ("splats", ["bake", "export", "mesh", "tour", "score"])])
def test_what_was_made_of_a_run_that_was_trained_on_is_made_again(made, tmp_path, name, stages):
    run = tmp_path / "out" / name
    rayloom.train(tmp_path / "scene", run, steps=rayloom.info(run)["steps"] + 5, resume=True)
    assert list(made().seconds) == stages


def test_the_splat_file_the_mesh_and_the_first_view_are_placed_alike(made, tmp_path):
    def heights(products):
        gaussians = -ply.read(products["export"]).means[:, 1]
        return [trimesh.load(products["mesh"]).bounds[1, 1], gaussians.min(), gaussians.max()]

    before, target = heights(made().products), np.array([0.2, 0, 0.5])
    after = heights(made(upright=True, length=10, first_view=[3, -1, 2, *target]).products)
    scale, shift = np.polyfit(before[1:], after[1:], 1)
    assert scale > 2
    voxel = 10 / 29  # The two meshes come from different grids, of 29 voxels along the subject.
    assert after[0] == pytest.approx(scale * before[0] + shift, abs=voxel)
    scene = re.search(r'id="scene">(.*?)</script>', (tmp_path / "out/web/index.html").read_text(encoding="utf-8"))[1]
    shown = rayloom.load(tmp_path / "out/cropped")
    field_from_run = shown.space.field_from_world @ shown.parts[0].world_from_source
    assert json.loads(scene)["view"]["home"]["target"] == pytest.approx(transformed(field_from_run, target), abs=1e-4)


def test_a_wild_capture_gets_its_page_and_its_splat_file(first_made, steady_clock, tmp_path, monkeypatch):
    monkeypatch.setattr(making, "mesh", interrupt)
    with pytest.raises(KeyboardInterrupt):
        rayloom.make(first_made / "scene", tmp_path, wild=True, **SMALL)
    assert (tmp_path / "web" / "index.html").exists() and (tmp_path / "splats.ply").exists()
    assert all(rayloom.info(tmp_path / name)["settings"]["wild"] for name in ("run", "splats"))


def test_other_frames_do_not_cost_the_poses_that_a_run_was_trained_on(first_made, tmp_path, monkeypatch):
    def pose(_, scene, **options):
        asked.append(options)
        shutil.copytree(first_made / "scene", scene)
        (scene / "transforms.json").write_bytes((scene / "transforms_train.json").read_bytes())

    asked = []
    monkeypatch.setattr(making, "estimate_poses", pose)
    monkeypatch.setattr(making, "bake", interrupt)
    (video := tmp_path / "walk.mp4").touch()
    with pytest.raises(KeyboardInterrupt):
        rayloom.make(video, tmp_path / "out", frames=50, size=640, seconds=0.05)
    with pytest.raises(RayloomError, match="other `frames=` or `size=`"):
        rayloom.make(video, tmp_path / "out", frames=60, size=640, seconds=0.05)
    assert asked == [{"frames": 50, "size": 640, "force": True}]


def test_a_tour_takes_as_long_as_its_path_needs(made, tmp_path):
    def walk(metres):
        poses = [look_at((x, 0, 0), (x, 1, 0)) for x in np.linspace(0, metres, 40)]
        cameras = [rayloom.Camera.centred(pose, 100, 100, 1) for pose in poses]
        return tour_seconds(rayloom.Space.around((0, 0, 0), (1, 1, 1), 5 / cameras[0].fx), cameras)

    assert walk(60) == pytest.approx(2 * walk(30), rel=0.01)
    assert (walk(0.1), walk(1e4)) == (3, 60)
    baked = rayloom.load(tmp_path / "out" / "baked")
    with av.open(tmp_path / "out" / "tour.mp4") as video:
        assert video.duration / 1e6 == pytest.approx(tour_seconds(baked.space, baked.capture.viewpoints), abs=0.6)


def test_a_second_make_is_refused_while_the_first_works(made, tmp_path):
    with output_folder(tmp_path / "out", "make", force=True), pytest.raises(RayloomError, match="Another process"):
        made(codec="jpeg")


def interrupt(*_, **__):
    raise KeyboardInterrupt


def test_a_forced_make_that_was_interrupted_does_not_go_on_with_the_earlier_run(made, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(making, "train", interrupt)
        made(hold_out=None, force=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(making, "mesh", interrupt)
        made(hold_out=None, seconds=0.05)
    assert [rayloom.info(tmp_path / "out" / name)["test_views"] for name in ("run", "splats")] == [0, 0]
    assert not (tmp_path / "out" / "eval").exists()


def test_force_never_replaces_the_input(made, tmp_path):
    before = files_in(tmp_path)
    with pytest.raises(RayloomError, match=r"tour\.mp4 is an input"):
        rayloom.make(tmp_path / "out" / "tour.mp4", tmp_path / "out", force=True)
    assert files_in(tmp_path) == before


def test_a_run_that_force_gave_up_counts_again_once_it_is_put_back(made, tmp_path, monkeypatch):
    run = tmp_path / "out" / "run"
    backup = shutil.copytree(run, tmp_path / "backup")
    monkeypatch.setattr(making, "mesh", interrupt)
    with pytest.raises(KeyboardInterrupt):
        made(seconds=0.05, force=True)
    shutil.rmtree(run)
    backup.rename(run)
    with pytest.raises(RayloomError, match="was trained with `hold_out=8`"):
        made(hold_out=None)


def test_a_stage_whose_file_could_not_take_its_place_is_not_done(made, tmp_path, monkeypatch):
    tour = tmp_path / "out" / "tour.mp4"

    def film(_, path, **__):
        path.write_text("new")
        tour.write_text("saved meanwhile")

    tour.unlink()
    monkeypatch.setattr(making, "render", film)
    with pytest.raises(RayloomError, match=r"kept as .*tour\.new\.mp4"):
        made()
    with pytest.raises(RayloomError, match=r"tour\.mp4 is not a file that Rayloom"):
        made()


def as_the_first_release_left_it(folder, **other_stages):
    out, scene = folder / "out", folder / "scene"
    shutil.rmtree(out)
    (folder / "voxels").rename(out)
    for hidden in list(out.rglob(".rayloom")):
        shutil.rmtree(hidden)
    files = [*sorted(scene.glob("*.json")), *sorted(scene.glob("*/*.png"))]
    source = hashlib.sha256("".join(ascii((path.name, path.stat().st_size)) for path in files).encode())
    stages = {"train": "[0.3, 8]", "mesh": "[None]", "bake": "['png', 0.3, 'scene']", "tour": "[]", "score": "[]"}
    journal = {"format": 1, "source": source.hexdigest()[:16], "stages": stages | other_stages}
    (out / "make.json").write_text(json.dumps(journal))
    return out


def test_a_cropped_page_of_the_first_release_does_not_pass_for_a_whole_one(made, tmp_path, monkeypatch):
    rayloom.edit(tmp_path / "voxels" / "run", tmp_path / "voxels" / "cropped", crop="-1,-1,-1,1,1,1")
    as_the_first_release_left_it(tmp_path, crop="['-1,-1,-1,1,1,1']")
    monkeypatch.setattr(making, "bake", interrupt)
    with pytest.raises(KeyboardInterrupt):
        made()


def test_a_folder_of_the_first_release_goes_on_with_its_run_and_keeps_its_page(made, tmp_path):
    out = as_the_first_release_left_it(tmp_path)
    (out / "web" / "index.html").write_text("restyled")
    run = files_in(out / "run")
    assert made().seconds == {}
    assert list(made(codec="jpeg").seconds) == ["bake", "tour", "score"]
    assert files_in(out / "run") == run
    assert (out / "earlier" / "index.html").read_text() == "restyled"
    assert not list((out / "baked").glob("channel[1-7]*.png"))
    assert "splats" in made(to="splats").seconds
    assert files_in(out / "run") == run


def test_nothing_that_is_made_for_sharing_tells_the_place_on_earth(loom, steady_clock, tmp_path):
    place = np.array([2.5e6, 1.4e6, 5.7e6])
    earth_from_world = np.linalg.inv(similarity(1, place, frame_along(place)))
    views = [view.posed(earth_from_world @ view.camera.world_from_camera) for view in loom.train]
    write_blender(rayloom.Scene(views), tmp_path / "scene")
    products = rayloom.make(tmp_path / "scene", tmp_path / "out", **SMALL).products
    glb = products["mesh"].read_bytes()
    document = json.loads(glb[20 : 20 + int.from_bytes(glb[12:16], "little")])
    [node], positions = document["nodes"], document["accessors"][0]
    assert np.abs([node["translation"], positions["min"], positions["max"]]).max() < 10
    assert np.allclose(node["extras"]["gltf_from_world"][1], (0, 0, 1))  # The local vertical would give the latitude.
    assert abs(ply.read(products["export"]).means).max() < 10
    page = products["bake"].read_text(encoding="utf-8")
    assert np.allclose(json.loads(re.search(r'"axes":(\[.*?\]\])', page)[1])[2], (0, 0, 1), atol=1e-3)
    assert np.abs(json.loads(re.search(r'"target":(\[.*?\])', page)[1])).max() < 10
