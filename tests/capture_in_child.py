"""The parts of the capture tests that need pycolmap, which must stay out of pytest's own process."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pycolmap

from rayloom.capture.sfm.checks import has_open_loop, inliers_of, misplaced_images
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.joining import join
from rayloom.capture.sfm.matched import remembered_features
from rayloom.capture.sfm.matching import nearest_descriptors
from rayloom.capture.sfm.patches import Patches


def misplaced_after_turning(image, degrees):
    pycolmap.set_random_seed(0)
    model = pycolmap.synthesize_dataset(pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=8))
    features = []
    for number in range(1, 9):
        seen = sorted(model.image(number).get_observation_points2D(), key=lambda point: point.point3D_id)
        features.append(Features(np.array([point.xy for point in seen]), None, None))
    same = np.arange(model.num_points3D()).repeat(2).reshape(-1, 2)
    frame = model.image(image + 1).frame
    turn = pycolmap.Rigid3d(pycolmap.Rotation3d(np.radians([0, 0, degrees])), np.zeros(3))
    frame.rig_from_world = turn * frame.rig_from_world
    links = dict.fromkeys(combinations(range(8), 2), same)
    return misplaced_images(model, inliers_of(model, features, links, tolerance=3))


def worst_error_after_joining():
    """Two halves of a model, which share no image, in frames of their own."""
    pycolmap.set_random_seed(0)
    with pycolmap.Database.open(":memory:") as database:
        options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=8)
        truth = pycolmap.synthesize_dataset(options, database)
        links = {(i, j): database.read_matches(i + 1, j + 1) for i, j in combinations(range(8), 2)}
        cache = pycolmap.DatabaseCache.create(database, pycolmap.DatabaseCacheOptions())
    model, part = pycolmap.Reconstruction(truth), pycolmap.Reconstruction(truth)
    for number in range(1, 9):
        (part if number <= 4 else model).deregister_frame(number)
    model.tear_down()
    part.transform(pycolmap.Sim3d(3.0, pycolmap.Rotation3d(np.array([0.3, 1, -2])), np.array([5.0, 0, 2])))
    false = {pair: np.column_stack([m[:, 0], np.roll(m[:, 1], 1)]) for pair, m in links.items()}
    assert not join(model, part, cache, false, tolerance=1)
    assert join(model, part, cache, links, tolerance=1)
    poses = [[each.image(number).cam_from_world().matrix() for number in range(1, 9)] for each in (model, truth)]
    return abs(np.subtract(*poses)).max()


def matches_both_ways():
    rng = np.random.default_rng(0)
    first = rng.exponential(size=(700, 128))
    second = abs(first[rng.integers(700, size=600)] + rng.normal(size=(600, 128)) * rng.uniform(0, 1.5, (600, 1)))
    descriptors = [
        np.rint(512 * d / np.linalg.norm(d, axis=1, keepdims=True)).clip(0, 255).astype(np.uint8)
        for d in (first, second)
    ]
    options = pycolmap.FeatureMatchingOptions()
    options.sift.cpu_brute_force_matcher = True
    sides = [
        (
            pycolmap.keypoints_from_matrix(np.ones((len(d), 4), np.float32)),
            pycolmap.FeatureDescriptors(pycolmap.FeatureExtractorType.SIFT, d),
        )
        for d in descriptors
    ]
    colmaps = pycolmap.FeatureMatcher.create(options, pycolmap.Device.cpu).match(*sides[0], *sides[1])
    return nearest_descriptors(*descriptors).tolist(), np.asarray(colmaps).tolist()


def positions_after_continuing(folder):
    """Of features that would come out otherwise if they were found again."""
    found = (Features(np.full((1, 2), place), np.zeros((1, 128)), np.zeros((1, 3))) for place in range(4))
    runs = [remembered_features(Path(folder), 2, lambda: [next(found), next(found)]) for _ in range(2)]
    return [[int(each.positions[0, 0]) for each in features] for features in runs]


def loop_is_open(count, missing):
    """Of a ring in which each image is linked to the next two, and the `missing` links are contradicted."""
    ring = {tuple(sorted([i, (i + step) % count])): np.ones(20, bool) for i in range(count) for step in (1, 2)}
    return has_open_loop(ring | {tuple(pair): np.zeros(20, bool) for pair in missing}, count)


def along_a_wall(shifts, pixels):
    """Cameras slide along a wall at depth 1, whose points the first two see."""
    model, side = pycolmap.Reconstruction(), 120
    model.add_camera_with_trivial_rig(pycolmap.Camera.create_from_model_name(1, "SIMPLE_PINHOLE", side, side, side))
    for number, shift in enumerate(shifts, start=1):
        image = pycolmap.Image(str(number), np.subtract(pixels, (shift, 0))[: None if number < 3 else 1], 1, number)
        off = 0.7 * (number > 2)  # So that the projections are not the answer.
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(translation=[-(shift + off) / side, 0, 0]))
    for index, pixel in enumerate(pixels):
        track = pycolmap.Track([pycolmap.TrackElement(n, index) for n in range(1, 3 if index else len(shifts) + 1)])
        model.add_point3D([*(np.divide(pixel, side) - 0.5), 1], track)
    return model


def dispensable_indices(files, shifts, pixels):
    model = along_a_wall(shifts, pixels)
    return [number - 1 for number in Patches(model, list(map(Path, files))).dispensable(model)]


def guided_observations(files, shifts, pixels):
    """What each camera observes afterwards."""
    model = along_a_wall(shifts, pixels)
    Patches(model, list(map(Path, files))).extend_tracks(model, 2)
    images = map(model.image, range(1, len(shifts) + 1))
    return [sorted(each.xy.tolist() for each in image.get_observation_points2D()) for image in images]
