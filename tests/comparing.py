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


def files_in(folder):
    """The content of each file below `folder`, apart from the store's own bookkeeping."""
    found = (path for path in folder.rglob("*") if path.is_file() and ".rayloom" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}
