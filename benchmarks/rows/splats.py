"""Gaussians beside `hash`, on captures of few photos."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import WORK, data, rayloom, row, scores_of, scratch, train


def _posed(capture):
    if not (folder := WORK / f"posed-{capture.stem}").exists():
        rayloom("poses", capture, "--out", folder)
    return folder


def _every_tenth(scene):
    """Of a scene in LLFF's layout."""
    (images,), folder = scene.glob("images*"), scratch(f"tenth-of-{scene.name}")
    (folder / images.name).mkdir(parents=True)
    for photo in sorted(images.iterdir())[::10]:
        shutil.copyfile(photo, folder / images.name / photo.name)
    np.save(folder / "poses_bounds.npy", np.load(scene / "poses_bounds.npy")[::10])
    return folder


def beside_hash(label, capture, prepare):
    scene, figures = prepare(data(capture)), {"scene": label}
    for method in ("splats", "hash"):
        scores = scores_of(train(scene, 60, method)[0])
        figures |= {f"`{method}` (dB)": round(scores["psnr"], 2), f"`{method}` SSIM": round(scores["ssim"], 3)}
    return [figures]


for name, label, capture, prepare in [
    ("fox", "fox", "fox", Path),
    ("can", "can.mp4, posed", "can.mp4", _posed),
    ("castle", "castle, posed", "castle", _posed),
    ("bonsai", "every 10th photo of bonsai", "bonsai", _every_tenth),
]:
    row(f"beside-hash-{name}", needs=[capture])(partial(beside_hash, label, capture, prepare))
