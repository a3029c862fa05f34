"""What must hold in every layout, and the layouts that are not COLMAP's."""

import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import (
    WRITERS,
    WRITERS_WITH_LENSES,
    directions,
    tiny_scene,
    with_lens,
    write_colmap,
    write_images,
    write_llff,
    write_nsvf,
    write_srn,
)
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

from rayloom.base.errors import RayloomError
from rayloom.geometry.cameras import Camera
from rayloom.scenes.images import write_png
from rayloom.scenes.masks import MaskImage
from rayloom.scenes.ply import read_points
from rayloom.scenes.readers import is_scene, load_scene
from rayloom.scenes.scene import Scene, View
from rayloom.scenes.writers import write_nerfstudio

quick = settings(derandomize=True, deadline=None, max_examples=40)
every_layout = pytest.mark.parametrize("layout", WRITERS)
IMAGE_FOLDERS = dict.fromkeys(WRITERS, "images") | {"blender": "train", "nsvf": "rgb", "srn": "rgb"}
SCENE = tiny_scene()
FEW = replace(SCENE, train=SCENE.train[:3])
BLOT = np.zeros((48, 64), bool)
BLOT[10:21, 30:45] = True


def assert_same_views(read, written):
    assert [view.name for view in read] == [view.name for view in written]
    for a, b in zip(read, written, strict=True):
        assert_allclose(a.camera.position, b.camera.position, rtol=0, atol=1e-5)
        assert_allclose(directions(a.camera), directions(b.camera), rtol=0, atol=1e-5)
        assert_array_equal(a.pixels(), b.pixels())


def renamed(names):
    return Scene([replace(view, name=name) for view, name in zip(SCENE.train, names, strict=False)])


def edit_json(folder, frame=lambda _: {}, **top):
    path = folder / "transforms.json"
    content = json.loads(path.read_text()) | top
    content["frames"] = [entry | frame(entry) for entry in content["frames"]]
    path.write_text(json.dumps(content))


@every_layout
def test_every_layout_gives_the_same_rays_and_pixels(tmp_path, layout):
    WRITERS[layout](SCENE, tmp_path)
    scene = load_scene(tmp_path)
    assert_same_views(scene.train, SCENE.train)
    assert is_scene(tmp_path) and scene.layout and scene.notes and not scene.test
    assert not scene.train[0].has_mask and scene.train[0].mask() is None
    if layout.startswith(("colmap", "nerfstudio")):
        assert_array_equal(scene.points, SCENE.points)


@pytest.mark.parametrize("layout", WRITERS_WITH_LENSES)
@pytest.mark.parametrize(
    "lens",
    [{"distortion": (-0.1, 0.02, 0, 0, 0.003, -0.002)}, {"projection": "fisheye", "distortion": (0.1, 0.2, 0.3, 0.4)}],
)
def test_lenses_survive_every_layout_that_holds_them(tmp_path, layout, lens):
    scene = with_lens(FEW, cx=30, cy=26, **lens)
    WRITERS[layout](scene, tmp_path)
    assert_same_views(load_scene(tmp_path).train, scene.train)


@every_layout
def test_poses_far_from_the_origin_keep_their_precision(tmp_path, layout):
    shift = np.column_stack([np.eye(4, 3), (4e6, 5e5, 5e6, 1)])
    scene = Scene([replace(view, camera=view.camera.moved(shift)) for view in FEW.train])
    WRITERS[layout](scene, tmp_path)
    assert_same_views(load_scene(tmp_path).train, scene.train)


@every_layout
def test_clutter_byte_order_marks_and_crlf_change_nothing(tmp_path, layout):
    WRITERS[layout](FEW, tmp_path)
    for path in [*tmp_path.rglob("*.txt"), *tmp_path.rglob("*.json")]:
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    for name in (".DS_Store", "._IMG_1.jpg", "Thumbs.db", "notes.txt"):
        (tmp_path / IMAGE_FOLDERS[layout] / name).write_text("clutter")
    assert_same_views(load_scene(tmp_path).train, FEW.train)


@pytest.mark.parametrize("layout", ["blender", "nerfstudio", "colmap-binary", "colmap-text", "llff"])
def test_portrait_and_landscape_views_keep_their_sizes(tmp_path, layout):
    first, second = SCENE.train[:2]
    portrait = Camera.centred(second.camera.world_from_camera, 48, 64, 0.5)
    scene = Scene([first, View(second.name, portrait, np.rot90(second.pixels()))])
    WRITERS[layout](scene, tmp_path)
    assert_same_views(load_scene(tmp_path).train, scene.train)


@pytest.mark.parametrize("layout", [name for name in WRITERS if name != "nsvf"])  # NSVF declares no size.
def test_a_sideways_image_is_turned_by_its_tag_or_refused(tmp_path, layout):
    WRITERS[layout](FEW, tmp_path)
    path, sideways = tmp_path / IMAGE_FOLDERS[layout] / "train_001.png", np.rot90(FEW.train[1].pixels())
    Image.fromarray(sideways).save(path)
    with pytest.raises(RayloomError, match=r"train_001\.png is 48x64.*64x48"):
        load_scene(tmp_path)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(sideways).save(path, exif=exif)
    assert_same_views(load_scene(tmp_path).train, FEW.train)


@pytest.mark.parametrize("layout", [name for name in WRITERS if name != "llff"])
def test_a_missing_image_gives_one_warning_and_the_rest_stay_paired(tmp_path, layout, caplog):
    WRITERS[layout](FEW, tmp_path)
    (tmp_path / IMAGE_FOLDERS[layout] / "train_001.png").unlink()
    assert_same_views(load_scene(tmp_path).train, FEW.train[::2])
    (message,) = caplog.messages
    assert "1 of 3" in message and "train_001" in message


@every_layout
def test_without_images_the_error_says_where_they_belong(tmp_path, layout):
    WRITERS[layout](FEW, tmp_path)
    shutil.rmtree(tmp_path / IMAGE_FOLDERS[layout])
    with pytest.raises(RayloomError, match=rf"{IMAGE_FOLDERS[layout]}[/\\]"):
        load_scene(tmp_path)


@pytest.mark.parametrize("layout", [name for name in WRITERS if name != "nsvf"])
@pytest.mark.parametrize("size", [(33, 25), (32, 24)])
def test_intrinsics_follow_the_real_size_of_smaller_copies(tmp_path, layout, size):
    camera = Camera.centred(FEW.train[0].camera.world_from_camera, 131, 99, 1)
    WRITERS[layout](Scene([View("a", camera, np.zeros((99, 131)))]), tmp_path)
    small = View("a", camera.resized(*size), np.ones(size[::-1]))
    write_images(Scene([small]), tmp_path / f"{IMAGE_FOLDERS[layout]}_4")
    assert load_scene(tmp_path).train[0].camera.width == 131
    assert load_scene(tmp_path, downscale=2).train[0].camera.width == 66
    assert_same_views(load_scene(tmp_path, downscale=4).train, [small])
    shutil.rmtree(tmp_path / IMAGE_FOLDERS[layout])
    write_images(Scene([small.downscaled(2)]), tmp_path / f"{IMAGE_FOLDERS[layout]}_16")
    assert_same_views(load_scene(tmp_path).train, [small])


@every_layout
def test_names_may_have_dots_spaces_and_any_script(tmp_path, layout):
    scene = renamed(["cafe\u0301  1 2", "shot.v2.001", "사진"])
    WRITERS[layout](scene, tmp_path)
    assert_same_views(load_scene(tmp_path).train, scene.train)


def test_loading_needs_no_utf8_locale_and_no_heavy_library(tmp_path):
    write_colmap(renamed(["사진", "café"]), tmp_path)
    script = (
        "import sys; from PIL import Image; limit = Image.MAX_IMAGE_PIXELS\n"
        "from rayloom.scenes.readers import load_scene\n"
        "assert [view.pixels().shape for view in load_scene(sys.argv[1]).train] == [(48, 64, 4)] * 2\n"
        "assert not {'torch', 'numba', 'pycolmap'} & set(sys.modules) and Image.MAX_IMAGE_PIXELS == limit"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | locale, check=True)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    for layout, write in WRITERS.items():
        write(replace(FEW, points=FEW.points[:2]), root / layout)
    return root


SPLINTERS = [b"", b"\0", b"\xff" * 8, b"\n", b" ", b"-", b"nan", b"1e999", b"9" * 30, b"null", b"0", b"/", b"[", b'"']


@pytest.mark.parametrize(
    "file",
    [
        "nerfstudio/transforms.json",
        "nerfstudio/sparse_pc.ply",
        *(f"colmap-binary/sparse/0/{name}.bin" for name in ("cameras", "images", "points3D")),
        *(f"colmap-text/sparse/0/{name}.txt" for name in ("cameras", "images", "points3D")),
        "llff/poses_bounds.npy",
        "nsvf/intrinsics.txt",
        "srn/intrinsics.txt",
        "srn/pose/train_000.txt",
    ],
)
@quick
@given(
    st.integers(0, 10**6), st.sampled_from([0, 1, 8, 10**6, None]), st.sampled_from(SPLINTERS) | st.binary(max_size=8)
)
def test_a_damaged_file_loads_or_is_explained_in_a_line(pristine, file, place, removed, splinter):
    original = (pristine / file).read_bytes()
    start = place % len(original)
    stop = start + (len(splinter) if removed is None else removed)
    (pristine / file).write_bytes(original[:start] + splinter + original[stop:])
    try:
        load_scene(pristine / file.split("/")[0])
    except RayloomError as error:
        assert str(pristine) in str(error) and len(str(error)) < 700
    finally:
        (pristine / file).write_bytes(original)


@pytest.mark.parametrize("prefix", ["./data/scene/", "/gone/for/good/", "C:\\Users\\me\\old name\\", "../scene/"])
def test_paths_that_were_listed_from_elsewhere_are_found(tmp_path, prefix):
    write_nerfstudio(FEW, folder := tmp_path / "data/scene")
    edit_json(folder, lambda frame: {"file_path": prefix + frame["file_path"].replace(".png", ".PNG")})
    assert_same_views(load_scene(folder).train, FEW.train)


def test_full_paths_are_followed(tmp_path):
    write_nerfstudio(FEW, tmp_path / "scene")
    (tmp_path / "scene/images").rename(tmp_path / "images")
    edit_json(tmp_path / "scene", lambda frame: {"file_path": str(tmp_path / frame["file_path"])})
    assert_same_views(load_scene(tmp_path / "scene").train, FEW.train)


def test_ambiguous_paths_are_refused(tmp_path):
    write_nerfstudio(FEW, tmp_path)
    write_images(FEW, tmp_path)
    edit_json(tmp_path, lambda frame: {"file_path": f"old/{frame['file_path']}"})
    with pytest.raises(RayloomError, match=r"Tried .*old.images.train_000\.png.* could be"):
        load_scene(tmp_path)
    sides = iter("abc")
    edit_json(tmp_path, lambda _: {"file_path": f"images/{next(sides)}/train_000.png"})
    (tmp_path / "images").rename(tmp_path / "images_2")
    with pytest.raises(RayloomError, match="could be images/a/"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("lists", "train", "test"),
    [
        ({"train": [0], "val": [1], "test": [2]}, [0], [2]),
        ({"train": [0, 2], "val": [1]}, [0, 2], [1]),
        ({"test": [0]}, [1, 2], [0]),
    ],
)
def test_lists_of_file_names_split_the_frames(tmp_path, lists, train, test):
    write_nerfstudio(FEW, tmp_path)
    edit_json(tmp_path, **{f"{key}_filenames": [f".\\images\\train_00{i}.png" for i in lists[key]] for key in lists})
    scene = load_scene(tmp_path, hold_out=2)
    assert [[int(view.name[-1]) for view in views] for views in (scene.train, scene.test)] == [train, test]
    edit_json(tmp_path, test_filenames=["images/other.png"])
    with pytest.raises(RayloomError, match=r"test_filenames.*other\.png"):
        load_scene(tmp_path)


@pytest.mark.parametrize(
    ("top", "frame", "expected"),
    [
        ({"distortion_params": [1, 2, 3, 4, 5, 6]}, {}, (1, 2, 3, 4, 5, 6)),
        ({"distortion_params": [1, 2, 3, 4, 5, 6]}, {"k1": 7}, (7,)),
        ({"k1": 1, "k2": 2}, {"k1": 0, "k2": None}, (0, 2)),
        ({"camera_model": "FULL_OPENCV", "k4": 4}, {}, (0,) * 8 + (4,)),
        ({"is_fisheye": True, "k3": 3, "k4": 4, "p1": 0, "p2": 0}, {}, (0, 0, 3, 4)),
    ],
)
def test_each_spelling_of_distortion(tmp_path, top, frame, expected):
    write_nerfstudio(FEW, tmp_path)
    edit_json(tmp_path, lambda _: frame, **top)
    assert load_scene(tmp_path).train[0].camera.distortion == expected


def test_json_may_have_comments_and_any_name(tmp_path):
    write_nerfstudio(FEW, tmp_path)
    text = (tmp_path / "transforms.json").read_text().replace("images/", "images//")
    (tmp_path / "mine.json").write_text('// a "remark\n' + text.replace('"frames"', '/* "\n */ "frames"'))
    assert_same_views(load_scene(tmp_path / "mine.json").train, FEW.train)


@pytest.mark.parametrize(
    ("layout", "file", "pixels"),
    [
        ("nerfstudio", "masks/m.jpg", np.dstack([~BLOT] * 3) * 255),
        ("nerfstudio", "masks/m.png", ~BLOT),
        ("instant-ngp", "images/dynamic_mask_train_000.png", BLOT[..., None] * (255, 0, 0)),
        ("colmap-binary", "masks/train_000.png.png", ~BLOT * 255),
        ("colmap-text", "masks/train_000.png", ~BLOT * 255),
    ],
)
def test_masks_of_each_convention_hide_the_blot_at_any_size(tmp_path, layout, file, pixels):
    WRITERS[layout](FEW, tmp_path)
    (tmp_path / "masks").mkdir()
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / file)
    if layout == "nerfstudio":
        edit_json(tmp_path, lambda _: {"mask_path": file})
    view = load_scene(tmp_path).train[0]
    assert view.has_mask
    assert_array_equal(view.mask(), ~BLOT)
    assert_array_equal(view.pixels(), FEW.train[0].pixels())
    assert_array_equal(view.downscaled(4).mask(), ~BLOT.reshape(12, 4, 16, 4).any((1, 3)))


def test_a_mask_of_another_shape_is_named(tmp_path):
    write_png(tmp_path / "m.png", BLOT.T * np.uint8(255))
    with pytest.raises(RayloomError, match=r"m\.png is 48x64.*64x48"):
        replace(FEW.train[0], masks=[MaskImage(tmp_path / "m.png")]).mask()


def test_a_fisheyes_crop_radius_masks_the_corners(tmp_path):
    write_nerfstudio(FEW, tmp_path)
    edit_json(tmp_path, camera_model="OPENCV_FISHEYE", fisheye_crop_radius=20)
    mask = load_scene(tmp_path, downscale=2).train[0].mask()
    assert mask[12, 16] and mask.sum() == pytest.approx(np.pi * 10**2, rel=0.02)


@quick
@given(
    st.sampled_from(["ascii", "binary_little_endian", "binary_big_endian"]),
    st.permutations([("x", "float", "f4"), ("y", "double", "f8"), ("z", "float32", "f4"), ("red", "uchar", "u1")]),
    st.integers(0, 5),
    st.sampled_from(["\n", "\r\n"]),
)
def test_point_clouds_read_in_any_encoding_and_order(tmp_path_factory, encoding, fields, count, newline):
    vertices = np.zeros(count, [(name, (">" if "big" in encoding else "<") + code) for name, _, code in fields])
    points = np.arange(3 * count).reshape(-1, 3) / 4
    vertices["x"], vertices["y"], vertices["z"] = points.T
    lines = ["ply", f"format {encoding} 1.0", "comment made for a test", f"element vertex {count}"]
    lines += [f"property {kind} {name}" for name, kind, _ in fields]
    lines += ["element face 0", "property list uchar int vertex_indices", "end_header"]
    lines += [" ".join(map(str, vertex)) for vertex in vertices if encoding == "ascii"]
    path = tmp_path_factory.getbasetemp() / "points.ply"
    path.write_bytes(newline.join([*lines, ""]).encode() + (b"" if encoding == "ascii" else vertices.tobytes()))
    assert_array_equal(read_points(path), points)


def test_a_missing_point_cloud_is_only_a_warning(tmp_path, caplog):
    write_nerfstudio(FEW, tmp_path)
    (tmp_path / "sparse_pc.ply").unlink()
    assert load_scene(tmp_path).points is None and "sparse_pc.ply" in caplog.text


def test_llff_keeps_its_bounds_and_never_pairs_blindly(tmp_path):
    write_llff(replace(SCENE, train=SCENE.train[:10]), tmp_path, bounds=(0.1, 500))
    scene = load_scene(tmp_path, hold_out=8)
    assert [(view.name, view.depth_range) for view in scene.test] == [(f"train_00{i}", (0.1, 500)) for i in (0, 8)]
    write_images(replace(SCENE, train=SCENE.train[:12]), tmp_path / "images")
    with pytest.raises(RayloomError, match=r"poses_bounds\.npy.*10 poses.*12 images"):
        load_scene(tmp_path)


def test_colmap_is_preferred_to_llff_unless_its_images_are_gone(tmp_path):
    write_llff(FEW, tmp_path)
    write_colmap(FEW, tmp_path)
    copies = renamed(["image000", "image001", "image002"]).downscaled(4)
    write_images(copies, tmp_path / "images_4")
    scene = load_scene(tmp_path, downscale=4)
    assert scene.layout == "COLMAP" and "poses_bounds.npy" in " ".join(scene.notes)
    assert (scene.train[1].name, scene.train[1].image.name) == ("train_001", "image001.png")
    assert load_scene(tmp_path / "poses_bounds.npy").layout == "LLFF"
    shutil.rmtree(tmp_path / "images")
    assert_same_views(load_scene(tmp_path).train, copies.train)


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        (["0_a", "1_a", "2_a"], ["0_a"], ["2_a"]),
        (["0_a", "0_b", "1_a"], ["0_a", "0_b"], ["1_a"]),
        (["0_a", "1_a", "3_a"], ["0_a", "1_a", "3_a"], []),
    ],
)
def test_nsvf_prefixes_split_the_views(tmp_path, names, train, test):
    write_nsvf(renamed(names), tmp_path)
    scene = load_scene(tmp_path)
    assert [scene.layout, *([view.name for view in views] for views in (scene.train, scene.test))] == [
        "NSVF",
        train,
        test,
    ]


def test_srn_views_may_have_their_own_intrinsics(tmp_path):
    write_srn(FEW, tmp_path)
    (tmp_path / "intrinsics").mkdir()
    (tmp_path / "intrinsics/train_001.txt").write_text("50 0 30 0 60 20 0 0 1")
    first, second, _ = (view.camera for view in load_scene(tmp_path).train)
    assert (first.fx, second.fx, second.fy, second.cx, second.cy) == (FEW.train[0].camera.fx, 50, 60, 30, 20)


@pytest.mark.parametrize("layout", ["colmap-binary", "colmap-text", "llff", "blender"])
def test_too_many_images_are_refused_at_once(tmp_path, layout):
    WRITERS[layout](Scene(FEW.train[:1], FEW.train[:1]), tmp_path)
    if layout == "llff":
        np.save(tmp_path / "poses_bounds.npy", np.zeros((20_001, 17), np.float32))
    for path in tmp_path.glob("sparse/0/images.bin"):
        path.write_bytes((20_001).to_bytes(8, "little") + path.read_bytes()[8:] * 20_001)
    for path in tmp_path.glob("sparse/0/images.txt"):
        path.write_text(path.read_text() * 20_001)
    for path in tmp_path.glob("*.json"):  # Each split alone is under the limit.
        path.write_text(json.dumps({"frames": [{"file_path": "a", "transform_matrix": []}] * 10_001}))
    start = time.process_time()
    with pytest.raises(RayloomError, match="limit of 20,000"):
        load_scene(tmp_path)
    assert time.process_time() - start < 5


def test_too_many_frames_are_refused_before_parsing(tmp_path):
    (tmp_path / "transforms.json").write_text('{"frames": [' + '{"file_path": "a"}, ' * 20_001)
    with pytest.raises(RayloomError, match="limit of 20,000"):
        load_scene(tmp_path)


@pytest.mark.skipif("RAYLOOM_DATA" not in os.environ, reason="RAYLOOM_DATA does not name the folder of real scenes")
@pytest.mark.parametrize(
    ("name", "layout", "train", "test", "size"),
    [
        ("lego", "Blender", 100, 25, (800, 800)),
        ("fern", "LLFF", 17, 3, (756, 1008)),
        ("bonsai", "LLFF", 255, 37, (533, 800)),
        ("fox", "transforms.json", 43, 7, (1920, 1080)),
        ("formats/colmap_statue", "COLMAP", 35, 5, (1200, 800)),
    ],
)
def test_real_scenes_load(name, layout, train, test, size):
    scene = load_scene(Path(os.environ["RAYLOOM_DATA"], name), hold_out=8)
    assert (scene.layout, len(scene.train), len(scene.test)) == (layout, train, test)
    assert scene.test[0].pixels().shape[:2] == size
