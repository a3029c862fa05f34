import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rayloom.base.errors import RayloomError
from rayloom.geometry.cameras import Camera, look_at, swap_opengl_axes, unit

quick = settings(derandomize=True, deadline=None, max_examples=30)
points = st.tuples(*[st.floats(-10, 10)] * 3).map(np.array)
sides = st.integers(1, 4000)
POSE = look_at((3, -2, 1), (0, 0, 0))
CAMERA = Camera(POSE, 64, 48, 70, 75, 30, 25)


def project(camera, point):
    x, y, z, _ = np.linalg.inv(camera.world_from_camera) @ (*point, 1)
    return np.array([camera.fx * x / z + camera.cx, camera.fy * y / z + camera.cy])


@quick
@given(points, points)
def test_look_at_is_rigid_upright_and_faces_the_target(position, target):
    assume(np.linalg.norm(target - position) > 0.01)
    camera = Camera.centred(look_at(position, target), 64, 48, 1.0)
    rotation = camera.world_from_camera[:3, :3]
    assert_allclose(rotation.T @ rotation, np.eye(3), atol=1e-6)
    assert_allclose(camera.position, position)
    assert_allclose(camera.forward, unit(target - position), atol=1e-6)
    assert_allclose(project(camera, target), (32, 24), atol=1e-3)
    assert camera.up[2] > -1e-6


def test_looking_straight_down_works():
    assert_allclose(look_at((0, 0, 5), (0, 0, 0))[:3, 2], (0, 0, -1))


def test_opengl_cameras_look_along_minus_z_and_the_swap_is_its_own_inverse():
    camera = Camera.centred(swap_opengl_axes(np.eye(4)), 8, 8, 1.0)
    assert_allclose([camera.forward, camera.up], [(0, 0, -1), (0, 1, 0)])
    assert_allclose(swap_opengl_axes(swap_opengl_axes(POSE)), POSE)


@quick
@given(st.floats(0.01, 3), sides, sides)
def test_the_angle_of_view_reaches_the_image_edge(angle, width, height):
    camera = Camera.centred(np.eye(4), width, height, angle)
    assert_allclose(project(camera, (math.tan(angle / 2), 0, 1)), (width, height / 2))


@quick
@given(sides, sides)
def test_resizing_keeps_a_point_at_the_same_share_of_the_image(width, height):
    point = (0.3, 0.2, -0.4)
    assert_allclose(project(CAMERA.resized(width, height), point) / (width, height), project(CAMERA, point) / (64, 48))


def test_downscaling_leaves_at_least_one_pixel():
    assert [(c.width, c.height) for c in (CAMERA.downscaled(3), CAMERA.downscaled(1000))] == [(21, 16), (1, 1)]


@quick
@given(points, st.floats(0.01, 100))
def test_moving_camera_and_point_together_keeps_the_picture(shift, scale):
    new_from_world = look_at(shift * 1e5, (1e7, 2e7, 3e7)) @ np.diag([scale, scale, scale, 1])
    point = np.array([0.3, 0.2, -0.4, 1])
    moved = project(CAMERA.moved(new_from_world), (new_from_world @ point)[:3])
    assert_allclose(moved, project(CAMERA, point[:3]), atol=1e-3)


def test_scaled_and_three_row_poses_become_rigid_4x4():
    assert_allclose(Camera.centred((POSE @ np.diag([5, 5, 5, 1]))[:3], 8, 8, 1.0).world_from_camera, POSE)


@pytest.mark.parametrize(
    "pose",
    [
        [[1, 0, 0, 0], [1]],
        "pose",
        np.eye(3),
        POSE * np.nan,
        POSE.T,
        np.diag([1, 1, -1, 1]),
        np.diag([1, 2, 1, 1]),
        np.diag([1, 1, 0, 1]),
    ],
)
def test_bad_poses_are_refused(pose):
    with pytest.raises(RayloomError, match="pose"):
        Camera.centred(pose, 8, 8, 1.0)


@pytest.mark.parametrize(
    "change",
    [
        {"width": 0},
        {"width": 1.5},
        {"height": math.nan},
        {"width": 10**8},
        {"fx": 0},
        {"fy": -1},
        {"cx": math.inf},
        {"fx": None},
        {"width": "wide"},
        {"cy": [1, 2]},
        {"projection": "flat"},
        {"distortion": 0.1},
        {"distortion": [math.nan]},
        {"distortion": [1] * 12},
    ],
)
def test_bad_intrinsics_are_refused(change):
    with pytest.raises(RayloomError):
        Camera(**vars(CAMERA) | change)


def test_a_camera_survives_json():
    camera = Camera(POSE, np.int64(64), 48.0, np.float32(70), 75, 30, 25, "fisheye", np.array([0, 0.1, 0]))
    fields = {field.name: getattr(camera, field.name) for field in dataclasses.fields(camera)}
    again = Camera(**json.loads(json.dumps(fields | {"world_from_camera": POSE.tolist()})))
    assert (again.fx, again.projection, again.distortion) == (70, "fisheye", (0, 0.1))
    assert type(again.fy) is float and not again.is_pinhole
    assert dataclasses.replace(CAMERA, distortion=[0, 0]).is_pinhole


@pytest.mark.parametrize("factor", [0, -1, math.nan, math.inf])
def test_an_impossible_downscale_is_refused(factor):
    with pytest.raises(RayloomError, match="factor"):
        CAMERA.downscaled(factor)


def test_a_camera_cannot_look_at_itself():
    with pytest.raises(RayloomError, match="own position"):
        look_at((1, 2, 3), (1, 2, 3))


def test_an_angle_in_degrees_is_refused():
    with pytest.raises(RayloomError, match="radians"):
        Camera.centred(POSE, 8, 8, 40)
