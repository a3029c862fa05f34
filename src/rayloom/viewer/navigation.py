"""Where the page opens, and how far a visitor may go from there. `static/orbit.js` keeps to it.

A *pose* is a target, the eye's distance from it, a yaw round the up axis and a pitch below the level. A *station* is a
place for the target, with the range of yaws that the photos support there, and ranges of pitches at even steps of yaw.
A *range* is its middle and half its span. A scene that is circled has one station. One that is walked has a distance of
0, stations where the cameras stood, and *paths* between those. The target keeps within a *leash* of a path.
An object has nothing round it, so the target also keeps in sight of a line from its middle to one of its *tips*.
A *slope* is the tangent of half an angle of view. All is in the field's frame.
"""

import math
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist

from rayloom.base.errors import NoSurfaceError, RayloomError
from rayloom.editing.subject import find_subject
from rayloom.geometry.cameras import Camera, unit
from rayloom.geometry.rigs import Rig, frame_along
from rayloom.geometry.space import transformed
from rayloom.geometry.up import stood_up
from rayloom.rendering.boxes import Box
from rayloom.rendering.model import Capture, Model
from rayloom.rendering.paths import far_apart, spread_out, tour
from rayloom.rendering.probes import probe_depth

_STEEPEST, _WIDEST_SLOPE = 1.55, 1.2
_MARGIN, _FORWARD_MARGIN = np.radians([5, 2])  # Beyond the outermost photos.
_HEADROOM = (1, 1.2)  # Keeps the subject clear of the heading and the buttons.
_SIDES = 12  # Of a circled subject, each with its own range of pitches.
_WIDEST_GAP = math.radians(100)  # Between the photos of a subject that can be circled all the way.
_LOPSIDED = 0.3  # The length of the photos' mean bearing if they cover three quarters of a circle evenly.
_NARROW = math.cos(math.radians(35))  # Photos whose axes all lie so near their mean show one side.
_ROUND_SECONDS, _POSES_A_SECOND = 20, 2
_SECONDS_A_STRIDE = 3  # A stride is the usual distance of what is seen.
_MOST_STATIONS, _MOST_TIPS = 64, 96


class Sight(NamedTuple):
    """An eye, and the point that it looks at, in the world."""

    eye: np.ndarray
    target: np.ndarray | None  # None is as far along `forward` as the subject lies.
    forward: np.ndarray

    @classmethod
    def parse(cls, text: str | Sequence[float], capture: Capture) -> "Sight":
        """A photo's name, or x,y,z of the eye and of the point."""
        cameras = capture.train | capture.test
        if isinstance(text, str) and (camera := cameras.get(text) or cameras.get(PurePath(text).stem)):
            return cls(camera.position, None, camera.forward)
        try:
            eye, target = np.array(text.split(",") if isinstance(text, str) else text, float).reshape(2, 3)
        except (TypeError, ValueError):
            eye = target = np.zeros(3)
        if not 0 < np.linalg.norm(target - eye) < math.inf:
            raise RayloomError(
                f"`first_view=` takes a photo's name, such as {next(iter(capture.train))}, or the eye and another "
                f"point to look at as x,y,z,x,y,z, not {text!r:.80}."
            )
        return cls(eye, target, unit(target - eye))

    def moved(self, new_from_world: np.ndarray) -> "Sight":
        target = None if self.target is None else transformed(new_from_world, self.target)
        return Sight(transformed(new_from_world, self.eye), target, unit(new_from_world[:3, :3] @ self.forward))


def navigation_of(model: Model, first: Sight | None = None) -> dict[str, Any]:
    space = model.space
    cameras = [camera.moved(space.field_from_world) for camera in stood_up(model.capture.viewpoints, space.up)]
    rig, first = Rig.of(cameras), first and first.moved(space.field_from_world)
    slopes = np.median([(c.width / c.fx / 2, c.height / c.fy / 2) for c in cameras], 0).clip(max=_WIDEST_SLOPE)
    one_sided = (rig.forward @ rig.forward.mean(0) > _NARROW * np.linalg.norm(rig.forward.mean(0))).all()
    up = unit(space.field_from_world[:3, :3] @ space.up)
    if space.kind == "forward" or (one_sided and abs(rig.forward.mean(0) @ up) > _NARROW):
        up = unit(-rig.down.mean(0))  # The photos may look straight down, where turning round the true up is rolling.
    axes = frame_along(up)
    within = Box.of(space).holds(Rig.of(model.capture.viewpoints).positions).mean() > 0.5
    if space.kind == "forward":
        ahead, middle = unit(rig.forward.mean(0)), transformed(space.field_from_world, space.centre)
        view = _circling(rig, axes, rig.centre + ahead * ((middle - rig.centre) @ ahead), None, slopes, first)
    elif space.kind == "object" and not within:
        box = _subject(model)
        view = _circling(rig, axes, np.array(box.centre), box, None, first) | {"tips": _tips(model)}
    elif (focus := _circled_point(rig, slopes)) is not None:
        box = _subject(model)
        is_compact = box.diagonal + np.linalg.norm(box.centre - focus) < np.median(cdist([focus], rig.positions))
        view = _circling(rig, axes, np.array(box.centre) if is_compact else focus, box, slopes, first)
    else:
        view = _walking(model, cameras, axes, slopes, first)
    return view | {"axes": axes}


def _subject(model: Model) -> Box:
    try:
        box = find_subject(model, model.capture.viewpoints).tight
    except NoSurfaceError:  # Haze is shown too.
        box = Box.of(model.space)
    return box.moved(model.space.field_from_world)


def _tips(model: Model) -> np.ndarray:
    """Points that are spread evenly over the surfaces."""
    points = probe_depth(model, model.capture.viewpoints, Box.of(model.space), views=8, side=32).points
    return transformed(model.space.field_from_world, points[far_apart(points, _MOST_TIPS)])


def _circled_point(rig: Rig, slopes: np.ndarray) -> np.ndarray | None:
    """What most photos have in view, if the cameras went round it further than they went towards it."""
    if (focus := rig.focus()) is None:
        return None
    offsets = focus - rig.positions
    x, y, z = (np.sum(offsets * axis, 1) for axis in (rig.right, rig.down, rig.forward))
    in_view = (abs(x) < slopes[0] * z) & (abs(y) < slopes[1] * z)
    around = np.linalg.norm(unit(offsets).std(0))
    return focus if in_view.mean() > 0.7 and around > np.log(np.linalg.norm(offsets, axis=1)).std() else None


def _circling(
    rig: Rig, axes: np.ndarray, target: np.ndarray, subject: Box | None, photo: np.ndarray | None, first: Sight | None
) -> dict[str, Any]:
    """`photo` has the slopes of a real scene's photos, which ends where they do. Without a `subject`, it is them."""
    offsets = target - rig.positions
    if (facing := np.sum(unit(offsets) * rig.forward, 1) > 0.5).any():
        offsets = offsets[facing]
    lengths, angles = np.linalg.norm(offsets, axis=1), _angles(offsets, axes)
    station = _station(target, angles, np.full(2, _MARGIN if subject else _FORWARD_MARGIN), _SIDES if subject else 1)
    typical, pitches = _typical(offsets, axes[2]), station["pitches"]
    middles, spans = np.transpose(
        [station["yaws"], pitches[round(angles[typical, 0] / math.tau * len(pitches)) % len(pitches)]]
    )
    room = spans if photo is None else spans / 2  # There the widest window still has its edges within the photos.
    distance = max(lengths[typical], subject.diagonal) if subject and photo is None else lengths[typical]
    home = usual = _pose(target, distance, middles + _wrapped(angles[typical] - middles).clip(-room, room))
    if first:
        distance = np.linalg.norm((target if first.target is None else first.target) - first.eye)
        home = _pose(first.eye + distance * first.forward, distance, _angles(first.forward, axes))
    if subject is None:
        lens: dict[str, Any] = {"subject": photo, "photo": photo, "frame": photo}
    elif photo is None:
        lens = {"subject": _slopes(subject, _round_trip(usual, *station["yaws"]), axes)}
    else:
        lens = _lens(photo if first else np.minimum(_slopes(subject, [home], axes) * _HEADROOM, photo), photo, station)
    furthest = 3 * distance if photo is None else 1.05 * max(distance, np.quantile(lengths, 0.9))
    return lens | {
        "walking": False,
        "home": home,
        "stations": [station | {"at": home["target"]}],
        "paths": [[0, 0]],
        "leash": distance * max(lens["subject"]),
        "distances": [distance / (8 if photo is None else 4), furthest],
        "tour": _tour(_round_trip(home, *station["yaws"])),
    }


def _lens(subject: np.ndarray, photo: np.ndarray, station: dict[str, Any]) -> dict[str, Any]:
    """The slopes that must be in view, those of a photo, and those beyond which the window is left blank."""
    spans = np.array([station["yaws"][1], np.median(station["pitches"][:, 1])])
    return {"subject": subject, "photo": photo, "frame": np.tan((np.arctan(photo) + spans / 2).clip(max=_STEEPEST))}


def _tour(poses: list[dict[str, Any]]) -> dict[str, Any]:
    return {"seconds": (len(poses) - 1) / _POSES_A_SECOND, "poses": poses}


def _typical(offsets: np.ndarray, up: np.ndarray) -> np.intp:
    """The offset of usual length and height, on the side where most are. High views are flat, so lower ones win.

    If all sides have their share, it is on the side of the first, since people begin at the front.
    """
    lengths = np.log(np.linalg.norm(offsets, axis=1) + 1e-9)
    bearings = -offsets / np.exp(lengths)[:, None]
    heights = bearings @ up
    level = bearings - np.outer(heights, up)
    is_lopsided = np.linalg.norm(level.mean(0)) > _LOPSIDED * np.linalg.norm(level, axis=1).mean()
    side = level.mean(0) if is_lopsided else _LOPSIDED * level[0]
    oddness = abs(lengths - np.median(lengths)) + abs(heights - min(0.5, np.median(heights))) - level @ side
    return oddness.argmin()


def _round_trip(home: dict[str, Any], middle: float, span: float) -> list[dict[str, Any]]:
    """Once round, or else to and fro."""
    circles = span > math.pi
    phase = np.linspace(0, math.tau, _POSES_A_SECOND * (_ROUND_SECONDS if circles else _ROUND_SECONDS // 2) + 1)
    offset = _wrapped(home["yaw"] - middle)
    swing = max(0.8 * span, abs(offset))
    yaws = home["yaw"] + phase if circles else middle + swing * np.sin(phase + np.arcsin(offset / swing))
    return [home | {"yaw": yaw} for yaw in yaws]


def _slopes(box: Box, poses: Sequence[dict[str, Any]], axes: np.ndarray) -> np.ndarray:
    """The least within which all these poses see the whole box."""
    slopes = np.zeros(2)
    for pose in poses:
        (yaw, pitch), (south, east, up) = (pose["yaw"], pose["pitch"]), axes
        forward = -math.cos(pitch) * (math.cos(yaw) * south + math.sin(yaw) * east) - math.sin(pitch) * up
        local = (box.corners - pose["target"] + pose["distance"] * forward) @ frame_along(
            forward, np.cross(forward, up)
        ).T
        slopes = np.maximum(slopes, (abs(local[:, :2]) / local[:, 2:].clip(min=1e-9)).max(0))
    return slopes.clip(max=_WIDEST_SLOPE)


def _walking(
    model: Model, cameras: Sequence[Camera], axes: np.ndarray, photo: np.ndarray, first: Sight | None
) -> dict[str, Any]:
    rig, space = Rig.of(cameras), model.space
    depths = probe_depth(model, model.capture.viewpoints, views=8, side=24).depths
    clearance, stride = np.quantile(depths * space.scale if len(depths) else space.extent, [0.1, 0.5])
    best = _best_supported(rig, stride)
    first = first or Sight(rig.positions[best], None, rig.forward[best])
    places = np.vstack([first.eye, rig.positions[spread_out(cameras, _MOST_STATIONS)]])
    distinct = np.unique(np.round(100 * (places - first.eye) / stride), axis=0, return_index=True)[1]
    places = places[np.sort(distinct)]  # A panorama's views share one.
    paths = _paths(cdist(places, places))
    angles, gaps = _angles(rig.forward, axes), cdist(places, rig.positions)
    nearby = gaps <= gaps.min(1, keepdims=True) + stride / 2
    margins = np.arctan(photo) * (0.45, 0.3)  # Photos from further back have seen what lies just outside these.
    length = np.linalg.norm(places[paths[:, 0]] - places[paths[:, 1]], axis=1).sum()
    frames = round(_POSES_A_SECOND * np.clip(_SECONDS_A_STRIDE * length / stride, 8, 40))
    poses = [_pose(camera.position, 0, _angles(camera.forward, axes)) for camera in tour(space, cameras, frames)]
    stations = [_station(at, angles[near], margins, 1) for at, near in zip(places, nearby, strict=True)]
    return _lens(np.full(2, photo.min() / 2), photo, stations[0]) | {
        "walking": True,
        "home": _pose(first.eye, 0, _angles(first.forward, axes)),
        "stations": stations,
        "paths": paths.tolist(),
        "leash": 0.15 * clearance,
        "stride": stride,
        "tour": _tour(poses),
    }


def _best_supported(rig: Rig, reach: float) -> np.intp:
    """The first of the cameras that have most others beside them which look the same way."""
    alike = np.exp(-((cdist(rig.positions, rig.positions) / reach) ** 2)) * (rig.forward @ rig.forward.T).clip(0) ** 4
    return np.argmax(alike.sum(1) >= 0.9 * alike.sum(1).max())


def _paths(gaps: np.ndarray) -> np.ndarray:
    """Pairs of places to which no third is nearer than they are to each other, unless it takes a leap.

    They join all places, as the minimum spanning tree does, but also close a round trip.
    """
    neighbours = gaps <= np.maximum(gaps[:, None], gaps[None]).min(2)
    return np.argwhere(np.triu(neighbours & (gaps <= 2 * minimum_spanning_tree(gaps).max()), int(len(gaps) > 1)))


def _pose(target: np.ndarray, distance: Any, angles: Any) -> dict[str, Any]:
    return {"target": target, "distance": distance, "yaw": angles[0], "pitch": angles[1]}


def _station(at: np.ndarray, angles: np.ndarray, margins: np.ndarray, sides: int) -> dict[str, Any]:
    yaws = np.sort(angles[:, 0])
    gaps = np.diff(yaws, append=yaws[0] + math.tau)
    half = (math.tau - gaps.max()) / 2
    span = math.tau if gaps.max() < _WIDEST_GAP else half + margins[0]  # No turn reaches the end of a whole one.
    aside = abs(_wrapped(angles[:, 0] - math.tau * np.arange(sides)[:, None] / sides))
    ends = [np.quantile(angles[row <= row.min() + math.tau / sides, 1], [0.02, 0.98]) for row in aside]
    low, high = (ends + margins[1] * np.array([-1, 1])).clip(-_STEEPEST, _STEEPEST).T
    return {
        "at": at,
        "yaws": [yaws[gaps.argmax()] - half, span],
        "pitches": np.column_stack([low + high, high - low]) / 2,
    }


def _angles(forward: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The yaws and pitches of directions of view."""
    south, east, up = axes @ -forward.T
    return np.stack([np.arctan2(east, south), np.arctan2(up, np.hypot(south, east)).clip(-_STEEPEST, _STEEPEST)], -1)


def _wrapped(angles: Any) -> Any:
    return (angles + math.pi) % math.tau - math.pi
