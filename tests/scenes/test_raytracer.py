"""The ray tracer against scenes whose answers are known on paper, and the demo scene's promises."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pytest import approx

from rayloom.base.errors import RayloomError
from rayloom.base.threads import using_threads
from rayloom.geometry.cameras import Camera, look_at
from rayloom.scenes import raytracer
from rayloom.scenes.demo import demo_scene
from rayloom.scenes.raytracer import Block, Lamp, Material, Rod, Sphere, illuminate, plain, trace, z_depth

GREY, RED, BLUE = (Material(plain(code)) for code in ("#808080", "#c83214", "#1432c8"))
BALL = Sphere((0, 0, 0), 1, RED)
FLOOR = Rod((0, 0, -0.1), (0, 0, 0), 2, GREY)
FOCAL = 100


def camera_at(position, size=65):
    return Camera(look_at(position, (0, 0, 0)), size, size, FOCAL, FOCAL, size / 2, size / 2)


def pixel_of(camera, point):
    x, y, z, _ = np.linalg.inv(camera.world_from_camera) @ (*point, 1)
    return int(camera.fy * y / z + camera.cy), int(camera.fx * x / z + camera.cx)


def test_a_sphere_covers_the_disc_of_its_tangent_cone():
    alpha = trace(camera_at((0, -4, 0)), [BALL])[..., 3] / 255
    assert alpha.sum() == approx(math.pi * FOCAL**2 / (4**2 - 1), rel=0.003)


def test_depth_is_z_and_puts_every_hit_on_the_sphere():
    depth = z_depth(camera_at((2, -2, 2 * math.sqrt(2))), [BALL])
    rows, columns = np.nonzero(np.isfinite(depth))
    z = depth[rows, columns]
    assert_allclose(np.linalg.norm([(columns - 32) / FOCAL * z, (rows - 32) / FOCAL * z, z - 4], axis=0), 1, atol=1e-5)
    assert depth[32, 32] == approx(3)
    assert depth[0, 0] == np.inf


def test_a_shape_appears_where_unequal_intrinsics_project_it():
    camera = Camera(np.eye(4), 80, 50, 120, 90, 30, 28)
    alpha = trace(camera, [Sphere((1, -0.5, 5), 0.2, RED)])[..., 3]
    centroid = [np.average(axis + 0.5, weights=alpha) for axis in np.indices(alpha.shape)]
    assert centroid == approx([28 - 90 * 0.5 / 5, 30 + 120 / 5], abs=0.1)


def test_edges_are_partly_transparent_and_keep_their_colour():
    picture = trace(camera_at((0, -4, 0)), [BALL])
    alpha = picture[..., 3]
    assert picture.dtype == np.uint8
    assert set(np.unique(alpha)) == {0, 64, 128, 191, 255}
    assert (picture[alpha > 0, :3] == (0xC8, 0x32, 0x14)).all()


def test_a_rod_has_a_flat_end_and_a_round_side():
    rod = Rod((0, 0, -1), (0, 0, 1), 0.5, RED)
    end = z_depth(camera_at((0, 0, 5)), [rod])
    assert np.isfinite(end).sum() == approx(math.pi * (FOCAL * 0.5 / 4) ** 2, rel=0.03)
    assert_allclose(end[np.isfinite(end)], 4, rtol=1e-6)
    assert end[32, 32] == approx(4)
    assert_allclose(z_depth(camera_at((5, 0, 0)), [rod])[15:50, 32], 4.5, rtol=1e-6)
    assert_allclose(rod.normals(np.float32([[0.1, 0.2, 1], [0, -0.5, 0.9]]).T).T, [[0, 0, 1], [0, -1, 0]], atol=1e-6)


def test_the_nearest_shape_wins_in_any_order_and_none_shows_from_behind():
    shapes = [BALL, Sphere((0, -2, 0), 0.2, BLUE), Sphere((0, -6, 0), 1, GREY)]
    picture = trace(camera_at((0, -4, 0)), shapes)
    assert tuple(picture[32, 32]) == (0x14, 0x32, 0xC8, 255)
    assert_array_equal(picture, trace(camera_at((0, -4, 0)), shapes[::-1]))
    assert not trace(camera_at((0, -4, 0)), shapes[2:]).any()


def test_culling_changes_nothing(monkeypatch):
    ends = np.random.default_rng(0).uniform(-1.5, 1.5, (12, 2, 3))
    shapes = [Rod(tuple(a), tuple(b), 0.05, RED) for a, b in ends] + [Sphere(tuple(a), 0.2, BLUE) for a, _ in ends]
    shapes.append(Rod((0, 0, 0), (6, -6, 2), 0.05, GREY))  # It passes the camera.
    culled = trace(camera_at((3, -3, 1.5)), shapes)
    monkeypatch.setattr(raytracer, "_screen_boxes", lambda *_: [[0, 0, 65, 65]] * len(shapes))
    assert_array_equal(culled, trace(camera_at((3, -3, 1.5)), shapes))


def test_a_matt_floor_follows_the_cosine_law_except_in_shadow():
    shapes, camera = [FLOOR, Sphere((0, 0, 1), 0.3, RED)], camera_at((0, 0, 6))
    picture = trace(camera, shapes, illuminate(shapes, [Lamp((1, 0, 1), (1, 1, 1))]))
    for point, light in (((1, 0, 0), 0.1 + math.sqrt(0.5)), ((-1, 0, 0), 0.1)):
        assert picture[pixel_of(camera, point)][0] == approx(128 * light ** (1 / 2.2), abs=1)


def test_a_highlight_lies_halfway_between_the_lamp_and_the_camera():
    shapes = [Sphere((0, 0, 0), 1, Material(plain("#000000"), gloss=0.005))]
    camera = Camera.centred(look_at((0, -100, 0), (0, 0, 0)), 65, 65, 0.022)
    red = trace(camera, shapes, illuminate(shapes, [Lamp((0, 0, 1), (1, 1, 1))]))[..., 0]
    halfway = (0, -math.sqrt(0.5), math.sqrt(0.5))
    assert np.unravel_index(red.argmax(), red.shape) == approx(pixel_of(camera, halfway), abs=1)


@pytest.fixture(scope="module")
def scene():
    return demo_scene(64, 24, 4)


def test_the_demo_subject_fills_every_frame_without_touching_its_edge(scene):
    for view in (*scene.train, *scene.test):
        alpha = view.image[..., 3]
        assert view.image.shape == (64, 64, 4)
        assert not alpha[[0, -1]].any() and not alpha[:, [0, -1]].any()
        assert alpha.mean() / 255 > 0.2


def test_demo_cameras_are_distinct_and_surround_the_subject_from_above(scene):
    positions = np.array([view.camera.position for view in (*scene.train, *scene.test)])
    assert (len(scene.train), len(scene.test)) == (24, 4)
    assert (positions[:, 2] > 0).all()
    assert abs(positions[:, :2].mean(0)).max() < 0.3
    assert np.linalg.norm(positions[:, None] - positions, axis=-1)[np.triu_indices(28, 1)].min() > 0.1


def test_the_demo_scene_repeats_exactly_on_any_number_of_threads(scene):
    with using_threads(1):
        again = demo_scene(64, 1, 4)
    assert_array_equal([view.image for view in again.test], [view.image for view in scene.test])


@pytest.mark.parametrize("arguments", [(0, 1, 1), (8, 0, 1), (8, 1, -1)])
def test_impossible_demo_scenes_are_refused(arguments):
    with pytest.raises(RayloomError, match="demo scene"):
        demo_scene(*arguments)


def test_a_leaning_block_has_the_depth_and_the_normal_of_its_front_face():
    block = Block((0, 0, 0), (2, 0.2, 2), Material(plain("#ffffff")), lean=0.3)
    camera = Camera.centred(look_at((0, -3, 0), (0, 0, 0)), 33, 33, 1.0)
    depth = z_depth(camera, [block])
    assert depth[16, 16] == pytest.approx(3 - 0.1 / math.cos(0.3))
    assert depth[10, 16] > depth[22, 16]
    assert np.isinf(depth[0, 0])
    normal = block.normals(np.array([[0, depth[16, 16] - 3, 0]], np.float32).T)
    assert normal[:, 0] == pytest.approx([0, -math.cos(0.3), math.sin(0.3)])
