"""From a folder of photos to shots."""

import io
import math
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import pillow_heif
from PIL import Image, ImageCms
from PIL.ExifTags import Base as Tag

from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes, require_memory
from rayloom.base.progress import log, progress_bar
from rayloom.base.threads import in_parallel, thread_count, using_threads
from rayloom.capture.shots import MIN_SHOTS, Shot, sharpness, shrunk, write_shot
from rayloom.scenes.folders import IMAGE_SUFFIXES, files_in
from rayloom.scenes.images import Size, image_size, read_metadata, read_rgba
from rayloom.scenes.scene import check_image_count, counting_order, view_names

pillow_heif.register_heif_opener()

_PHOTO_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif", ".hif", ".avif")
_VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi")
_LENS_TAGS = (Tag.Make, Tag.Model, Tag.LensModel, Tag.FocalLength, Tag.FocalLengthIn35mmFilm, Tag.DigitalZoomRatio)
_FULL_FRAME_DIAGONAL = math.hypot(36, 24)
_BYTES_PER_PIXEL = 20  # A photo is decoded, turned, converted and copied before it shrinks.


def find_photos(folder: Path, skip: Callable[[Path], bool]) -> list[Path]:
    """The photos in and below `folder`, by name, apart from hidden or derived folders and those that `skip` picks."""
    photos, visited = [], set()
    for name, subfolders, _ in os.walk(folder, followlinks=True):
        parent = Path(name)
        if parent.resolve() in visited:  # Links may lead in a circle.
            subfolders.clear()
            continue
        visited.add(parent.resolve())
        wanted = (each for each in subfolders if not _is_derived(parent / each) and not skip(parent / each))
        subfolders[:] = sorted(wanted, key=counting_order)
        files = (path for path in files_in(parent, _PHOTO_SUFFIXES) if not path.is_dir())
        photos += sorted(files, key=lambda path: counting_order(path.name))
        check_image_count(len(photos))
    if len(photos) < MIN_SHOTS:
        videos = files_in(folder, _VIDEO_SUFFIXES)
        remedy = (
            f"To use a video, name the file: {videos[0]}" if videos else "Take 50 or more, walking round the subject."
        )
        raise RayloomError(
            f"{folder} has too few photos: {len(photos)}, where poses need at least {MIN_SHOTS}. {remedy}"
        )
    return photos


def _is_derived(folder: Path) -> bool:
    """Hidden, or what data sets keep beside their `images`: smaller copies, masks and depth maps."""
    beside_images = (
        re.fullmatch(r"images_\d+|(masks?|depths?)(_\d+)?", folder.name) and (folder.parent / "images").is_dir()
    )
    return folder.name.startswith(".") or bool(beside_images)


def copy_photos(photos: Sequence[Path], root: Path, folder: Path, longest: int) -> list[Shot]:
    sizes = [image_size(photo, upright=True) for photo in photos]  # Also finds most broken files before any work.
    if (largest := max(map(max, sizes))) > longest:
        log.info("Shrinking the copies from %d to %d pixels on the long side; `size=` changes that.", largest, longest)
    sources = [photo.relative_to(root) for photo in photos]
    names = view_names(sources)
    with progress_bar("Reading photos") as report, using_threads(_threads_that_fit(photos, sizes)):

        def copy(index: int) -> Shot:
            report(index / len(photos))
            return _copied(root, sources[index], folder, names[index], longest)

        return in_parallel(copy, range(len(photos)))


def _threads_that_fit(photos: Sequence[Path], sizes: Sequence[Size]) -> int:
    pixels, largest = max(zip(map(math.prod, sizes), photos, strict=True))
    require_memory(f"Reading {largest}", need := pixels * _BYTES_PER_PIXEL, "Shrink it.")
    return min(thread_count(), max(1, available_bytes() // need))


def _copied(root: Path, source: Path, folder: Path, name: str, longest: int) -> Shot:
    tags, profile = read_metadata(root / source)
    rgba = read_rgba(root / source, upright=True)
    opaque = rgba[..., 3].min() == 255  # Pillow resizes much faster without alpha.
    picture = _in_srgb(shrunk(Image.fromarray(rgba).convert("RGB" if opaque else "RGBA"), longest), profile)
    # Without tags, a folder is the best hint of which photos came from one camera.
    lens = [str(tags[tag]) for tag in _LENS_TAGS if tag in tags] or [source.parent.as_posix()]
    return Shot(
        file=write_shot(picture, folder, name),
        source=_printable(source.as_posix()),
        size=picture.size,
        lens=_printable(" ".join(lens)),
        focal=_recorded_focal(tags, picture.size),
        sharpness=sharpness(picture),
    )


def _in_srgb(picture: Image.Image, profile: bytes | None) -> Image.Image:
    """Phones shoot in Display P3, which looks dull once its profile is gone."""
    if profile:
        with suppress(ImageCms.PyCMSError):  # Broken, or for grey or CMYK values that are RGB by now.
            ImageCms.profileToProfile(picture, io.BytesIO(profile), ImageCms.createProfile("sRGB"), inPlace=True)
    return picture


def _recorded_focal(tags: dict[int, Any], size: Size) -> float | None:
    millimetres = tags.get(Tag.FocalLengthIn35mmFilm)
    if not (isinstance(millimetres, Real) and 8 <= float(millimetres) <= 1000):  # 0 stands for unknown.
        return None
    return float(millimetres) / _FULL_FRAME_DIAGONAL * math.hypot(*size)


def _printable(text: str) -> str:
    """File names may hold bytes that are not text, and JSON may not."""
    return text.encode(errors="replace").decode()
