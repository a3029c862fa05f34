"""The plan: a quick attempt, and costlier ones only while images are left over."""

from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from rayloom.base.processes import tell_parent
from rayloom.base.threads import in_parallel
from rayloom.capture.checkpoints import remembered
from rayloom.capture.sfm.attempt import mapped
from rayloom.capture.sfm.features import Search
from rayloom.capture.sfm.folds import agrees_with_walk, is_in_order, likely_neighbours, near_in_order
from rayloom.capture.sfm.mapping import Effort
from rayloom.capture.sfm.matched import MatchedShots, features_of, remembered_features
from rayloom.capture.sfm.pairs import (
    STRONG_LINK,
    Pair,
    further_pairs,
    likely_pairs,
    shortcuts,
)
from rayloom.capture.sfm.turntables import still_background, turns_against, without_background
from rayloom.capture.shots import Shot, stations
from rayloom.capture.solution import ONLY_TURNS, Placement, Solution
from rayloom.geometry.rigs import Rig

QUICK = Search(pixels=800_000, contrast=0.00075, most=2500)
THOROUGH = Search(pixels=2_000_000, contrast=0.0004, most=6000)
_FEW_LOST = 0.05  # Up to this share of the images, another attempt is not worth the wait,
_FEW_IMAGES = 40  # unless there are so few that each one counts, and the wait is short.
_LONG = 40  # A capture of more images is searched more coarsely, and sketched first.
_LEAST_SHARE = 0.55  # Of the quick search's pixels.
_FURTHER_PARTNERS = 10
_SKETCH = Effort(lenient=True, sketch=True)
_STRICT = Effort()
_LENIENT = Effort(lenient=True)
_MISFIT = 1.8  # Times the usual reprojection error.
_SUSPECT_TEAR = 0.5
_SWAY_PARALLAX = 10.0  # Degrees. A camera that is held in one place stays within these.


def solve(shots: list[dict[str, Any]], images: str, work: str) -> dict[str, Any]:
    """The child process's entry. It takes `Shot`s and returns a `Solution`, both as JSON."""
    checked = TypeAdapter(list[Shot]).validate_python(shots)
    quick = _quick_search(len(checked))
    best = _best_with(quick, checked, Path(images), Path(work) / "quick")
    if _needs_more(best) and any(shot.outlined for shot in checked):  # A plain subject may stand on a patterned floor.
        tell_parent(f"{len(best.placements)} of {len(shots)} images registered. Trying again with the background.")
        whole = [replace(shot, mask=None) if shot.outlined else shot for shot in checked]
        other = _best_with(quick, whole, Path(images), Path(work) / "whole")
        best = _better(best, other) if other.is_usable and _circles(other) else best
    if _needs_more(best) and not _unrelated(best):
        tell_parent(f"{len(best.placements)} of {len(shots)} images registered. Trying again with more features.")
        best = _better(best, _best_with(THOROUGH, checked, Path(images), Path(work) / "thorough"))
    return asdict(best)


def _quick_search(count: int) -> Search:
    """Many images overlap so much that their coarser detail is enough."""
    share = float(np.clip(_LONG / count, _LEAST_SHARE, 1))
    return replace(QUICK, pixels=round(share * QUICK.pixels), most=round(share**0.5 * QUICK.most))


def _best_with(search: Search, shots: Sequence[Shot], images: Path, work: Path) -> Solution:
    features = features_of(shots, images, work, search)
    whole = MatchedShots(shots, images, work, features)
    if not (background := still_background(shots, whole)):
        return _best_of(shots, whole)
    own = remembered_features(work / "subject", len(shots), lambda: without_background(whole, background))
    subject = _best_of(shots, MatchedShots(shots, images, work / "subject", own))
    if subject.is_usable and turns_against(subject.placements, features, background, whole.tolerance):
        return replace(subject, turntable=True)
    scene = _best_of(shots, whole)
    # With the background, a camera that sways in the hand may get poses that tell nothing about the subject.
    is_still_scene = subject.is_usable or (scene.is_usable and scene.parallax > _SWAY_PARALLAX)
    return scene if is_still_scene else replace(subject, turntable=True)


def _best_of(shots: Sequence[Shot], matched: MatchedShots) -> Solution:
    matched.match(likely_pairs(matched.likeness, len(stations(shots)[0])), "Matching")
    for title in "Closing loops", "Closing more loops":
        matched.match(shortcuts(matched.likeness, matched.links, matched.tried), title)
    best = _strict(shots, matched)
    if _needs_more(best):
        shots, best = _extended(shots, matched, best)
    return _unfolded(shots, matched, best) if best.leaps or best.tear > _SUSPECT_TEAR else best


def _strict(shots: Sequence[Shot], matched: MatchedShots) -> Solution:
    effort = Effort(start=_sketched(shots, matched))
    best, known_links = _attempt("first", shots, matched, effort), len(matched.links)
    if best.turning < ONLY_TURNS:
        matched.match(further_pairs(matched.likeness, best.lost, matched.tried, _FURTHER_PARTNERS), "Matching more")
    if effort.start and (_needs_more(best) or best.has_open_loop):
        return _better(_attempt("afresh", shots, matched, _STRICT), best)
    if len(matched.links) > known_links:
        return _better(_attempt("more-pairs", shots, matched, effort), best)
    return best


def _sketched(shots: Sequence[Shot], matched: MatchedShots) -> dict[int, Placement]:
    """Rough poses of a long walk from near neighbours alone, if those suffice.

    The links that contradict them are rejected: those of a repeated pattern would fold the walk.
    """
    if len(shots) <= _LONG or not is_in_order(matched.links, len(shots)):
        return {}
    near = near_in_order(len(shots))
    sketch = _attempt("sketch", shots, matched, _SKETCH, near)
    if not sketch.is_usable or _needs_more(sketch) or sketch.leaps:
        return {}
    matched.reject(_contradicting(sketch, near, matched))
    return sketch.placements


def _extended(shots: Sequence[Shot], matched: MatchedShots, best: Solution) -> tuple[Sequence[Shot], Solution]:
    """With leniency, and with lenses of their own for photos without tags: there may be several cameras, or a zoom."""

    def apart(images: set[int]) -> list[Shot]:
        return [replace(shot, lens=shot.file) if i in images else shot for i, shot in enumerate(shots)]

    # Leniency starts a walk forwards and extends a sound model, but it would also make one up from chance matches.
    if not best.is_usable and _is_well_linked(matched):
        best = _better(best, _attempt("lenient-start", shots, matched, _LENIENT))
    strays = {i for i in best.lost if shots[i].focal is None and best.partners[i]}
    if _needs_more(best) and strays:
        best = _better(best, _attempt("own-lenses", apart(strays), matched, _STRICT))
        if _focals_differ(best, strays):  # Then leniency would force the remaining strays into the wrong lens.
            shots = apart(strays)
    if _needs_more(best) and best.is_usable:
        best = _better(best, _attempt("lenient", shots, matched, _LENIENT))
    if best.is_usable and (forced := {i for i in _misfits(best) if shots[i].focal is None}):
        freed = _attempt("freed-lenses", apart(forced), matched, _LENIENT)
        if _focals_differ(freed, forced) and len(_misfits(freed)) < len(forced) and _better(freed, best) is freed:
            return apart(forced), freed
    return shots, best


def _unfolded(shots: Sequence[Shot], matched: MatchedShots, folded: Solution) -> Solution:
    in_order = is_in_order(matched.links, len(shots))
    near = near_in_order(len(shots)) if in_order else likely_neighbours(matched.features, matched.links)
    matched.match(near, "Matching neighbours")
    walk = _attempt("walk", shots, matched, _LENIENT, near)  # A chain has no other way round a weak link.
    agreeing = {pair for pair in matched.links if walk.places(pair)} - _contradicting(walk, near, matched)
    return _better(_attempt("unfolded", shots, matched, _LENIENT, near | agreeing), walk, folded)


def _attempt(
    name: str, shots: Sequence[Shot], matched: MatchedShots, effort: Effort, pairs: Collection[Pair] | None = None
) -> Solution:
    """From the links of these `pairs`, or from all."""
    links = {pair: matches for pair, matches in matched.links.items() if pairs is None or pair in pairs}
    return remembered(matched.folder / f"{name}.json", Solution, lambda: mapped(shots, matched, links, effort))


def _misfits(solution: Solution) -> set[int]:
    usual = np.median([placement.error for placement in solution.placements.values()])
    return {index for index, placement in solution.placements.items() if placement.error > _MISFIT * usual}


def _contradicting(walk: Solution, near: Collection[Pair], matched: MatchedShots) -> set[Pair]:
    """The links that a model of the `near` pairs alone shows to be false."""

    def agrees(pair: Pair) -> bool:
        return agrees_with_walk(pair, matched.links[pair], matched.features, walk.placements, matched.tolerance)

    far = [pair for pair in matched.links if pair not in near and walk.places(pair)]
    return {pair for pair, is_true in zip(far, in_parallel(agrees, far), strict=True) if not is_true}


def _circles(solution: Solution) -> bool:
    """Cameras that do not face one place cannot all have the same subject before them."""
    poses = np.array([placement.world_from_camera for placement in solution.placements.values()])
    return solution.parallax > _SWAY_PARALLAX and Rig(*poses.transpose(2, 0, 1)).focus() is not None


def _focals_differ(solution: Solution, images: set[int]) -> bool:
    focals = {index: placement.focal for index, placement in solution.placements.items()}
    return any(abs(focals[index] / np.median(list(focals.values())) - 1) > 0.1 for index in images & focals.keys())


def _is_well_linked(matched: MatchedShots) -> bool:
    strong = {image for pair, matches in matched.links.items() if len(matches) >= STRONG_LINK for image in pair}
    return len(strong) >= min(10, len(matched.features) / 2)


def _better(*solutions: Solution) -> Solution:
    """The one that places the most images, or the first of equals. One without a fold may place somewhat fewer."""

    def merit(solution: Solution) -> tuple[bool, float]:
        return solution.is_usable, len(solution.placements) * (0.8 if solution.leaps or solution.is_folded else 1)

    return max(solutions, key=merit)


def _needs_more(solution: Solution) -> bool:
    count, lost = len(solution.features), solution.lost
    is_close = count <= _FEW_IMAGES and any(solution.partners[index] > 1 for index in lost)
    is_short = len(lost) > _FEW_LOST * count or is_close or not solution.is_usable
    has_collapsed = solution.has_enough and not solution.is_usable  # More matches would show no more depth.
    return is_short and solution.turning < ONLY_TURNS and not has_collapsed


def _unrelated(solution: Solution) -> bool:
    """Plenty of features and not one match: more of them would only delay the bad news."""
    return not any(solution.partners) and bool(
        np.median(solution.features) > _quick_search(len(solution.features)).most / 2
    )
