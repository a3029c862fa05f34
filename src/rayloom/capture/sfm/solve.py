"""The plan: a quick attempt, and costlier ones only while images are left over."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pycolmap
from pydantic import TypeAdapter

from rayloom.base.processes import tell_parent
from rayloom.capture.checkpoints import remembered
from rayloom.capture.sfm.checks import misplaced_images, turning_share
from rayloom.capture.sfm.features import Features, Search
from rayloom.capture.sfm.folds import agrees_with_walk, leaps, near_in_order
from rayloom.capture.sfm.mapping import reconstruct
from rayloom.capture.sfm.matched import MatchedShots
from rayloom.capture.sfm.pairs import Links, further_pairs, likely_pairs, shortcuts
from rayloom.capture.shots import Shot
from rayloom.capture.solution import ONLY_TURNS, Placement, Solution

QUICK = Search(pixels=900_000, contrast=0.003, most=2500)
THOROUGH = Search(pixels=2_500_000, contrast=0.0015, most=6000)
_FEW_LOST = 0.05  # Up to this share of the images, another attempt is not worth the wait.
_FURTHER_PARTNERS = 10
_SAME_PICTURE = 0.8  # The likeness of two photos from a camera that stood still.


def solve(shots: list[dict[str, Any]], images: str, work: str) -> dict[str, Any]:
    """The child process's entry. It takes `Shot`s and returns a `Solution`, both as JSON."""
    checked = TypeAdapter(list[Shot]).validate_python(shots)
    best = _best_with(QUICK, checked, Path(images), Path(work) / "quick")
    if _needs_more(best) and not _unrelated(best):
        tell_parent(f"{len(best.placements)} of {len(shots)} images registered. Trying again with more features.")
        best = _better(best, _best_with(THOROUGH, checked, Path(images), Path(work) / "thorough"))
    return asdict(best)


def _best_with(search: Search, shots: Sequence[Shot], images: Path, work: Path) -> Solution:
    matched = MatchedShots(shots, images, work, search)

    def attempt(name: str, shots: Sequence[Shot], links: Links = matched.links, *, lenient: bool = False) -> Solution:
        return remembered(work / f"{name}.json", Solution, lambda: _mapped(shots, matched, links, lenient))

    matched.match(likely_pairs(matched.likeness), "Matching")
    for title in "Closing loops", "Closing more loops":
        matched.match(shortcuts(matched.likeness, matched.links, matched.tried), title)
    best, known_links = attempt("first", shots), len(matched.links)
    if best.turning < ONLY_TURNS:
        matched.match(further_pairs(matched.likeness, best.lost, matched.tried, _FURTHER_PARTNERS), "Matching more")
    if len(matched.links) > known_links:
        best = _better(attempt("more-pairs", shots), best)
    # Photos without tags may come from several cameras, and a video may zoom.
    if _needs_more(best) and (strays := {i for i in best.lost if shots[i].focal is None and best.partners[i]}):
        apart = [replace(shot, lens=shot.file) if i in strays else shot for i, shot in enumerate(shots)]
        best = _better(best, attempt("own-lenses", apart))
        if _focals_differ(best, strays):  # Then leniency would force the remaining strays into the wrong lens.
            shots = apart
    if _needs_more(best) and best.is_usable:  # Leniency extends a sound model, but also makes one up from nothing.
        best = _better(best, attempt("lenient", shots, lenient=True))
    if best.leaps:
        matched.match(near := near_in_order(len(shots)), "Matching neighbours")
        chain = {pair: matches for pair, matches in matched.links.items() if pair in near}
        walk = attempt("walk", shots, chain, lenient=True)  # A chain has no other way round a weak link.
        agreeing = {
            pair: matches
            for pair, matches in matched.links.items()
            if agrees_with_walk(pair, matches, matched.features, walk.placements, matched.tolerance)
        }
        best = _better(attempt("unfolded", shots, agreeing, lenient=True), walk, best)
    return best


def _focals_differ(solution: Solution, images: set[int]) -> bool:
    focals = {index: placement.focal for index, placement in solution.placements.items()}
    return any(abs(focals[index] / np.median(list(focals.values())) - 1) > 0.1 for index in images & focals.keys())


def _better(*solutions: Solution) -> Solution:
    """The one that places the most images, or the first of equals. One without leaps may place somewhat fewer."""
    return max(solutions, key=lambda solution: len(solution.placements) * (0.8 if solution.leaps else 1))


def _needs_more(solution: Solution) -> bool:
    return len(solution.lost) > _FEW_LOST * len(solution.features) and solution.turning < ONLY_TURNS


def _unrelated(solution: Solution) -> bool:
    """Plenty of features and not one match: more of them would only delay the bad news."""
    return not any(solution.partners) and bool(np.median(solution.features) > QUICK.most / 2)


def _mapped(shots: Sequence[Shot], matched: MatchedShots, links: Links, lenient: bool) -> Solution:
    features, tolerance = matched.features, matched.tolerance
    stood_still = np.median(matched.likeness.max(1)) > _SAME_PICTURE  # Then no match moves, and none is kept.
    unplaced = Solution(
        features=[len(found.positions) for found in features],
        partners=np.bincount(np.array(list(links), int).ravel(), minlength=len(shots)).tolist(),
        turning=turning_share(shots, features, links, tolerance) if links else float(stood_still),
    )
    if not links or unplaced.turning >= ONLY_TURNS:
        return unplaced
    placed = count(3)

    def on_placed() -> None:
        tell_parent(["Placing cameras", min(1, next(placed) / len(shots))])

    if (model := reconstruct(shots, matched.images, features, links, tolerance, on_placed, lenient=lenient)) is None:
        return unplaced
    misplaced = misplaced_images(model, features, links, tolerance)
    for index in misplaced:
        model.deregister_frame(index + 1)
    images = [image for image in map(model.image, sorted(model.reg_image_ids())) if image.num_points3D]
    points = list(model.points3D.values())
    placements = {image.image_id - 1: _placement(model, image) for image in images}
    return replace(
        unplaced,
        placements=placements,
        leaps=leaps(placements, links, len(shots)),
        misplaced=misplaced,
        points=[tuple(point.xyz.tolist()) for point in points],
        colours=[_colour(point, features) for point in points],
    )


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
    sighting = point.track.element(0)
    return tuple(features[sighting.image_id - 1].colours[sighting.point2D_idx].tolist())
