"""Judging a capture: why images were left out, what the views cover, and what to tell the photographer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from rayloom.capture.report import CaptureReport, ImageReport, Reason
from rayloom.capture.shots import Shot
from rayloom.capture.solution import FEW_FEATURES, Solution
from rayloom.capture.upright import CAMERA_DISTANCE
from rayloom.geometry.cameras import Camera

_BLURRED = 0.5  # Of the neighbours' sharpness.
_NEIGHBOURS = 5
_WIDE_GAP = 45  # Degrees round the subject. Across a narrower gap, new views still look right.
_LARGE_ERROR = 0.001  # Of the long side.

_TURNED = "The camera turned on the spot or stood still, which shows no depth: walk round the subject."
_TEXTURE = "Too little texture: put the subject on a patterned surface, such as a newspaper, and add light."
_OVERLAP = "Too little overlap: take small steps, so that each photo shares about two thirds with the one before."


def why_hopeless(solution: Solution) -> str:
    if solution.turning >= 0.5:
        return _TURNED
    return _TEXTURE if solution.lacks_texture else _OVERLAP


def assess(shots: Sequence[Shot], solution: Solution, cameras: Mapping[int, Camera], seconds: float) -> CaptureReport:
    """`cameras` are upright and centred, and known by the indices of their shots."""
    images = [_image_report(index, shots, solution, cameras.get(index)) for index in range(len(shots))]
    azimuths, elevations = np.array([_viewpoint(camera) for camera in cameras.values()]).T
    gaps = np.diff(np.sort(azimuths), append=azimuths.min() + 360)
    report = CaptureReport(
        total=len(shots),
        registered=len(cameras),
        points=len(solution.points),
        reprojection_error=float(np.mean([placement.error for placement in solution.placements.values()])),
        degrees_around=float(360 - gaps[gaps > _WIDE_GAP].sum()),
        elevations=(float(elevations.min()), float(elevations.max())),
        advice=[],
        seconds=seconds,
        images=images,
    )
    return replace(report, advice=[*_on_images(report, shots, solution), *_on_views(report, solution, cameras)])


def _image_report(index: int, shots: Sequence[Shot], solution: Solution, camera: Camera | None) -> ImageReport:
    shot, neighbours = shots[index], shots[max(0, index - _NEIGHBOURS) : index + _NEIGHBOURS + 1]
    usual = float(np.median([neighbour.sharpness for neighbour in neighbours]))
    sharpness = shot.sharpness / usual if usual else 1.0
    image = ImageReport(shot.source, solution.features[index], sharpness, blurred=sharpness < _BLURRED)
    if camera is None:
        return replace(image, left_out=_reason(index, image, solution))
    azimuth, elevation = _viewpoint(camera)
    error = solution.placements[index].error
    return replace(image, file=f"images/{shot.file}", reprojection_error=error, azimuth=azimuth, elevation=elevation)


def _reason(index: int, image: ImageReport, solution: Solution) -> Reason:
    if index in solution.misplaced:
        return "doubtful pose"
    if image.blurred and image.features:
        return "blurred"
    if image.features < FEW_FEATURES:
        return "too little texture"
    return "too little overlap" if solution.partners[index] else "matches no other image"


def _viewpoint(camera: Camera) -> tuple[float, float]:
    """From where the camera looks, not where it stands, so that it means something inside a room too."""
    x, y, z = -camera.forward
    return round(math.degrees(math.atan2(x, -y)), 2) % 360, math.degrees(math.atan2(z, math.hypot(x, y)))


def _on_images(report: CaptureReport, shots: Sequence[Shot], solution: Solution) -> Iterator[str]:
    reasons = {image.left_out for image in report.images}
    if report.registered < 0.75 * report.total:
        yield "With so many images left out, the rest may be wrong too: compare the map with where you walked."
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


def _on_views(report: CaptureReport, solution: Solution, cameras: Mapping[int, Camera]) -> Iterator[str]:
    positions = np.array([camera.position for camera in cameras.values()])
    facing = np.mean([camera.forward @ -camera.position > 0 for camera in cameras.values()])
    cramped = np.linalg.norm(positions.std(0)) < 0.05 * CAMERA_DISTANCE
    if solution.turning >= 0.5 or cramped or facing < 0.25:
        yield "The camera mostly turned on the spot, so depth is uncertain: walk round the subject."
    elif report.degrees_around < 360:
        yield f"No views from {360 - report.degrees_around:.0f} degrees: for a whole object, walk all round it."
    low, high = report.elevations
    if high < 30:
        yield "Nothing from above: add a circle that looks down at about 45 degrees."
    elif low > 35:
        yield "Nothing from the side: add a circle at the subject's own height."
    elif high - low < 15:
        yield "All views are from one height: add a higher circle and a lower one."
    if report.registered < 50:
        yield f"{report.registered} views are few: about 200 cover a whole object well."
