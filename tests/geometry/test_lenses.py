import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import directions, pixel_centres, projections
from numpy.testing import assert_allclose

from rayloom.geometry.cameras import Camera, look_at, unit
from rayloom.geometry.lenses import direction_through, pack_lenses, project

quick = settings(derandomize=True, deadline=None, max_examples=60)
POSE = look_at((0.3, -0.2, 0.1), (0, 1, 0))
SPHERE = unit(np.random.default_rng(0).normal(size=(20_000, 3)))
projection_kinds = st.sampled_from(["perspective", "fisheye"])


def terms(radial, other):
    return st.tuples(*[st.floats(-limit, limit) for limit in [radial] * 4 + [other] * 4 + [radial] * 3])


def camera_with(projection="perspective", distortion=(), focal=60):
    return Camera(POSE, 64, 48, focal, focal * 1.1, 31, 25, projection, distortion)


@quick
@given(projection_kinds, terms(0.1, 0.01))
def test_a_pixels_ray_projects_back_to_it(projection, distortion):
    camera = camera_with(projection, distortion)
    rays = directions(camera)
    assert_allclose(np.linalg.norm(rays, axis=1), 1, atol=1e-6)
    seen = projections(camera, camera.position + 3 * rays)
    assert_allclose(seen[:, :2], pixel_centres(camera), atol=1e-4)
    assert_allclose(seen[:, 2], 3 if projection == "fisheye" else 3 * rays @ camera.forward, rtol=1e-5)


@quick
@given(projection_kinds, terms(2, 0.05), st.floats(10, 100))
def test_under_any_distortion_rays_are_finite_and_nothing_folds_into_the_image(projection, distortion, focal):
    camera = camera_with(projection, distortion, focal)
    assert_allclose(np.linalg.norm(directions(camera), axis=1), 1, atol=1e-6)
    u, v, depth = projections(camera, camera.position + SPHERE).T
    inside = (depth > 0) & (u > 0) & (u < 64) & (v > 0) & (v < 48)
    assert_allclose(directions(camera, np.column_stack([u, v])[inside]), SPHERE[inside], atol=5e-3)


def test_a_fisheye_sees_behind_itself():
    camera = Camera(np.eye(4), 64, 64, 10, 10, 32, 32, "fisheye")
    assert_allclose(directions(camera, [(32, 32), (52, 32)]), [(0, 0, 1), (math.sin(2), 0, math.cos(2))], atol=1e-6)
    assert_allclose(projections(camera, [(0, 0, 5), (math.sin(2), 0, math.cos(2))]), [(32, 32, 5), (52, 32, 1)], 1e-6)


@pytest.mark.parametrize("lens", [(), ("perspective", (-0.1,)), ("fisheye", (0.1,))])
def test_python_can_call_the_lens_functions(lens):
    (packed,) = pack_lenses([camera_with(*lens)]).view(np.recarray)
    assert_allclose(project(packed, *packed.position + direction_through(packed, 3, 40))[:2], (3, 40), atol=1e-4)
