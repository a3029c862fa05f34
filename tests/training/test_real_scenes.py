"""Framing and training on generated scenes of every type, and on the faults that real captures have."""

import functools
import math
import sys
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import rayloom
from rayloom import Camera, RayloomError, Scene, View
from rayloom.geometry.cameras import look_at
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import similarity
from rayloom.kernels.pixels import rays_through
from rayloom.methods.hash.method import Hash
from rayloom.scenes import sizing
from rayloom.scenes.framing import frame_scene
from rayloom.scenes.images import resized
from rayloom.scenes.masks import MaskImage
from rayloom.scenes.photos import Photos
from rayloom.training.metrics import ground_truth, psnr

QUICK = {"steps": 200, "batch": 8192, "table_bits": 14}
BALLS = [((0, 0, 0), 0.5), ((0.7, -0.3, -0.2), 0.3), ((-0.5, 0.6, 0.1), 0.25)]
ROOM = ((0, 0, 0), 7)
_WAVES = np.random.default_rng(0).normal(size=(3, 3, 6))


def photograph(camera, balls):
    """Textured spheres, seen from outside or from within, through any lens. RGBA, transparent where there is none."""
    fine = camera.resized(2 * camera.width, 2 * camera.height)
    spots = (np.indices((fine.height, fine.width))[::-1].reshape(2, -1).T + 0.5).astype(np.float32, order="C")
    rays = np.empty((len(spots), 3), np.float32)
    rays_through(pack_lenses([fine]), np.zeros(len(rays), np.int64), spots, rays)
    nearest, rgba = np.full(len(rays), np.inf), np.zeros((len(rays), 4))
    for centre, radius in balls:
        offset = camera.position - centre
        along, outside = rays @ offset, offset @ offset - radius**2
        with np.errstate(invalid="ignore"):
            distance = -along - np.sign(outside) * np.sqrt(along**2 - outside)
        hit = (distance > 0) & (distance < nearest)
        nearest[hit], normals = distance[hit], (offset + distance[hit, None] * rays[hit]) / radius
        waves = np.sin(np.einsum("ni,cik->nck", normals, _WAVES) * (2 + 2 * radius) + radius * np.arange(6))
        rgba[hit] = np.column_stack([0.45 + 0.4 * waves.mean(2), np.ones(len(normals))])
    return resized(
        np.rint(rgba * 255).astype(np.uint8).reshape(fine.height, fine.width, 4), camera.width, camera.height
    )


def around(count=32, distance=2.6, **lens):
    turns, heights = np.arange(count) * 2.4, np.linspace(-0.1, 0.7, count)
    places = distance * np.column_stack(
        [np.cos(turns) * np.cos(heights), np.sin(turns) * np.cos(heights), np.sin(heights)]
    )
    return [replace(Camera.centred(look_at(place, (0, 0, 0)), 64, 48, 1), **lens) for place in places]


def side_by_side(spread=0.3):
    """Exactly parallel, so that their axes never meet."""
    places = [np.array([x, -2.6, z]) for x in np.linspace(-spread, spread, 6) for z in np.linspace(-spread, spread, 4)]
    return [Camera.centred(look_at(place, place + np.array([0, 1, 0])), 96, 72, 1) for place in places]


def shoot(cameras, balls=(*BALLS, ROOM)):
    views = [View(f"{index:02}", camera, photograph(camera, balls)) for index, camera in enumerate(cameras)]
    return Scene([view for index, view in enumerate(views) if index % 8 != 5], views[5::8])


def retouched(scene, change):
    return replace(scene, train=[change(index, view) for index, view in enumerate(scene.train)])


@pytest.fixture(scope="module")
def score(tmp_path_factory):
    def train_and_score(scene, **settings):
        run = rayloom.train(scene, tmp_path_factory.mktemp("run"), **QUICK | settings)
        return rayloom.evaluate(run, scene, lpips=False).psnr, run

    return train_and_score


@functools.cache
def room():
    return shoot(around())


@functools.cache
def cut_out():
    return shoot(around(), BALLS)


@functools.cache
def of_type(kind):
    """A scene, and its space."""
    scene = {"object": cut_out, "forward": lambda: shoot(side_by_side()), "unbounded": room}[kind]()
    space = frame_scene(scene, Photos.load(scene.train)).space
    assert space.kind == kind
    return scene, space


@pytest.fixture(scope="module")
def room_psnr(score):
    return score(room())[0]


@pytest.fixture(scope="module")
def cut_out_psnr(score):
    return score(cut_out())[0]


@pytest.mark.parametrize("seconds", [5, 180])
@pytest.mark.parametrize(
    ("kind", "steps", "least"), [("object", 120, 33), ("forward", 120, 38), ("unbounded", 200, 28)]
)
def test_the_defaults_of_short_and_long_budgets_learn_every_type_of_scene(score, kind, steps, least, seconds):
    scene, space = of_type(kind)
    assert score(scene, steps=steps, **Hash.defaults(space, seconds))[0] > least


@pytest.mark.parametrize("kind", ["object", "forward", "unbounded"])
def test_no_default_jumps_with_the_budget_or_the_size_of_the_photos(kind):
    spaces = [replace(of_type(kind)[1], pixel_size=1 / pixels) for pixels in np.geomspace(30, 3000, 400)]
    by_budget = [Hash.defaults(spaces[300], seconds) for seconds in np.geomspace(0.1, 10_000, 1000)]
    by_size = [Hash.defaults(space, 300) for space in spaces]
    rises = {name: 0.02 * by_budget[-1].get(name, 0) for name in ("variation", "jitter")}  # These begin at 0.
    for before, after in [*pairwise(by_budget), *pairwise(by_size)]:
        powers_of_two = {name: pytest.approx(before[name], rel=1) for name in ("table_bits", "shader_width")}
        near = {name: pytest.approx(value, rel=0.09, abs=rises.get(name)) for name, value in before.items()}
        assert after == near | powers_of_two


def test_an_objects_box_is_tight_wherever_it_stands_and_however_it_is_turned():
    turn = look_at((0, 0, 0), (1, 2, 3))[:3, :3]
    for new_from_world in (np.eye(4), similarity(50, (10, -5, 3), turn)):
        scene = retouched(cut_out(), lambda _, view, m=new_from_world: replace(view, camera=view.camera.moved(m)))
        facts, scale = rayloom.info(scene), np.linalg.norm(new_from_world[:3, 0])
        assert facts["type"] == "object"
        assert facts["up"] == pytest.approx(new_from_world[:3, 2] / scale, abs=0.02)
        assert 1 < min(facts["size"]) / scale <= max(facts["size"]) / scale < 3
        assert np.linalg.norm(facts["centre"] - new_from_world[:3, 3]) / scale < 0.5


def test_a_room_is_unbounded_and_its_depth_is_true_away_from_the_training_cameras(score):
    decibels, run = score(room())
    assert run.space.kind == "unbounded"
    assert decibels > 25
    frame = rayloom.render_view(run, Camera.centred(look_at((2.2, 0.3, 1.2), (0, 0, 0)), 64, 48, 1))
    assert frame.depth[24, 32] == pytest.approx(math.hypot(2.2, 0.3, 1.2) - 0.5, rel=0.05)
    assert frame.depth.min() > 1.2  # No floaters.


@pytest.mark.parametrize("depth_range", [None, (1e-3, 1e3)])
def test_parallel_cameras_are_forward_facing_also_with_placeholder_bounds(score, depth_range):
    scene = retouched(shoot(side_by_side()), lambda _, view: replace(view, depth_range=depth_range))
    decibels, run = score(scene)
    assert run.space.kind == "forward"
    assert 1 < run.space.describe()["near"] < 2.1  # The nearest surface is 2 away.
    assert decibels > 28


@pytest.mark.parametrize("bars", [np.s_[:10], np.s_[:, :20]])
def test_black_bars_do_not_pass_for_a_studio_backdrop(bars):
    def letterbox(_, view):
        image = view.image[..., :3].copy()
        image[bars] = image[::-1, ::-1][bars] = 0
        return replace(view, image=image)

    assert rayloom.info(retouched(room(), letterbox))["type"] == "unbounded"


@pytest.mark.parametrize("lost", [np.s_[:], np.s_[:, 16:], np.s_[:20]])
def test_one_failed_cut_out_cuts_no_hole(score, cut_out_psnr, lost):
    image = cut_out().train[3].image.copy()
    image[lost] = 0
    scene = retouched(cut_out(), lambda index, view: replace(view, image=image) if index == 3 else view)
    assert score(scene)[0] > cut_out_psnr - 2


def test_one_photo_that_was_not_cut_out_leaves_no_floaters(score, cut_out_psnr):
    scene = retouched(cut_out(), lambda index, view: room().train[3] if index == 3 else view)
    assert score(scene)[0] > cut_out_psnr - 2


def test_an_object_that_nears_the_edges_of_tiny_photos_is_still_one(loom):
    assert rayloom.info(loom.downscaled(2))["type"] == "object"


def test_ground_under_a_transparent_sky_is_not_an_object():
    cameras = [camera for camera in around() if 0 < camera.position[2] < 1]
    assert rayloom.info(shoot(cameras, [*BALLS, ((0, 0, -30.5), 30)]))["type"] == "unbounded"


def test_rays_start_in_front_of_what_a_long_walk_passes():
    wall = [((x, 3, z), 1) for x in range(-30, 31) for z in (-0.7, 0.7)]
    cameras = [Camera.centred(look_at((x, 0, 0), (x, 1, 0)), 64, 48, 1) for x in np.linspace(-29, 29, 120)]
    assert rayloom.info(shoot(cameras, [*wall, ((0, 0, 0), 40)]))["near"] < 2


def test_rays_start_in_front_of_what_a_close_up_shows():
    assert rayloom.info(shoot(around(30, 5) + around(3, 1.1)))["near"] < 0.6


def test_masks_that_hide_everything_are_refused(score):
    with pytest.raises(RayloomError, match="no pixel"):
        score(retouched(room(), lambda _, view: replace(view, masks=[MaskImage(np.zeros((48, 64), np.uint8))])))


def test_masking_part_of_a_test_view_does_not_flatter_its_scores(score):
    run, half = score(room(), steps=10)[1], np.zeros((48, 64), np.uint8)
    half[:, :32] = 255
    masked = replace(room(), test=[replace(view, masks=[MaskImage(half)]) for view in room().test])
    whole, part = (rayloom.evaluate(run, scene, lpips=False) for scene in (room(), masked))
    assert part.ssim == pytest.approx(whole.ssim, abs=0.12)
    assert part.psnr == pytest.approx(whole.psnr, abs=1.5)


def test_sparse_points_set_the_bounds():
    points = np.random.default_rng(0).normal(size=(500, 3)) * 0.3 + (0.5, 0, 0)
    facts = rayloom.info(replace(room(), points=points))
    assert "500 sparse points" in facts["reason"]
    assert facts["centre"] == pytest.approx((0.5, 0, 0), abs=0.1)


@pytest.mark.parametrize(
    "cameras", [around(1), [Camera.centred(look_at((5, 6, 7), (i, 0, 0)), 16, 16, 1) for i in range(9)]]
)
def test_cameras_without_parallax_get_advice(cameras, tmp_path):
    with pytest.raises(RayloomError, match=r"no depth\. Walk round"):
        rayloom.train(shoot(cameras), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_blank_photos_are_refused(tmp_path):
    with pytest.raises(RayloomError, match="blank"):
        rayloom.train(shoot(around(), []), tmp_path)


def test_a_scene_millions_of_metres_out_scores_the_same(score, room_psnr):
    far = similarity(1, (-4.2e6, -6e5, -4.7e6))
    views = [[replace(view, camera=view.camera.moved(far)) for view in part] for part in (room().train, room().test)]
    decibels, run = score(Scene(*views))
    assert decibels > room_psnr - 1.5  # By now rounding has parted the two runs, as far as two seeds would be.
    assert score(Scene(*views), steps=20)[0] == pytest.approx(score(room(), steps=20)[0], abs=0.1)
    assert run.space.centre == pytest.approx((4.2e6, 6e5, 4.7e6), abs=3)


@pytest.mark.parametrize("lens", [{"distortion": (-0.1,)}, {"projection": "fisheye"}])
def test_lenses_train_as_well_as_a_pinhole(score, cut_out_psnr, lens):
    assert score(shoot(around(**lens), BALLS))[0] > cut_out_psnr - 1


def test_portrait_and_landscape_views_train_together_and_keep_their_sizes(score, cut_out_psnr):
    cameras = [replace(c, width=48, height=64, cx=24, cy=32) if i % 3 == 2 else c for i, c in enumerate(around())]
    decibels, run = score(shoot(cameras, BALLS))
    assert decibels > cut_out_psnr - 1
    assert {rayloom.render_view(run, camera).rgb.shape for camera in run.capture.test.values()} == {
        (48, 64, 3),
        (64, 48, 3),
    }


def test_a_masked_blot_leaves_no_trace(score, room_psnr):
    mask = np.full((48, 64, 3), 255, np.uint8)
    mask[8:26, 10:30] = 0

    def blot(index, view, masks):
        return (
            replace(view, image=np.where(mask[..., :1], view.image, np.uint8([0, 255, 0, 255])), masks=masks)
            if index % 2
            else view
        )

    masked, unmasked = (score(retouched(room(), functools.partial(blot, masks=m)))[0] for m in ([MaskImage(mask)], []))
    assert masked > room_psnr - 1.5
    assert unmasked < masked - 2


def test_black_under_zero_alpha_leaves_no_dark_shell(score):
    view, run = cut_out().test[0], score(cut_out())[1]
    frame, clear = rayloom.render_view(run, view.camera), view.pixels()[..., 3] == 0
    assert not view.pixels()[clear].any()
    assert frame.alpha[clear].mean() < 0.01
    assert frame.rgb[clear].mean() > 253


@pytest.mark.parametrize("seed", range(5))
def test_every_seed_learns_a_small_subject_on_white(score, seed):
    scene = shoot(around(distance=7), BALLS)
    assert np.mean([view.pixels()[..., 3] for view in scene.train]) / 255 < 0.03
    opaque = retouched(scene, lambda _, view: replace(view, image=ground_truth(view.image)))
    decibels, run = score(opaque, seed=seed, steps=100, batch=4096)
    assert run.space.kind == "object"
    blank = np.mean([psnr(np.full((48, 64, 3), 255, np.uint8), ground_truth(view.image)) for view in scene.test])
    assert decibels > blank + 8


def test_exposure_and_white_balance_are_evened_out(score, room_psnr):
    rng = np.random.default_rng(0)
    gains = np.exp(rng.normal(0, 0.12, (len(room().train), 1)) + rng.normal(0, 0.05, (len(room().train), 3)))
    gains /= np.exp(np.log(gains).mean(0))
    uneven = retouched(room(), lambda i, view: replace(view, image=(view.image[..., :3] / 255 * gains[i]).clip(0, 1)))
    decibels, run = score(uneven)
    assert np.std(np.log(run.method.exposure_gains.gains.numpy() / gains)) < 0.3 * np.std(np.log(gains))
    assert decibels > room_psnr - 1.5  # Processors' rounding alone moves either score by tenths.


def test_a_static_method_warns_of_times(score, caplog):
    score(retouched(cut_out(), lambda index, view: replace(view, time=index / 30)), steps=1)
    assert "different times" in caplog.text


def unread(count, width, height, folder):
    camera = Camera.centred(np.eye(4), width, height, 1)
    return [View(str(index), camera, folder / "never read.jpg") for index in range(count)]


def test_working_size_follows_the_budget_and_the_memory_before_anything_is_read(tmp_path, monkeypatch, caplog):
    views = unread(200, 4000, 3000, tmp_path)
    caplog.set_level("INFO", "rayloom")
    monkeypatch.setattr(sizing, "thread_count", lambda: 2)
    monkeypatch.setattr(sizing, "available_bytes", lambda: 64e9)
    assert sizing.choose_shrink(views, 60) > sizing.choose_shrink(views, 3600) >= 1
    monkeypatch.setattr(sizing, "available_bytes", lambda: 1.5e9)
    assert sizing.photo_bytes(views) / sizing.choose_shrink(views, 3600) ** 2 < 0.8e9
    assert "fit in memory" in caplog.text
    with pytest.raises(RayloomError, match="GB of memory"):
        rayloom.train(Scene(unread(20_000, 4000, 3000, tmp_path)), tmp_path / "run")


def test_the_photos_leave_room_for_the_larger_field_of_a_long_budget(tmp_path, monkeypatch):
    views = unread(200, 1000, 1000, tmp_path)
    monkeypatch.setattr(sizing, "thread_count", lambda: 2)
    monkeypatch.setattr(sizing, "available_bytes", lambda: 1.6e9)
    assert sizing.choose_shrink(views, 60) == sizing.choose_shrink(views, 3600, new_field=False) == 1
    assert sizing.choose_shrink(views, 3600) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_limit_on_the_process_counts_as_the_memory_there_is():
    import resource

    import psutil

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        assert sizing.available_bytes() <= 1.1e9
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
