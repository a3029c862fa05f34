"""One attempt at the poses: a model from some links, and the second opinions on it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import pycolmap

from rayloom.base.processes import tell_parent
from rayloom.capture.sfm.checks import has_open_loop, inliers_of, misplaced_images, turning_share
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.folds import is_in_order, leaps, worst_tear
from rayloom.capture.sfm.mapping import Effort, reconstruct
from rayloom.capture.sfm.matched import MatchedShots
from rayloom.capture.sfm.pairs import (
    Links,
    without_chance_bridges,
)
from rayloom.capture.sfm.tracks import skeleton
from rayloom.capture.shots import Shot
from rayloom.capture.solution import ONLY_TURNS, Placement, Solution

_SKETCH_OBSERVATIONS = 60  # Of each image.
_SAME_PICTURE = 0.8  # The likeness of two photos from a camera that stood still.


def mapped(shots: Sequence[Shot], matched: MatchedShots, links: Links, effort: Effort) -> Solution:
    features, tolerance = matched.features, matched.tolerance
    stood_still = np.median(matched.likeness.max(1)) > _SAME_PICTURE  # Then no match moves, and none is kept.
    unplaced = Solution(
        features=[len(found.positions) for found in features],
        partners=np.bincount(np.array(list(links), int).ravel(), minlength=len(shots)).tolist(),
        turning=turning_share(shots, features, links, tolerance) if links else float(stood_still),
        links=[(i, j, len(matches)) for (i, j), matches in links.items()],
    )
    if not links or unplaced.turning >= ONLY_TURNS:
        return unplaced
    placed = count(3)
    if effort.lenient:
        links = without_chance_bridges(links, len(shots))

    def on_placed() -> None:
        tell_parent(["Placing cameras", min(1, next(placed) / len(shots))])

    used = skeleton(features, links, _SKETCH_OBSERVATIONS) if effort.sketch else links
    if (model := reconstruct(shots, matched.images, features, used, tolerance, on_placed, effort)) is None:
        return unplaced
    inliers = inliers_of(model, features, links, tolerance)
    misplaced = misplaced_images(model, inliers)
    for frame in {model.image(index + 1).frame_id for index in misplaced}:
        model.deregister_frame(frame)
    points, placements = list(model.points3D.values()), _placements(model)
    jumps = leaps(placements, links, len(shots))
    # Where the camera moves steadily from each image to the next, their order vouches for the poses.
    is_vouched = is_in_order(matched.links, len(shots)) and not jumps
    tear, torn = (0, None) if is_vouched else worst_tear(model, placements, features, matched.links, tolerance)
    return replace(
        unplaced,
        placements=placements,
        leaps=jumps,
        has_open_loop=has_open_loop(inliers, len(shots)),
        tear=tear,
        torn=torn,
        misplaced=misplaced,
        points=[tuple(point.xyz.tolist()) for point in points],
        colours=[_colour(point, features) for point in points],
    )


def _placements(model: pycolmap.Reconstruction) -> dict[int, Placement]:
    """A panorama's blank faces, such as the sky, are placed by its others."""
    placements = {}
    for frame in map(model.frame, model.reg_frame_ids()):
        images = [model.image(face.id) for face in frame.image_ids]
        if (fullest := max(images, key=lambda image: image.num_points3D)).num_points3D:
            for image in images:
                measured = _placement(model, image if image.num_points3D else fullest)
                pose = image.cam_from_world().inverse().matrix().tolist()
                placements[image.image_id - 1] = replace(measured, world_from_camera=pose)
    return dict(sorted(placements.items()))


def _placement(model: pycolmap.Reconstruction, image: pycolmap.Image) -> Placement:
    camera, seen = model.camera(image.camera_id), image.get_observation_points2D()
    pixels = np.array([point.xy for point in seen])
    in_camera = image.cam_from_world() * np.array([model.point3D(point.point3D_id).xyz for point in seen])
    focal, cx, cy, k1, k2 = [*camera.params.tolist(), 0.0][:5]
    central = np.argsort(np.linalg.norm(pixels - (cx, cy), axis=1))[: len(seen) // 4 + 1]
    return Placement(
        world_from_camera=image.cam_from_world().inverse().matrix().tolist(),
        focal=focal,
        principal_point=(cx, cy),
        radial=(k1, k2),
        error=float(np.linalg.norm(pixels - np.asarray(camera.img_from_cam(in_camera)), axis=1).mean()),
        depth=float(np.median(in_camera[central, 2])),
    )


def _colour(point: pycolmap.Point3D, features: Sequence[Features]) -> tuple[int, int, int]:
    """That of its first feature. An observation from guided matching is none, and comes after them."""
    seen = ((features[each.image_id - 1].colours, each.point2D_idx) for each in point.track.elements)
    return next((tuple(colours[index].tolist()) for colours, index in seen if index < len(colours)), (128, 128, 128))
