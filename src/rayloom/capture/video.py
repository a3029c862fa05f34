"""From a video to shots: the sharpest frames, evenly spaced by how far the picture has moved.

Timestamps play no part, so pauses and a variable frame rate do no harm.
travel: for each frame, the distance that the picture has moved since the first, in lengths of its long side.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image
from scipy.ndimage import gaussian_filter

from rayloom.base.errors import RayloomError
from rayloom.base.threads import in_parallel
from rayloom.capture.decoding import decoded_frames, picture_of
from rayloom.capture.shots import MIN_SHOTS, SHARPNESS_SIZE, UNSTITCHED, VIDEO, Shot, fitted, sharpness, write_shots
from rayloom.scenes.panoramas import FACE_SHARE, is_unstitched, wraps_round

Result = TypeVar("Result")

_AT_ONCE = 8
_STRIDE = 0.04  # The travel from one chosen frame to the next,
_FEWEST, _MOST = 40, 200  # unless that would choose fewer or more than these.
_PANORAMAS = 20, 60  # The same for frames that each give six images.
_ROUNDS = 10
_THUMBNAIL_SIZE = 64
_SMALLEST_MOVE = 0.4 / _THUMBNAIL_SIZE  # Noise stays below it, and so never adds up to travel.
_ANCHORS = 8  # The last pictures that counted as moves. A trembling hand keeps coming back to them.


def copy_frames(video: Path, folder: Path, longest: int, count: int | None) -> list[Shot]:
    travel, sharpnesses, panorama = _survey(video)
    chosen = set(choose_frames(travel, sharpnesses, count, panorama))
    if len(chosen) < MIN_SHOTS:
        cause = "the camera does not move in it" if len(travel) >= MIN_SHOTS else f"it has only {len(travel)} frame(s)"
        raise RayloomError(f"{video} gives no poses: {cause}. Film or photograph while the camera moves.")

    def copy(index: int, frame: av.VideoFrame, reformatter: VideoReformatter) -> list[Shot]:
        picture = picture_of(frame, reformatter, round(longest / FACE_SHARE) if panorama else longest)
        shot = Shot(f"frame_{index:06d}", f"frame {index}", picture.size, VIDEO, None, float(sharpnesses[index]))
        return write_shots(picture, None, folder, shot, panorama)

    frames = (each for each in enumerate(decoded_frames(video, "Reading frames")) if each[0] in chosen)
    return [shot for shots in _over_frames(copy, frames) for shot in shots]


def _over_frames(
    work: Callable[[int, av.VideoFrame, VideoReformatter], Result], frames: Iterator[tuple[int, av.VideoFrame]]
) -> Iterator[Result]:
    """In parallel, but a few at a time, since frames are large. A reformatter is slow to make, and not thread-safe."""
    reformatters = [VideoReformatter() for _ in range(_AT_ONCE)]
    while batch := [(*each, reformatter) for reformatter, each in zip(reformatters, frames, strict=False)]:
        yield from in_parallel(lambda arguments: work(*arguments), batch)


def choose_frames(
    travel: np.ndarray, sharpnesses: np.ndarray, count: int | None = None, panorama: bool = False
) -> list[int]:
    """Cut the travel into `count` equal stretches, and take the sharpest frame of each that has any."""
    if len(travel) == 0 or travel[-1] == 0:
        return []
    count = count or int(np.clip(travel[-1] / _STRIDE, *(_PANORAMAS if panorama else (_FEWEST, _MOST))))
    moves = np.diff(travel, prepend=0)
    for _ in range(_ROUNDS):  # A cut or a fade would take up many stretches, which hold no frames.
        moves = np.minimum(moves, moves.sum() / min(count, np.count_nonzero(moves)))
    place = moves.cumsum() / moves.sum() * count
    stretch = np.minimum(place.astype(int), count - 1)
    merit = sharpnesses * (1 - 0.5 * (place - stretch - 0.5) ** 2)  # Of two equals, the one nearer the middle.
    return [
        int(run[merit[run].argmax()]) for run in np.split(np.arange(len(travel)), np.diff(stretch).nonzero()[0] + 1)
    ]


def _survey(video: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """The travel and the sharpness of every frame, and whether they are panoramas."""

    def glance(_: int, frame: av.VideoFrame, reformatter: VideoReformatter) -> tuple[np.ndarray, float, bool, bool]:
        pixels = reformatter.reformat(frame, width, height, "gray", interpolation="AREA", threads=1).to_ndarray()
        grey = Image.fromarray(pixels)
        return _thumbnail(grey), sharpness(grey), wraps_round(pixels), is_unstitched(pixels[::4, ::4])

    frames = decoded_frames(video, "Choosing frames")
    if (first := next(frames, None)) is None:
        return np.empty(0), np.empty(0), False
    width, height = fitted((first.width, first.height), SHARPNESS_SIZE)  # A stream may change its size.
    moves, sharpnesses, wraps, circles, anchors = [], [], 0, 0, deque[np.ndarray](maxlen=_ANCHORS)
    for thumbnail, sharp, does_wrap, has_circles in _over_frames(glance, enumerate(chain([first], frames))):
        moves.append(_move(anchors, thumbnail))
        if moves[-1] or not anchors:
            anchors.appendleft(thumbnail)
        sharpnesses.append(sharp)
        wraps, circles = wraps + does_wrap, circles + has_circles
    if 2 * circles > len(moves):
        raise RayloomError(f"{video} {UNSTITCHED}")
    return np.cumsum(_spread_out(np.array(moves))), np.array(sharpnesses), 2 * wraps > len(moves)


def _move(anchors: Sequence[np.ndarray], thumbnail: np.ndarray) -> float:
    """The distance from the first and latest of the anchors, or 0 if the picture is like any of them."""
    distances = (_distance(anchor, thumbnail) for anchor in anchors)
    move = next(distances, 0.0)
    return move if all(distance >= _SMALLEST_MOVE for distance in chain([move], distances)) else 0.0


def _spread_out(moves: np.ndarray) -> np.ndarray:
    """A slow camera needs many frames for a move that shows, so they share it.

    No more of them share one than usual, so that a pause before it gets none.
    """
    ends = np.flatnonzero(moves)
    if len(ends) < MIN_SHOTS:
        return moves
    gaps, spread = np.diff(ends, prepend=0), np.zeros(len(moves))
    for end, frames in zip(ends, np.minimum(gaps, np.median(gaps)).astype(int), strict=True):
        spread[end - frames + 1 : end + 1] = moves[end] / frames
    return spread


def _thumbnail(grey: Image.Image) -> np.ndarray:
    """Smooth, so that small moves change it in proportion, and of unit contrast, so that exposure does not."""
    size = np.maximum(fitted(grey.size, _THUMBNAIL_SIZE), 2).tolist()
    pixels = gaussian_filter(np.asarray(grey.resize(size, Image.Resampling.BOX), np.float32), 1)
    return (pixels - pixels.mean()) / (pixels.std() + 1)  # A blank frame has no contrast.


def _distance(before: np.ndarray, after: np.ndarray) -> float:
    """The mean shift that explains a change: brightness changes by its slope times the shift."""
    slope = np.abs(np.gradient(before + after)).mean() / 2
    return float(np.abs(after - before).mean() / (slope + 1e-2) / _THUMBNAIL_SIZE)  # A blank frame has no slope.
