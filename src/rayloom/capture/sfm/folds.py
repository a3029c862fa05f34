"""Subjects that look the same from two sides, such as a can whose label is printed twice.

Their matches fold the walk onto itself, and every error stays small. What gives it away is a tear: the camera seems to
leap round the subject between two images that follow one another, or that match as well as any do. Matches between
near neighbours cannot be of the wrong side, so a model made from those alone can judge all the others. If the images
are out of order, their neighbours are those that they match best.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
import pycolmap
from scipy.cluster.hierarchy import DisjointSet

from rayloom.capture.sfm.checks import points_of
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.pairs import Links, Pair
from rayloom.capture.solution import Placement

_NEAR_IN_ORDER, _END_PARTNERS = 4, 3
_IN_ORDER = 0.8  # When this share of the images matches the next one, their order is that of a walk.
_LEAP_ANGLE, _LEAP_STEPS = np.radians(60), 5  # SIFT rarely matches across such an angle, unless the sides are alike.
_MAX_DRIFT = np.radians(20)
_TEAR_ANGLE, _TEAR_TOLERANCES = np.radians(30), 10
_WEAKEST_TEAR = 0.3
_CELLS = 24  # Along the picture.


def is_in_order(links: Collection[Pair], count: int) -> bool:
    return bool(np.mean([pair in links for pair in pairwise(range(count))]) >= _IN_ORDER)


def near_in_order(count: int) -> set[Pair]:
    return _near_in_walks([range(count)])


def likely_neighbours(features: Sequence[Features], links: Links) -> set[Pair]:
    """Near neighbours in the walks that the strongest links make, and the best partners of those walks' ends."""
    strengths = _strengths(features, links)
    strongest = sorted(links, key=lambda pair: -strengths[pair])
    walks = _walks(len(features), strongest)
    ends = {image for walk in walks for image in (walk[0], walk[-1])}
    return _near_in_walks(walks).union(*([pair for pair in strongest if end in pair][:_END_PARTNERS] for end in ends))


def _near_in_walks(walks: Sequence[Sequence[int]]) -> set[Pair]:
    steps = (zip(walk, walk[step:], strict=False) for walk in walks for step in range(1, _NEAR_IN_ORDER + 1))
    return {(min(pair), max(pair)) for pairs in steps for pair in pairs}


def _walks(count: int, pairs: Sequence[Pair]) -> list[list[int]]:
    """Chain the images by the first pairs that close no loop and give none a third neighbour."""
    groups = DisjointSet(range(count))
    neighbours: list[list[int]] = [[] for _ in range(count)]
    for i, j in pairs:
        if len(neighbours[i]) < 2 and len(neighbours[j]) < 2 and groups.merge(i, j):
            neighbours[i].append(j)
            neighbours[j].append(i)
    walks = []
    for group in groups.subsets():
        walk = [min(image for image in group if len(neighbours[image]) < 2)]
        while len(walk) < len(group):
            walk.append(next(image for image in neighbours[walk[-1]] if image not in walk[-2:]))
        walks.append(walk)
    return walks


def leaps(placements: Mapping[int, Placement], links: Collection[Pair], count: int) -> list[int]:
    """The images that face quite another way than the one before, although the two match."""
    near = [(i, j) for i, j in pairwise(sorted(placements)) if j - i <= _NEAR_IN_ORDER]
    steps = [(i, j) for i, j in near if (i, j) in links or all(pair in links for pair in pairwise(range(i, j + 1)))]
    if not steps or not is_in_order(links, count):
        return []
    angles = [_angle(placements[i], placements[j]) for i, j in steps]
    limit = max(_LEAP_ANGLE, _LEAP_STEPS * np.median(angles))
    return [j for (_, j), angle in zip(steps, angles, strict=True) if angle > limit]


def worst_tear(
    model: pycolmap.Reconstruction,
    placements: Mapping[int, Placement],
    features: Sequence[Features],
    links: Links,
    tolerance: float,
) -> tuple[float, Pair | None]:
    """The strongest link whose images face different ways, and do not see each other's points where they match them.

    Its strength is a share of what its images have with their second best partners: about 1 for true neighbours.
    """
    points, strengths = cache(lambda image: points_of(model, image)), _strengths(features, links)
    own: list[list[int]] = [[] for _ in features]
    for pair, strength in strengths.items():
        for image in pair:
            own[image].append(strength)
    shares = {pair: strength / max(sorted(own[k])[-2:][0] for k in pair) for pair, strength in strengths.items()}

    def misses(i: int, j: int, in_i: np.ndarray, in_j: np.ndarray) -> np.ndarray:
        known, image = np.isfinite(points(i)[in_i, 0]), model.image(j + 1)
        pixels = model.camera(image.camera_id).img_from_cam(image.cam_from_world() * points(i)[in_i[known]])
        return ~(np.linalg.norm(pixels - features[j].positions[in_j[known]], axis=1) < _TEAR_TOLERANCES * tolerance)

    for i, j in sorted((pair for pair in links if shares[pair] >= _WEAKEST_TEAR), key=lambda pair: -shares[pair]):
        if i in placements and j in placements and _angle(placements[i], placements[j]) > _TEAR_ANGLE:
            missed = np.concatenate([misses(i, j, *links[i, j].T), misses(j, i, *links[i, j].T[::-1])])
            if len(missed) >= 10 and missed.mean() > 0.8:
                return shares[i, j], (i, j)
    return 0.0, None


def agrees_with_walk(
    pair: Pair, matches: np.ndarray, features: Sequence[Features], walk: Mapping[int, Placement], tolerance: float
) -> bool:
    """Whether the turn that a pair's matches show is about the one that the walk has made between them."""
    i, j = pair
    first, second = features[i].positions[matches[:, 0]], features[j].positions[matches[:, 1]]
    options = pycolmap.RANSACOptions(max_error=tolerance, min_num_trials=30, max_num_trials=200, random_seed=0)
    fit = pycolmap.estimate_relative_pose(lens_of(walk[i]), first, lens_of(walk[j]), second, options)
    expected = pycolmap.Rotation3d(_rotation(walk[j]).T @ _rotation(walk[i]))
    return bool(fit and fit["cam2_from_cam1"].rotation.angle_to(expected) < _MAX_DRIFT)


def lens_of(placement: Placement) -> pycolmap.Camera:
    return pycolmap.Camera(model="RADIAL", params=[placement.focal, *placement.principal_point, *placement.radial])


def _strengths(features: Sequence[Features], links: Links) -> dict[Pair, int]:
    """How many cells of the two pictures hold matches. True neighbours share more than the part that is repeated."""
    cells = [found.cells(_CELLS) for found in features]
    return {
        pair: sum(len(np.unique(cells[image][indices])) for image, indices in zip(pair, matches.T, strict=True))
        for pair, matches in links.items()
    }


def _angle(first: Placement, second: Placement) -> float:
    return float(np.arccos(np.clip(_rotation(first)[:, 2] @ _rotation(second)[:, 2], -1, 1)))


def _rotation(placement: Placement) -> np.ndarray:
    return np.array(placement.world_from_camera)[:, :3]
