"""NeRF-W: lights that leave the shape alone, and a layer that takes what only one photo shows."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from comparing import assert_alike
from methods.test_fused import SMALL, twins
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from rayloom.methods.corrections.appearance import relit
from rayloom.methods.steps import Batch
from rayloom.rendering.frames import camera_rays
from rayloom.rendering.model import Capture
from rayloom.training.metrics import ground_truth, psnr

QUICK = {"steps": 300, "batch": 16384, "table_bits": 14}
TINY = {"steps": 12, "batch": 2048, "wild": True}


def tinted(view, number):
    gains = np.random.default_rng(number).uniform(0.6, 1.3, 3) if number else 1
    return replace(view, image=np.dstack([view.image[..., :3] * gains / 255, view.image[..., 3] / 255]).clip(0, 1))


def blot(number):
    top, left = np.random.default_rng(number).integers(8, 40, 2)
    return np.s_[top : top + 16, left : left + 16]


def blotted(view, number):
    image = view.image.copy()
    image[blot(number)] = np.dstack(
        [255 * np.random.default_rng(number).integers(2, size=(16, 16, 3)), np.full((16, 16), 255)]
    )
    return replace(view, image=image)


@pytest.fixture(scope="module")
def spoilt(loom):
    return replace(loom, train=[blotted(tinted(view, number), number) for number, view in enumerate(loom.train)])


@pytest.fixture(scope="module")
def run(spoilt, tmp_path_factory):
    return rayloom.train(spoilt, tmp_path_factory.mktemp("wild") / "run", wild=True, **QUICK)


def picture(model, view):
    return rayloom.render_view(model, view.camera).rgb


def test_a_light_gives_the_same_on_samples_as_on_their_sum():
    torch.manual_seed(0)
    light, values, weights = torch.randn(1, 3, 8), torch.rand(20, 7), torch.rand(1, 20) / 20
    assert_close(weights @ relit(light, values, torch.ones(20)), relit(light, weights @ values, weights.sum(1)))


def test_both_paths_agree_under_lights(loom):
    fused, general = twins("object", replace(SMALL, wild=True, transients=False))
    codes, photos = 0.2 * torch.randn(32, 3, 8), torch.randint(32, (1001,))
    for method in (fused, general):
        method.set_up(Capture.of(loom, None))
        method.appearance.codes.data[:] = codes
    rays = random_rays(SPACES["object"], 1001)
    batch = Batch(rays._replace(photos=photos), torch.rand(1001, 3), torch.rand(1001, 3))
    assert_alike(fused.learn(batch).colours, general.learn(batch).colours)
    for a, b in zip(fused.parameters(), general.parameters(), strict=True):
        assert_alike(a.grad, b.grad)
    with torch.no_grad():
        assert_alike(*(method.under("train_005").render_rays(rays).rgb for method in (fused, general)))


def test_it_beats_plain_training_on_spoilt_photos(run, spoilt, tmp_path):
    wild, plain = (
        rayloom.evaluate(r, spoilt, lpips=False).psnr for r in (run, rayloom.train(spoilt, tmp_path, **QUICK))
    )
    assert wild > plain + 1


def test_a_light_changes_colour_and_never_depth(run, loom):
    first, other = (rayloom.render_view(run.under(view.name), loom.test[0].camera) for view in loom.train[:4:3])
    assert np.array_equal(first.depth, other.depth) and np.array_equal(first.alpha, other.alpha)
    truth = ground_truth(tinted(loom.test[0], 3).image)
    assert psnr(other.rgb, truth) > psnr(first.rgb, truth) + 2
    assert np.array_equal(picture(rayloom.load(run.folder), loom.test[0]), first.rgb)


def test_a_blend_lies_between_its_lights(run, loom):
    a, b, mixed = (
        picture(rayloom.load(run.folder, light=light), loom.test[0]).astype(float)
        for light in ("train_002.png", "train_003", "train_002:train_003:0.25")
    )
    assert abs(mixed - (0.75 * a + 0.25 * b)).mean() < abs(a - b).mean() / 8


def test_blots_are_uncertain_and_vanish_from_the_scene(run, loom):
    inside, outside, errors = [], [], []
    for number, view in enumerate(loom.train):
        directions = camera_rays(view.camera, run.space.field_from_world).directions
        with torch.no_grad():
            layer = run.method.transients(torch.full((64 * 64,), number), directions)
        maps = torch.cat([layer.opacity, layer.uncertainty], 1).view(64, 64, 2)
        inside.append(maps[blot(number)].mean((0, 1)))
        outside.append(maps.flatten(0, 1).median(0).values)
        difference = picture(run.under(view.name), view) / 255 - ground_truth(tinted(view, number).image) / 255
        errors.append(abs(difference[blot(number)]).mean())
    assert (torch.stack(inside).mean(0) > 2 * torch.stack(outside).mean(0)).all()
    assert np.mean(errors) < 0.12  # A blot is 0.5 from what it hides.


def test_a_light_is_found_from_the_left_half_of_a_view(run, loom):
    scene = replace(loom, test=[tinted(loom.test[0], 3)])
    fitted, unfitted = (rayloom.evaluate(run, scene, lpips=False, fit_light=fit) for fit in (True, False))
    assert fitted.psnr > unfitted.psnr + 1 and "right halves" in fitted.protocol


def test_a_bake_keeps_the_light(run, loom, command, tmp_path):
    assert command("bake", run.folder, "--light", "train_003", "--seconds", 0.2, "--out", tmp_path / "baked")[0] == 0
    baked, chosen, first = (picture(m, loom.test[0]) for m in (tmp_path / "baked", run.under("train_003"), run))
    assert psnr(baked, chosen) > psnr(baked, first) + 2
    assert "only runs" in command("view", tmp_path / "baked", "--light", "mean")[2]
    with pytest.raises(rayloom.RayloomError, match="Bake it first"):
        rayloom.edit(run.under("mean"), tmp_path / "edit")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--light", "dusk"], "No training photo is named 'dusk'"),
        (["--light", "mean:train_001:2"], "from 0 to 1"),
        (["--light", "mean:mean:0.5:0.5"], "from 0 to 1"),
        (["--time", "0"], "does not move"),
    ],
)
def test_a_wrong_request_is_explained(run, command, tmp_path, flags, complaint):
    code, _, message = command("render", run.folder, "--out", tmp_path / "out", *flags)
    assert code == 2 and complaint in message and not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{"refine_poses": True, "rough_poses": "given"}, {"method": "nerf"}], ids=str)
def test_it_combines_with_other_options_and_resumes_exactly(loom_folder, tmp_path, options):
    def stop(run):
        if run.record.tally.steps == 6:
            raise InterruptedError

    whole = rayloom.train(loom_folder, tmp_path / "whole", **TINY, **options)
    with pytest.raises(InterruptedError):
        rayloom.train(loom_folder, tmp_path / "cut", on_step=stop, **TINY, **options)
    assert rayloom.train(loom_folder, tmp_path / "cut", resume=True).record.field_file == whole.record.field_file
    assert whole.method.appearance.codes.any()
