"""`estimate_poses` from end to end, on generated photos and clips, with the real pycolmap."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
from capture.test_capture_media import write_clip
from filelock import FileLock
from PIL import Image
from PIL.ExifTags import IFD, Base
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from benchmarks.inputs import SHAPES, camera_at, mottled, photo
from rayloom.base.errors import RayloomError
from rayloom.base.processes import call_in_child
from rayloom.capture import estimate
from rayloom.capture.estimate import estimate_poses
from rayloom.capture.folder import finished_report
from rayloom.geometry.cameras import Camera, look_at
from rayloom.scenes.raytracer import Material, trace
from rayloom.scenes.readers import load_scene


def symmetric_photo(camera):
    paint = Material(lambda points: mottled(np.where(points[0] < 0, points * [[-1], [-1], [1]], points)))
    return Image.fromarray(trace(camera, [replace(shape, material=paint) for shape in SHAPES[:2]])).convert("RGB")


RING = [camera_at(15 * step, 35 + 8 * np.sin(step)) for step in range(24)]


def save_photos(folder, pictures):
    folder.mkdir(parents=True)
    for index, picture in enumerate(pictures):
        picture.save(folder / f"{index:02d}.png")
    return folder


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def cameras_in(scene):
    return {view.name: view.camera for view in load_scene(scene).train}


def turns_from_truth(found, true):
    """For each camera, the rotation from the true world to the found one. They should agree, and keep +z."""
    return Rotation.from_matrix(
        [a.world_from_camera[:3, :3] @ b.world_from_camera[:3, :3].T for a, b in zip(found, true, strict=True)]
    )


def assert_true_and_upright(found, true, degrees=1):
    turns = turns_from_truth(found, true)
    assert np.degrees((turns * turns.mean().inv()).magnitude()).max() < degrees
    assert np.degrees(np.arccos(turns.mean().apply([0, 0, 1])[2])) < 5
    assert all(a.fx == pytest.approx(b.fx, rel=0.04) for a, b in zip(found, true, strict=True))


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """A walk round the subject with two cameras, named out of order, with all that a phone's album holds."""
    root = tmp_path_factory.mktemp("album")
    photos, truth = root / "photos", {}
    (photos / "둘째 날").mkdir(parents=True)
    for index, camera in enumerate(RING):
        name, tags = f"IMG.{index * 7 % 24:02d}", Image.Exif()
        tags[Base.Model] = "Phone"
        tags.get_ifd(IFD.GPSInfo)[1] = "N"
        tags.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = 31
        picture, truth[name] = photo(camera), camera
        if index % 3 == 0:
            tags[Base.Orientation] = 6
            picture = picture.transpose(Image.Transpose.ROTATE_90)
        picture.save(photos / f"{name}.{'HEIC' if index % 4 == 1 else 'JPG'}", exif=tags.tobytes(), quality=92)
    for index in range(4):
        truth[f"zoom{index}"] = camera_at(20 * index + 7, 50, size=(200, 280), focal=300)
        photo(truth[f"zoom{index}"]).save(photos / "둘째 날" / f"zoom{index}.png")
    Image.new("RGB", (256, 192), "grey").save(photos / "wall.jpg")
    for clutter in ".DS_Store", "._IMG.01.JPG", "Thumbs.db", "notes.txt", "IMG.01.MOV":
        (photos / clutter).write_bytes(b"\0clutter")
    before = contents(photos)
    return photos, root / "scene", estimate_poses(photos, root / "scene"), truth, before


def test_every_photo_of_an_album_gets_its_true_pose_upright(album):
    _, scene, _, truth, _ = album
    found = cameras_in(scene)
    assert found.keys() == truth.keys()
    assert_true_and_upright([found[name] for name in truth], truth.values())


def test_the_subject_is_at_the_origin_and_the_floor_is_level(album):
    scene = load_scene(album[1])
    for view in scene.train:
        assert np.linalg.norm(view.camera.position + 4 * view.camera.forward) < 0.1
    floor = scene.points[np.linalg.norm(scene.points[:, :2], axis=1) > 2]
    assert np.median(abs(floor[:, 2] + 0.4 * 4 / 3)) < 0.05


def test_originals_are_unchanged_and_copies_are_upright_without_tags(album):
    photos, scene, _, truth, before = album
    assert contents(photos) == before
    for copy in (scene / "images").iterdir():
        with Image.open(copy) as picture:
            assert not picture.getexif() and b"Phone" not in copy.read_bytes()
            assert abs(np.asarray(picture, int) - np.asarray(photo(truth[copy.stem]))).mean() < 4


def test_the_report_names_what_was_left_out_and_why(album):
    _, scene, report, _, _ = album
    assert (report.registered, report.total, report.degrees_around) == (28, 29, 360)
    assert report.elevations == pytest.approx((27, 50), abs=3)
    assert 0 < report.reprojection_error < 0.5
    assert "Left out (too little texture): wall.jpg." in str(report)
    assert finished_report(scene) == report
    assert json.loads((scene / "capture.json").read_bytes()) == json.loads(json.dumps(asdict(report)))
    assert names_in(scene) == [".rayloom", "capture.json", "capture.png", "images", "points.ply", "transforms.json"]


def test_nerfstudio_finds_each_lens_in_its_frame(album):
    transforms = json.loads((album[1] / "transforms.json").read_bytes())
    assert transforms.keys() == {"camera_model", "up", "ply_file_path", "frames"}  # A lens here would hide the frames'.
    assert all(frame.keys() >= {"w", "h", "fl_x", "fl_y", "cx", "cy", "k1"} for frame in transforms["frames"])


def test_a_scene_is_replaced_only_by_force_and_only_by_a_success(album, tmp_path):
    scene = Path(shutil.copytree(album[1], tmp_path / "scene"))
    (scene / "images" / "mine.txt").write_text("keep")
    before, blank = contents(scene), save_photos(tmp_path / "blank", [Image.new("RGB", (64, 48))] * 3)
    with pytest.raises(RayloomError, match="`force=True`"):
        estimate_poses(blank, scene)
    with pytest.raises(RayloomError, match="0 of 3"):
        estimate_poses(blank, scene, force=True)
    assert contents(scene).items() >= {k: v for k, v in before.items() if k.parts[0] != ".rayloom"}.items()
    assert (scene / "failed-capture.png").is_file()
    estimate_poses(save_photos(tmp_path / "few", map(photo, RING[:5])), scene, force=True)
    assert names_in(scene / "images") == ["00.jpg", "01.jpg", "02.jpg", "03.jpg", "04.jpg", "mine.txt"]
    assert not list(scene.glob("failed-*"))


def test_the_command_poses_a_portrait_hdr_clip_upright_at_normal_brightness(command, tmp_path):
    """Without aligned observations, this walk bends by a degree."""
    cameras = [camera_at(190 + 8 * step, 35 + 6 * np.sin(step / 2), size=(192, 256)) for step in range(14)]
    write_clip(tmp_path / "walk.mov", [np.asarray(photo(camera)) for camera in cameras], rotation=-90, transfer="hlg")
    report = command("poses", tmp_path / "walk.mov", "--out", tmp_path / "scene", "--json")[1]
    views = load_scene(tmp_path / "scene").train
    assert report["registered"] == report["total"] >= 12
    true = [cameras[int(view.name.removeprefix("frame_"))] for view in views]
    assert_true_and_upright([view.camera for view in views], true, degrees=0.7)
    assert np.asarray(Image.open(views[0].image)).mean() == pytest.approx(np.mean(photo(true[0])), rel=0.05)
    assert any("go all round" in advice for advice in report["advice"])


def test_it_tries_harder_when_untagged_photos_of_one_size_come_from_two_lenses(tmp_path):
    cameras = [*RING[:8], *(camera_at(25 + 25 * step, 45, focal=380) for step in range(3))]
    estimate_poses(save_photos(tmp_path / "photos", map(photo, cameras)), tmp_path / "scene")
    assert_true_and_upright(list(cameras_in(tmp_path / "scene").values()), cameras)


def test_a_subject_that_looks_the_same_from_both_sides_does_not_fold_the_walk(tmp_path):
    estimate_poses(save_photos(tmp_path / "photos", [symmetric_photo(camera) for camera in RING]), tmp_path / "scene")
    assert_true_and_upright(list(cameras_in(tmp_path / "scene").values()), RING)


def test_a_long_walk_is_sketched_first_and_its_false_links_never_fold_it(tmp_path):
    cameras = [camera_at(360 / 42 * step, 35) for step in range(42)]
    estimate_poses(save_photos(tmp_path / "photos", map(symmetric_photo, cameras)), tmp_path / "scene")
    assert_true_and_upright(list(cameras_in(tmp_path / "scene").values()), cameras)


def test_a_misplaced_camera_is_noticed_by_its_matches():
    assert call_in_child("capture_in_child:misplaced_after_turning", {"image": 4, "degrees": 0}) == []
    assert call_in_child("capture_in_child:misplaced_after_turning", {"image": 4, "degrees": 10}) == [4]


def test_matrix_products_find_the_matches_that_colmap_finds():
    ours, colmaps = call_in_child("capture_in_child:matches_both_ways", {})
    assert len(ours) > 100 and sorted(ours) == sorted(colmaps)


def turned_on_the_spot():
    poses = [look_at((0, -3, 1.5), (x, 0, 0.3 + x / 9)) for x in np.linspace(-2, 2, 10)]
    return [photo(Camera.centred(pose, 256, 192, 1.0)) for pose in poses]


def unrelated():
    noises = gaussian_filter(np.random.default_rng(1).normal(size=(10, 192, 256)), (0, 1.5, 1.5))
    return [Image.fromarray((128 + 250 * noise).clip(0, 255).astype(np.uint8)) for noise in noises]


@pytest.mark.parametrize(
    ("pictures", "advice"),
    [
        (lambda: [Image.new("RGB", (256, 192), (20 * shade,) * 3) for shade in range(10)], "Too little texture"),
        (unrelated, "Too little overlap"),
        (turned_on_the_spot, "turned on the spot"),
        (lambda: [photo(RING[0])] * 10, "stood still"),
    ],
    ids=["featureless", "unrelated", "turned", "still"],
)
def test_a_hopeless_capture_gets_its_count_and_advice_and_only_a_report(tmp_path, pictures, advice):
    with pytest.raises(RayloomError, match=f"photos: only 0 of 10 images .*{advice}"):
        estimate_poses(save_photos(tmp_path / "photos", pictures()), tmp_path / "scene")
    assert names_in(tmp_path / "scene") == [".rayloom", "capture.json", "capture.png"]
    report = json.loads((tmp_path / "scene/capture.json").read_bytes())
    assert advice in report["failure"] and len(report["images"]) == 10 and finished_report(tmp_path / "scene") is None


def test_an_interrupted_run_continues_without_repeating_finished_stages(tmp_path, monkeypatch):
    photos, scene, stages = save_photos(tmp_path / "photos", map(photo, RING[:6])), tmp_path / "scene", []
    real_bar = estimate.progress_bar

    def interrupt_mapping(title):
        if title == "Placing cameras":
            raise KeyboardInterrupt
        return real_bar(title)

    monkeypatch.setattr(estimate, "progress_bar", interrupt_mapping)
    with pytest.raises(KeyboardInterrupt):
        estimate_poses(photos, scene)
    assert finished_report(scene) is None

    monkeypatch.setattr(estimate, "progress_bar", lambda title: stages.append(title) or real_bar(title))
    monkeypatch.setattr(estimate, "copy_photos", None)
    with FileLock(scene / ".rayloom" / "lock"), pytest.raises(RayloomError, match="Another process"):
        estimate_poses(photos, scene)
    assert estimate_poses(photos, scene).registered == 6
    assert set(stages) <= {"Placing cameras"}


def test_torch_and_pycolmap_never_meet_and_nothing_is_printed(tmp_path):
    """Every interpreter that starts gets an import hook which notes who loads what."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def note(event, details):\n"
        "    if event == 'import' and details[0] in ('torch', 'numba', 'pycolmap'):\n"
        "        open(f'{details[0]}-{os.getpid()}.loaded', 'w').close()\n"
        "sys.addaudithook(note)\n"
    )
    save_photos(tmp_path / "photos", map(photo, RING[:5]))
    script = "import rayloom, torch; rayloom.estimate_poses('photos', 'scene')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
    torch, numba, pycolmap = (
        {file.stem.split("-")[1] for file in tmp_path.glob(f"{name}-*.loaded")}
        for name in ("torch", "numba", "pycolmap")
    )
    assert torch and pycolmap and not pycolmap & (torch | numba)


@pytest.mark.parametrize(
    ("source", "out", "settings", "message"),
    [
        ("absent", "scene", {}, "no folder or file .*absent"),
        ("one", "scene", {}, "too few photos: 1"),
        ("one/00.png", "scene", {}, "only 1 frame"),
        ("clips", "scene", {}, r"name the file: .*walk\.mp4"),
        ("clips/walk.mp4", "scene", {}, r"Cannot read .*walk\.mp4 as a video"),
        ("broken", "scene", {}, r"Cannot read .*cut\.jpg"),
        ("old/images", "old", {"force": True}, "could replace the originals"),
        ("old", "old", {"force": True}, "could replace the originals"),
        ("old", "one/00.png", {"force": True}, "is a file"),
        ("old", "one/00.png/scene", {}, "Cannot write"),
        ("old", "scene", {"size": 2}, "`size=`"),
        ("old", "scene", {"frames": 50}, "`frames=` is for a video"),
        ("clips/walk.mp4", "scene", {"frames": 0}, "`frames=` must be"),
    ],
)
def test_bad_input_is_explained_and_changes_nothing(tmp_path, source, out, settings, message):
    for name, count in ("one", 1), ("clips", 0), ("broken", 3), ("old/images", 3):
        save_photos(tmp_path / name, [photo(RING[0])] * count)
    (tmp_path / "clips" / "walk.mp4").write_bytes(b"\0\0\0\x20ftypisom" + bytes(100))
    photo(RING[0]).save(cut := tmp_path / "broken" / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:3000])
    before = contents(tmp_path)
    with pytest.raises(RayloomError, match=message) as caught:
        estimate_poses(tmp_path / source, tmp_path / out, **settings)
    assert "\n" not in str(caught.value)
    assert contents(tmp_path) == before and not (tmp_path / "scene").exists()
