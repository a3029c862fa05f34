"""Second opinions. A mapper drops whatever disagrees with it, so its own error stays small even when it is wrong."""

from collections.abc import Mapping, Sequence

import numpy as np
import pycolmap
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra

from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import Links, Pair
from rayloom.capture.shots import Shot

Inliers = Mapping[Pair, np.ndarray]
"""Which matches between placed images lie on their epipolar lines, whether the mapper used them or not."""

_MIN_AGREEMENT = 0.4
_LONG_CHAIN, _SEVERAL = 10, 3  # Links. Along a shorter chain nothing drifts, so a link that misses is false.
_SAMPLED_PAIRS = 60
_FOCALS = np.geomspace(0.35, 4, 120)  # In long sides.


def inliers_of(model: pycolmap.Reconstruction, features: Sequence[Features], links: Links, tolerance: float) -> Inliers:
    images = {number - 1: model.image(number) for number in model.reg_image_ids()}
    lenses = {i: model.camera(image.camera_id) for i, image in images.items()}
    ideal = {i: lens.cam_from_img(features[i].positions.astype(float)) for i, lens in lenses.items()}
    inliers = {}
    for (i, j), matches in links.items():
        if i in images and j in images:
            essential = pycolmap.essential_matrix_from_pose(
                images[j].cam_from_world() * images[i].cam_from_world().inverse()
            )
            errors = pycolmap.compute_squared_sampson_error(ideal[i][matches[:, 0]], ideal[j][matches[:, 1]], essential)
            inliers[i, j] = np.sqrt(errors) < lenses[i].cam_from_img_threshold(tolerance)
    return inliers


def misplaced_images(model: pycolmap.Reconstruction, inliers: Inliers) -> list[int]:
    """The images most of whose matches miss."""
    agreeing, total = np.zeros((2, max(model.images)))
    for pair, fits in inliers.items():
        agreeing[list(pair)] += np.count_nonzero(fits)
        total[list(pair)] += len(fits)
    frames = ([face.id - 1 for face in model.frame(number).image_ids] for number in model.reg_frame_ids())
    return sorted(i for faces in frames if agreeing[faces].sum() < _MIN_AGREEMENT * total[faces].sum() for i in faces)


def has_open_loop(inliers: Inliers, count: int) -> bool:
    """Whether several links miss, between images that only a long chain of the others connects."""
    pairs = np.array(list(inliers), int).reshape(-1, 2)
    holds = np.array([fits.mean() >= _MIN_AGREEMENT for fits in inliers.values()], bool)
    graph, (starts, ends) = coo_array((np.ones(holds.sum()), pairs[holds].T), (count, count)), pairs[~holds].T
    hops = dijkstra(graph.tocsr(), directed=False, indices=starts, limit=_LONG_CHAIN)[range(len(ends)), ends]
    return bool(np.isinf(hops).sum() >= _SEVERAL)


def points_of(model: pycolmap.Reconstruction, image: int) -> np.ndarray:
    """For each feature of an image, its point in the world, or NaN."""
    seen = model.image(image + 1)
    points = np.full((seen.num_points2D(), 3), np.nan)
    for index in seen.get_observation_point2D_idxs():
        points[index] = model.point3D(seen.point2D(index).point3D_id).xyz
    return points


def turning_share(shots: Sequence[Shot], features: Sequence[Features], links: Links, tolerance: float) -> float:
    """The share of the pairs that a turn of the camera explains, with no step aside."""

    def centred(image: int, indices: np.ndarray) -> np.ndarray:
        return (features[image].positions[indices] - np.divide(shots[image].size, 2)) / max(shots[image].size)

    sample = sorted(links)[:: max(1, len(links) // _SAMPLED_PAIRS)]
    turns = [
        _is_turn(centred(i, links[i, j][:, 0]), centred(j, links[i, j][:, 1]), 2 * tolerance / max(shots[j].size))
        for i, j in sample
    ]
    return float(np.mean(turns))


def _is_turn(before: np.ndarray, after: np.ndarray, tolerance: float) -> bool:
    """A homography H fits both a turn and a flat subject. Only for a turn does some focal length make it a rotation."""
    options = pycolmap.RANSACOptions(max_error=tolerance, min_num_trials=20, max_num_trials=100, random_seed=0)
    fit = pycolmap.estimate_homography_matrix(before, after, options)
    if not fit or fit["num_inliers"] < 0.9 * len(before):
        return False
    diagonals = np.column_stack([_FOCALS, _FOCALS, np.ones_like(_FOCALS)])
    stretches = np.linalg.svd(fit["H"] * diagonals[:, None, :] / diagonals[:, :, None], compute_uv=False)
    # Sliding past a wall stretches by about the angle that the picture moves through; a turn does not stretch at all.
    angles = np.linalg.norm(after - before, axis=1).mean() / _FOCALS
    return bool((np.log(stretches[:, 0] / stretches[:, 2]) < 0.2 * angles).any())
