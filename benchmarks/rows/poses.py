"""Poses from photos and video: how many, how true and how fast, also against pycolmap's stock pipeline."""

import json
import math
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import data, rayloom, row, scratch, timed

STOCK = """
import json, sys, pycolmap
images, work, size = sys.argv[1:]
pycolmap.logging.minloglevel = 2
database, extraction = f"{work}/database.db", {"max_image_size": int(size)}
pycolmap.extract_features(database, images, camera_mode="SINGLE", extraction_options=extraction)
pycolmap.match_exhaustive(database)
model = max(pycolmap.incremental_mapping(database, images, work).values(), key=lambda each: each.num_reg_images())
print(json.dumps({image.name: image.cam_from_world().inverse().matrix().tolist() for image in model.images.values()}))
"""


def poses_in(scene):
    from rayloom import load_scene

    loaded = load_scene(scene)
    return {view.name: view.camera.world_from_camera for view in (*loaded.train, *loaded.test)}


def errors(found, reference):
    """Against the reference, after the similarity that best aligns the camera positions."""
    from scipy.spatial.transform import Rotation

    ours, theirs = (np.array([poses[name][:3] for name in found]) for poses in (found, reference))
    a, b = (poses[..., 3] - poses[..., 3].mean(0) for poses in (ours, theirs))
    a, b = (positions / np.sqrt(np.mean(np.sum(positions**2, axis=1))) for positions in (a, b))
    turn = Rotation.align_vectors(b, a)[0]
    angles = (Rotation.from_matrix(theirs[..., :3]).inv() * turn * Rotation.from_matrix(ours[..., :3])).magnitude()
    return {
        "rotation error, median (°)": round(math.degrees(np.median(angles)), 2),
        "worst (°)": round(math.degrees(angles.max()), 2),
        "position error, median (% of radius)": round(100 * np.median(np.linalg.norm(turn.apply(a) - b, axis=1)), 2),
    }


def posed(name, source, reference=None):
    """The scene's folder, and its line of the table."""
    scene = scratch(f"poses-{name.replace(', ', '-').replace(' ', '-')}")
    run = rayloom("poses", source, "--out", scene)
    report = run.result
    line = {
        "capture": name,
        "registered": f"{report['registered']} of {report['total']}",
        "time (s)": round(run.seconds),
        "memory (GB)": round(run.gigabytes, 1),
    }
    return scene, line | (errors(poses_in(scene), poses_in(data(reference))) if reference else {})


@row("poses-bonsai", needs=["bonsai"])
def bonsai():
    return [posed("bonsai", data("bonsai/images"), "bonsai")[1]]


@row("poses-fox", quick=True, needs=["fox"])
def fox():
    return [posed("fox", data("fox/images"), "fox")[1]]


@row("sfm-fox-stock", needs=["fox"])
def fox_stock():
    """Exhaustive matching, with one shared camera, at the size at which Rayloom finds features."""
    (work := scratch("poses-fox-stock")).mkdir()
    run = timed(sys.executable, "-c", STOCK, data("fox/images"), work, 1067)
    found = {Path(name).stem: pose for name, pose in run.result.items()}
    line = {"capture": "fox, stock pycolmap", "registered": f"{len(found)} of 50", "time (s)": round(run.seconds)}
    return [line | {"memory (GB)": round(run.gigabytes, 1)} | errors(found, poses_in(data("fox")))]


def part_of_bonsai(count):
    """The first photos of the walk, so that the overlap is the same at every count."""
    (photos := scratch("poses-photos")).mkdir()
    for photo in sorted(data("bonsai/images").iterdir())[:count]:
        shutil.copyfile(photo, photos / photo.name)
    return [posed(f"bonsai, {count}", photos, "bonsai")[1]]


for count in 30, 100:
    row(f"sfm-bonsai-{count}", needs=["bonsai"])(partial(part_of_bonsai, count))


@row("poses-castle", quick=True, needs=["castle"])
def castle():
    scene, line = posed("castle", data("castle"))
    lens, (focal, _, half_width) = (
        json.loads((scene / "transforms.json").read_bytes()),
        np.loadtxt(data("castle/K.txt"))[0],
    )
    return [line | {"focal error (%)": round(100 * (lens["fl_x"] / lens["w"] * 2 * half_width / focal - 1), 1)}]


def unreferenced(name, source):
    return [posed(name, data(source))[1]]


for name, title, source in [
    ("poses-lund", "lund", "lund"),
    ("poses-head", "head", "head/images"),
    ("sfm-head-masked", "head, masked", "head"),
    ("sfm-can", "can.mp4", "can.mp4"),
]:
    row(name, needs=[source])(partial(unreferenced, title, source))
