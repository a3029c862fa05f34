"""Folders that earlier releases wrote keep opening, and keep showing the same picture."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import rayloom
from rayloom.training.metrics import psnr

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("picture", sorted(STORED.glob("*.png")), ids=lambda path: path.stem)
def test_a_stored_folder_renders_as_it_did(picture):
    model, before = rayloom.load(picture.with_suffix("")), np.asarray(Image.open(picture))
    assert before.std() > 20
    assert psnr(rayloom.render_view(model, model.capture.test["test_000"]).rgb, before) > 45


def test_a_run_resumes_that_records_a_setting_which_its_method_now_refuses(tmp_path):
    folder = shutil.copytree(STORED / "run-1-nerf-resumable", tmp_path / "run")
    assert rayloom.info(folder)["settings"]["haste"] == 2
    before = load_file(next(folder.glob("training-*")))["picker.sums"]
    run = rayloom.train(rayloom.demo_scene(size=16, train_views=6, test_views=1), folder, steps=4, resume=True, width=8)
    assert run.record.tally.steps == 4
    assert (run.method.exposure_gains.sums.numpy() > before).all() and before.min() > 0
