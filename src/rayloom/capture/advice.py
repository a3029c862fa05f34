"""Judging a capture: why images were left out, what the views cover, and what to tell the photographer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayloom.capture.report import CaptureReport, ImageReport, Kind, Reason
from rayloom.capture.shots import VIDEO, Shot, stations
from rayloom.capture.solution import FEW_FEATURES, Solution
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rigs import Rig

_BLURRED = 0.5  # Of the neighbours' sharpness.
_NEIGHBOURS = 5
_WIDE_GAP = 45  # Degrees round the subject. Across a narrower gap, new views still look right.
_LARGE_ERROR = 0.001  # Of the long side.
_SPARSE = 7  # Degrees round the subject for each view.

_TURNED = "The camera turned on the spot or stood still, which shows no depth: move it from place to place."
_TEXTURE = "Too little texture: put the subject on a patterned surface, such as a newspaper, and add light."
_OVERLAP = "Too little overlap: move less between images, so that each shares about two thirds with the one before."
_STILL = (  # Without poses, a turntable cannot be told from a camera that hardly moves.
    "The background stands still: move the camera further. If the subject turns instead, turn it in smaller steps, or "
    "put a pattern under it."
)


def why_refused(shots: Sequence[Shot], solution: Solution) -> str | None:
    groups = stations(shots)
    placed = sum(group[0] in solution.placements for group in groups)
    if not solution.has_enough:
        cause = _TURNED if solution.turning >= 0.5 else _TEXTURE if solution.lacks_texture else _OVERLAP
        return f"only {placed} of {len(groups)} images could be registered. {_STILL if solution.turntable else cause}"
    if not solution.is_usable:
        spread = f"its {placed} cameras lie within {max(1, math.ceil(solution.parallax))} degrees of one another"
        return f"{spread}, as seen from the scene. {_STILL if solution.turntable else _TURNED}"
    if solution.is_folded and solution.torn:
        first, second = (shots[index].source for index in solution.torn)
        return (
            f"the subject seems to look the same from two sides, since {first} and {second} match but face different "
            "ways. Name the photos in the order in which they were taken, or put something distinct beside one side."
        )
    return None


def assess(
    shots: Sequence[Shot], solution: Solution, cameras: Mapping[int, Camera], seconds: float, failure: str | None = None
) -> CaptureReport:
    """`cameras` are upright and centred, and known by the indices of their shots. A panorama counts as one image."""
    groups = stations(shots)
    images = [_image_report(groups, place, shots, solution, cameras) for place in range(len(groups))]
    placed = [image for image in images if not image.left_out]
    azimuths, elevations = np.array([(image.azimuth, image.elevation) for image in placed] or [(0, 0)], float).T
    gaps = np.diff(np.sort(azimuths), append=azimuths.min() + 360)
    report = CaptureReport(
        total=len(images),
        registered=len(placed),
        points=len(solution.points),
        reprojection_error=float(np.mean([image.reprojection_error or 0 for image in placed] or [0])),
        degrees_around=float(360 - gaps[gaps > _WIDE_GAP].sum()),
        elevations=(float(elevations.min()), float(elevations.max())),
        advice=[],
        seconds=seconds,
        images=images,
        failure=failure,
    )
    if failure:
        return replace(report, images=[replace(image, file=None) for image in images])
    report = replace(report, kind=_kind(shots, solution, Rig.of(list(cameras.values()))))
    return replace(report, advice=[*_on_images(report, shots, solution), *_on_views(report, shots, cameras)])


def _kind(shots: Sequence[Shot], solution: Solution, rig: Rig) -> Kind:
    if any(shot.face for shot in shots):
        return "panoramas"
    if solution.turntable:
        return "turntable"
    outwards = np.sum(rig.forward * (rig.positions - rig.centre), axis=1).mean() > 0.5 * rig.radius
    if solution.turning >= 0.5 or outwards:
        return "outwards"
    if (focus := rig.focus()) is not None:
        near, far = np.quantile(np.linalg.norm(rig.positions - focus, axis=1), [0.1, 0.9])
        if far < 3 * near:  # Along a street the axes meet too, at its end.
            return "orbit"
    return "overhead" if np.median(rig.forward[:, 2]) < -0.9 else "path"


def _image_report(
    groups: Sequence[Sequence[int]],
    place: int,
    shots: Sequence[Shot],
    solution: Solution,
    cameras: Mapping[int, Camera],
) -> ImageReport:
    group, neighbours = groups[place], groups[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS + 1]
    shot, usual = shots[group[0]], float(np.median([shots[neighbour[0]].sharpness for neighbour in neighbours]))
    sharpness = shot.sharpness / usual if usual else 1.0
    image = ImageReport(shot.source, sum(solution.features[i] for i in group), sharpness, blurred=sharpness < _BLURRED)
    if group[0] not in cameras:
        return replace(image, left_out=_reason(group, image, solution))
    azimuth, elevation = _viewpoint(cameras[group[0]])
    error = float(np.mean([solution.placements[index].error for index in group]))
    return replace(image, file=f"images/{shot.file}", reprojection_error=error, azimuth=azimuth, elevation=elevation)


def _reason(group: Sequence[int], image: ImageReport, solution: Solution) -> Reason:
    if group[0] in solution.misplaced:
        return "doubtful pose"
    if image.blurred and image.features:
        return "blurred"
    if image.features < FEW_FEATURES:
        return "too little texture"
    return "too little overlap" if any(solution.partners[index] for index in group) else "matches no other image"


def _viewpoint(camera: Camera) -> tuple[float, float]:
    """From where the camera looks, not where it stands, so that it means something inside a room too."""
    x, y, z = -camera.forward
    return round(math.degrees(math.atan2(x, -y)), 2) % 360, math.degrees(math.atan2(z, math.hypot(x, y)))


def _on_images(report: CaptureReport, shots: Sequence[Shot], solution: Solution) -> Iterator[str]:
    reasons = {image.left_out for image in report.images}
    if report.registered < 0.75 * report.total:
        yield "With so many images left out, the rest may be wrong too: compare the map with where the camera went."
    if solution.lacks_texture or "too little texture" in reasons:
        yield _TEXTURE
    if reasons & {"too little overlap", "matches no other image"}:
        yield _OVERLAP
    if solution.leaps:
        where = shots[solution.leaps[0]].source
        yield f"The camera seems to leap at {where}, so two sides may be mixed up: put something distinct beside one."
    if "doubtful pose" in reasons:
        yield "Some poses contradict their matches: keep the scene still, and avoid mirrors and repeating patterns."
    if sum(image.blurred for image in report.images) > 0.05 * report.total:
        yield "Many images are blurred: move more slowly, and add light so that the exposure is short."
    if report.reprojection_error > _LARGE_ERROR * max(640, np.median([max(shot.size) for shot in shots])):
        yield "The poses fit loosely: do not zoom, turn off video stabilisation, and keep the scene still."


def _on_views(report: CaptureReport, shots: Sequence[Shot], cameras: Mapping[int, Camera]) -> Iterator[str]:
    """The words suit a hand, a car and a drone alike."""
    rig = Rig.of(list(cameras.values()))
    heading = np.linalg.svd(rig.positions - rig.centre, full_matrices=False).Vh[0]
    if report.kind == "outwards":
        yield "The camera mostly turned on the spot, so depth is uncertain: move it from place to place."
    elif report.kind == "overhead":
        yield "All views look down, so upright surfaces are hardly seen: add passes with the camera tilted."
    elif report.kind == "path" and np.mean(abs(rig.forward @ heading)) > 0.8:
        yield "The camera looks along its path, so the sides are seen only at a slant: add passes that face them."
    elif report.kind in ("orbit", "turntable"):
        yield from _on_circles(report, is_video=shots[0].lens == VIDEO)


def _on_circles(report: CaptureReport, is_video: bool) -> Iterator[str]:
    circle, remedy = ("turn", "turn it all the way") if report.kind == "turntable" else ("circle", "go all round it")
    if report.degrees_around < 360:
        yield f"{360 - report.degrees_around:.0f} of 360 degrees have no views: for a whole object, {remedy}."
    low, high = report.elevations
    if high < 30:
        yield f"Nothing from above: add a {circle} that looks down at about 45 degrees."
    elif low > 35:
        yield f"Nothing from the side: add a {circle} with the camera lower."
    elif high - low < 15:
        yield f"All views are from one height: add a {circle} with the camera higher, and one with it lower."
    if report.degrees_around > _SPARSE * report.registered:
        more = "`frames=` takes more" if is_video else "about 200 cover a whole object well"
        yield f"{report.registered} views are few: {more}."
