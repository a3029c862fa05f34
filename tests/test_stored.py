"""Folders that earlier releases wrote keep opening, and keep showing the same picture."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rayloom
from rayloom.training.metrics import psnr

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("picture", sorted(STORED.glob("*.png")), ids=lambda path: path.stem)
def test_a_stored_folder_renders_as_it_did(picture):
    model, before = rayloom.load(picture.with_suffix("")), np.asarray(Image.open(picture))
    assert before.std() > 20
    assert psnr(rayloom.render_view(model, model.capture.test["test_000"]).rgb, before) > 45
