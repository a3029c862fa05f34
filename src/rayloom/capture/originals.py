"""Which files in a folder are photos. Cameras and apps put much else beside them, and some shots twice."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import IFD
from PIL.ExifTags import Base as Tag

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.threads import in_parallel
from rayloom.capture.shots import MIN_SHOTS
from rayloom.scenes.folders import IMAGE_SUFFIXES, SIDE_NAME, SYSTEM_FOLDER, files_in
from rayloom.scenes.images import DEVELOP_RAW, RAW_SUFFIXES, opened, read_thumbnail
from rayloom.scenes.scene import check_image_count, counting_order, folded_name

VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
_RETOUCHED = r"edit(?:ed|s)?|corrected|undistorted|rectified|processed|enhanced"
_VERSION = re.compile(rf"(?<=^img_)e(?=\d)|[-_ ](?:{_RETOUCHED})$|~\d$")  # As IMG_E1234, or IMG_1234-edited.
_COPY = re.compile(r"(?: -)? copy(?: \d+)?$| ?\(\d+\)$")  # Windows also numbers different photos so.
_SMALL = 1 / 8  # Of the largest namesake's pixels.
_THUMBNAIL = 640 * 480  # A picture with more pixels may be a lesser camera's, or a video's frame.
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # What JPEG keeps best.
_GLANCE = 32  # Pixels a side.
_ALIKE = 0.8  # The correlation that another tone curve or a corrected lens keeps.
_IDENTICAL = 0.4  # The largest difference, in standard deviations, that compressing and resizing make.


def find_photos(folder: Path, skip: Callable[[Path], bool]) -> list[Path]:
    """The photos in and below `folder`, by name, each shot once. `skip` picks folders to leave out."""
    files = list(_files(folder, skip))
    raw = [file for file in files if file.suffix.lower() in RAW_SUFFIXES]
    pictures = [file for file in files if file.suffix.lower() not in RAW_SUFFIXES]
    photos = _without_side_files(pictures, folder)
    check_image_count(len(photos))
    photos = _once_each(photos)
    developed = {folded_name(photo.stem) for photo in photos}
    undeveloped = [file for file in raw if folded_name(file.stem) not in developed]
    if len(undeveloped) > len(photos):
        raise RayloomError(
            f"{folder} has {len(undeveloped)} RAW files, such as {undeveloped[0].name}, and those cannot be read. "
            + DEVELOP_RAW
        )
    if len(photos) < MIN_SHOTS:
        videos = files_in(folder, VIDEO_SUFFIXES)
        remedy = f"To use a video, name the file: {videos[0]}" if videos else "Take 50 or more that overlap."
        raise RayloomError(
            f"{folder} has too few photos: {len(photos)}, where poses need at least {MIN_SHOTS}. {remedy}"
        )
    if undeveloped:
        log.warning("Leaving out %d RAW files, such as %s. %s", len(undeveloped), undeveloped[0].name, DEVELOP_RAW)
    return photos


def _files(folder: Path, skip: Callable[[Path], bool]) -> Iterator[Path]:
    visited = set()
    for name, subfolders, _ in os.walk(folder, followlinks=True):
        parent = Path(name)
        if parent.resolve() in visited:  # Links may lead in a circle.
            subfolders.clear()
            continue
        visited.add(parent.resolve())
        wanted = (each for each in subfolders if not _is_derived(parent / each) and not skip(parent / each))
        subfolders[:] = sorted(wanted, key=counting_order)
        files = (path for path in files_in(parent, IMAGE_SUFFIXES + RAW_SUFFIXES) if not path.is_dir())
        yield from sorted(files, key=lambda path: counting_order(path.name))


def _is_derived(folder: Path) -> bool:
    """Hidden, another program's own, or smaller copies of `images`."""
    smaller = re.fullmatch(r"images_\d+(x\d+)?", folder.name) and (folder.parent / "images").is_dir()
    return bool(smaller or SYSTEM_FOLDER.fullmatch(folder.name))


def _without_side_files(pictures: Sequence[Path], folder: Path) -> list[Path]:
    """A name such as mask_01.jpg marks a side file only among photos, since the subject may be a mask."""

    def is_marked(file: Path) -> bool:
        return any(map(SIDE_NAME.search, (*file.relative_to(folder).parent.parts, file.stem)))

    marked = set(filter(is_marked, pictures))
    if len(plain := [file for file in pictures if file not in marked]) < MIN_SHOTS:
        return list(pictures)
    usual = _header(plain[len(plain) // 2]).pixels if marked else 0
    side = {file for file in marked if not ((header := _header(file)).time and header.pixels >= usual / 2)}
    return _without(pictures, side, "side files")


def _once_each(photos: Sequence[Path]) -> list[Path]:
    namesakes = defaultdict(list)
    for photo in photos:
        namesakes[_COPY.sub("", _shot_name(photo))].append(photo)
    repeats = in_parallel(_repeats, [files for files in namesakes.values() if len(files) > 1])
    return _without(photos, {file for files in repeats for file in files}, "copies and maps of other photos")


def _without(files: Sequence[Path], left_out: set[Path], kind: str) -> list[Path]:
    if left_out:
        log.info("Leaving out %d %s, such as %s.", len(left_out), kind, min(left_out))
    return [file for file in files if file not in left_out]


def _shot_name(file: Path) -> str:
    return _VERSION.sub("", folded_name(file.stem))


def _repeats(namesakes: Sequence[Path]) -> list[Path]:
    """All but the best file of each shot. Namesakes may be different shots: the cameras of a rig count alike."""
    headers, glance = {file: _header(file) for file in namesakes}, cache(_glance)
    readable = (file for file in namesakes if headers[file].pixels)  # The others are reported when they are read.
    ranked = sorted(readable, key=lambda file: (headers[file].grey, -headers[file].pixels, len(str(file))))

    def is_small(file: Path) -> bool:
        return headers[file].pixels < _SMALL * headers[ranked[0]].pixels

    def is_same_shot(a: Path, b: Path) -> bool:
        if len({headers[a].time, headers[b].time} - {None}) > 1:
            return False
        apart = " ".join(set(a.parent.parts) ^ set(b.parent.parts))
        is_derived = not apart or re.search(_RETOUCHED, apart, re.IGNORECASE) or is_small(a)
        if _shot_name(a) == _shot_name(b) and is_derived:
            return bool(np.mean(glance(a) * glance(b)) > _ALIKE)
        return bool(glance(a).any() and abs(glance(a) - glance(b)).max() < _IDENTICAL)

    kept: list[Path] = []
    for file in ranked:
        own, best = headers[file], headers[ranked[0]]
        is_map = own.grey > best.grey or (is_small(file) and own.pixels <= _THUMBNAIL)
        if not (is_map or any(is_same_shot(file, other) for other in kept)):
            kept.append(file)
    return [file for file in ranked if file not in kept]


class _Header(NamedTuple):
    pixels: int = 0
    grey: bool = False
    time: str | None = None  # When a camera took it.


def _header(file: Path) -> _Header:
    with suppress(RayloomError), opened(file) as image:
        time = Image.Image.getexif(image).get_ifd(IFD.Exif).get(Tag.DateTimeOriginal)
        return _Header(image.width * image.height, Image.getmodebase(image.mode) == "L", time)
    return _Header()


def _glance(file: Path) -> np.ndarray:
    """Its brightness at a very small size, with a mean of 0 and a deviation of 1."""
    grey = Image.fromarray(read_thumbnail(file, 4 * _GLANCE, upright=True) @ _LUMA)
    values = np.asarray(grey.resize((_GLANCE, _GLANCE), Image.Resampling.BILINEAR))
    return (values - values.mean()) / (values.std() + 1e-3)  # A blank picture has no deviation.
