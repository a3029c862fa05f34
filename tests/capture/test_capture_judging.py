"""Pair choice, the upright frame and the advice, on made-up cameras."""

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.transform import Rotation

from rayloom.capture.advice import assess, why_refused
from rayloom.capture.sfm.pairs import likely_pairs, likeness_of, shortcuts, without_chance_bridges
from rayloom.capture.shots import Shot
from rayloom.capture.solution import Placement, Solution
from rayloom.capture.upright import upright_from_world
from rayloom.geometry.cameras import Camera, look_at
from rayloom.geometry.space import similarity, transformed


def walk(count, landmarks, seed):
    """The descriptors of a circular walk, in which each image shares landmarks with six on either side."""
    pool = np.random.default_rng(seed).integers(0, 90, (count * landmarks, 128), np.uint8)
    return [np.roll(pool, -index * landmarks, axis=0)[: 7 * landmarks] for index in range(count)]


def test_pairs_grow_linearly_and_close_the_loop_whatever_the_order():
    order = np.random.default_rng(0).permutation(200)
    descriptors = walk(200, 20, seed=0)
    pairs = likely_pairs(likeness_of([descriptors[place] for place in order]))
    assert len(pairs) < 9 * 200
    assert {frozenset(order[list(pair)]) for pair in pairs} >= {frozenset((k, (k + 1) % 200)) for k in range(200)}


def test_shortcuts_join_groups_that_only_chose_among_themselves():
    group = np.arange(60) % 3 // 2
    likeness = np.where(group[:, None] == group, 0.9, 0.1) - np.diag([np.inf] * 60)
    linked = {(i, j) for i in range(60) for j in range(i + 1, 60) if group[i] == group[j]}
    joined = np.array(list(linked | shortcuts(likeness, linked, linked))).T
    assert connected_components(coo_array((np.ones(joined.shape[1]), joined), (60, 60)))[0] == 1


def test_a_weak_link_holds_a_stray_image_but_not_another_group():
    strong, weak = [(0, 1), (1, 2), (2, 3), (6, 7), (7, 8)], [(0, 3), (1, 7), (0, 12)]
    links = dict.fromkeys(strong, np.zeros((90, 2))) | dict.fromkeys(weak, np.zeros((18, 2)))
    assert links.keys() - without_chance_bridges(links, 13).keys() == {(1, 7)}


def circle(azimuths, elevations, outwards=False):
    a, e = np.radians(np.meshgrid(azimuths, elevations)).reshape(2, -1)
    positions = 4 * np.column_stack([np.sin(a) * np.cos(e), -np.cos(a) * np.cos(e), np.sin(e)])
    return [look_at(position, 2 * outwards * position) for position in positions]


ALL_ROUND = range(0, 360, 10)
LAYOUTS = {
    "circle": circle(ALL_ROUND, [20]),
    "from above": circle(ALL_ROUND, [80]),
    "from below too": circle(ALL_ROUND, [-40, 0, 40]),
    "quarter, looking down": circle(range(0, 90, 3), [45]),
    "facing forward": [look_at((x, -4, z), (x, 0, z)) for x in range(-2, 3) for z in range(-1, 2)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_up_and_the_subject_are_found_despite_unsteady_hands_and_a_sideways_photo(layout):
    rng = np.random.default_rng(0)
    poses = np.array(LAYOUTS[layout])
    shakes = rng.normal(0, 1.5, (len(poses), 3))
    shakes[3, 2] = 90
    poses[:, :3, :3] = poses[:, :3, :3] @ Rotation.from_rotvec(shakes, degrees=True).as_matrix()
    for turn in Rotation.random(rng=rng), Rotation.from_rotvec([0.12, 0, 0]):
        found_from_true = similarity(7.0, (5, -3, 2), turn.as_matrix())
        cameras = [Camera.centred(pose, 64, 48, 1).moved(found_from_true) for pose in poses]
        result_from_true = upright_from_world(cameras, [28.0] * len(cameras)) @ found_from_true
        origin, above = transformed(result_from_true, [(0, 0, 0), (0, 0, 1)])
        assert np.linalg.norm(origin) < 0.3
        assert np.degrees(np.arccos((above - origin)[2] / np.linalg.norm(above - origin))) < 5


def report_on(poses, blurred=(), misplaced=()):
    count = len(poses)
    shots = [Shot(f"{i}.jpg", f"{i}.jpg", (64, 48), "", None, 1 if i in blurred else 5) for i in range(count)]
    cameras = {i: Camera.centred(pose, 64, 48, 1) for i, pose in enumerate(poses) if i not in misplaced}
    placements = dict.fromkeys(cameras, Placement([], 60, (32, 24), (0, 0), error=0.3, depth=4))
    return assess(shots, Solution([900] * count, [9] * count, 0, placements, list(misplaced)), cameras, seconds=1)


@pytest.mark.parametrize(("degrees", "refused"), [(2.5, True), (12, False)])
def test_cameras_that_have_collapsed_are_refused(degrees, refused):
    poses = circle(np.linspace(0, degrees, 20), [20])
    placements = {i: Placement(pose[:3].tolist(), 60, (32, 24), (0, 0), 0.1, depth=4) for i, pose in enumerate(poses)}
    shots = [Shot(f"{i}.jpg", f"{i}.jpg", (64, 48), "", None, 1) for i in range(20)]
    reason = why_refused(shots, Solution([900] * 20, [9] * 20, 0, placements))
    assert ("degrees of one another" in str(reason)) == refused == bool(reason)


@pytest.mark.parametrize(
    ("poses", "faults", "advice"),
    [
        (circle(ALL_ROUND, [10, 45]), {}, []),
        (circle(ALL_ROUND, [0, 20]), {}, ["Nothing from above"]),
        (circle(ALL_ROUND, [45, 70]), {}, ["Nothing from the side"]),
        (circle(ALL_ROUND, [32]), {}, ["one height", "36 views are few"]),
        (circle(range(0, 181, 5), [10, 45]), {}, ["180 of 360 degrees have no views"]),
        (circle(ALL_ROUND, [-45, 0], outwards=True), {}, ["turned on the spot"]),
        (circle(ALL_ROUND, [10, 45]), {"blurred": range(0, 72, 6)}, ["blurred"]),
        (circle(ALL_ROUND, [10, 45]), {"misplaced": [5]}, ["contradict"]),
        (circle(range(0, 56, 4), [25, 45]), {}, ["308 of 360 degrees have no views"]),
        ([look_at((0, y, 0), (0, y + 1, 0)) for y in range(14)], {}, ["looks along its path"]),
        ([look_at((x, 0, 0), (x, 1, 0)) for x in range(14)], {}, []),
        ([look_at((x, y, 9), (x, y, 0)) for x in range(4) for y in range(4)], {}, ["All views look down"]),
    ],
)
def test_advice_names_what_is_wrong_and_nothing_else(poses, faults, advice):
    given = report_on(poses, **faults).advice
    assert "walk" not in " ".join(given)  # The camera may be a drone's.
    assert len(given) == len(advice) and all(part in line for part, line in zip(advice, given, strict=True))
