"""What is made from a cropped model holds nothing of the rest.

Two models differ only in what is cropped away, so the files that are made from them must be the same, byte for byte.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import solids
import torch

import rayloom
from rayloom.scenes.writers import write_blender

CUT = 0.3  # All beyond this x is cropped away.
KEPT, REST = (-1, -1, -1, CUT, 1, 1), (CUT, -9, -9, 9, 9, 9)
CAMERAS = solids.dome(np.zeros(3), 3, 5, size=(32, 24))
SMALL = {
    "snerg": {"seconds": 0.05},
    "plenoctree": {"steps": 8, "resolution": 32, "samples": 32, "batch": 2048},
    "fastnerf": {"steps": 8, "resolution": 32, "samples": 32, "batch": 2048},
    "kilonerf": {"steps": 4, "networks": 8, "samples": 32, "batch": 2048, "distil_steps": 8, "examples": 64},
}


class Marked(rayloom.Method):
    """A red ball. Beyond the cut it bears stripes, and has a veil before it, in a colour that is the secret."""

    @dataclass(frozen=True)
    class Settings(rayloom.Method.Settings):
        secret: float = 0

    def __init__(self, space, settings):
        super().__init__(space, settings)
        self.unused = torch.nn.Parameter(torch.zeros(()))

    def field(self, points, directions):
        x, y, z = torch.tensor(self.space.to_world(points.detach().numpy()), dtype=torch.float32).T
        ball, beyond = x**2 + y**2 + z**2 < 0.5**2, x > CUT + 1e-3
        veil = (abs(x - 0.6) < 0.04) & (y.abs() < 0.5) & (z.abs() < 0.5)
        secret = self.settings.secret * torch.stack([0 * x, 1 + 0 * x, ((20 * y).sin() > 0).float()], 1)
        colour = torch.where(beyond[:, None], secret, solids.RED)
        return (300 * ball + 4 * veil) / self.space.scale + 0 * self.unused, colour


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Both are trained on photos of their own, which show the secret too."""

    def run(secret):
        folder = tmp_path_factory.mktemp("marked")
        photo = np.full((24, 32, 4), (0, 255 * secret, 0, 255), np.uint8)
        photo[:2] = photo[-2:] = photo[:, :2] = photo[:, -2:] = 0
        write_blender(rayloom.Scene.from_arrays([photo] * len(CAMERAS), CAMERAS), folder / "scene")
        return rayloom.train(
            folder / "scene", folder / "run", method=Marked, steps=1, samples=32, cells=4096, secret=secret
        )

    return run(0), run(1)


@pytest.fixture(scope="module")
def crops(runs):
    return [rayloom.edit(run, run.folder.parent / "crop", crop=KEPT) for run in runs]


def products(folder):
    """All files but the records, which name the scene's folder."""
    files = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix not in (".json", "")}
    assert files
    return files


def baked(models, folder, form="snerg"):
    options = SMALL[form] | ({"title": "ball"} if form == "snerg" else {})
    return [rayloom.bake(model, folder / str(n), to=form, threads=1, **options) for n, model in enumerate(models)]


def are_alike(models):
    first, second = (products(model.folder) for model in models)
    return first == second


@pytest.mark.parametrize("form", SMALL)
def test_no_baked_form_holds_what_was_cropped_away(crops, tmp_path, steady_clock, form):
    assert are_alike(baked(crops, tmp_path, form))


def test_a_page_holds_the_secret_until_it_is_removed(runs, tmp_path, steady_clock):
    assert not are_alike(baked(runs, tmp_path / "whole"))
    rests = [rayloom.edit(run, tmp_path / str(n), remove=REST) for n, run in enumerate(runs)]
    assert are_alike(baked(rests, tmp_path / "rest"))


def test_baking_a_cropped_bake_again_does_not_bring_it_back_from_the_photos(crops, tmp_path, steady_clock):
    assert are_alike(baked(baked(crops, tmp_path / "once"), tmp_path / "twice"))


@pytest.mark.parametrize("models", ["runs", "crops"])
def test_no_mesh_holds_what_was_cropped_away(request, tmp_path, models):
    for n, model in enumerate(request.getfixturevalue(models)):
        rayloom.mesh(model, tmp_path / str(n) / "ball.glb", crop=KEPT, resolution=24, threads=1)
    assert products(tmp_path / "0") == products(tmp_path / "1")
