"""How alike two results are."""

import rayloom
from rayloom.training.metrics import psnr


def assert_alike(a, b, tolerance=2e-3):
    """Rounding may move a ReLU, the cutoff or a cell's face past one sample in thousands, so compare in the norm."""
    assert b.norm() > 0
    assert (a - b).norm() <= tolerance * b.norm()


def likeness(model, teacher):
    camera = teacher.capture.test["test_000"]
    return psnr(*(rayloom.render_view(each, camera).rgb for each in (model, teacher)))
