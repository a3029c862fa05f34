"""The three files of a COLMAP model, as text or binary. Nothing here knows where the images are.

pycolmap is not used for this: it needs a process of its own, and its text reader cuts names at spaces.
"""

import mmap
import struct
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.scenes.reading import about
from rayloom.scenes.scene import check_image_count

Record = TypeVar("Record")

# In the order of their ids, with parameters named as `Camera` has them wherever its lens model has them.
MODELS = {
    "SIMPLE_PINHOLE": "f cx cy",
    "PINHOLE": "fx fy cx cy",
    "SIMPLE_RADIAL": "f cx cy k1",
    "RADIAL": "f cx cy k1 k2",
    "OPENCV": "fx fy cx cy k1 k2 p1 p2",
    "OPENCV_FISHEYE": "fx fy cx cy k1 k2 k3 k4",
    "FULL_OPENCV": "fx fy cx cy k1 k2 p1 p2 k3 d1 d2 d3",
    "FOV": "fx fy cx cy omega",
    "SIMPLE_RADIAL_FISHEYE": "f cx cy k1",
    "RADIAL_FISHEYE": "f cx cy k1 k2",
    "THIN_PRISM_FISHEYE": "fx fy cx cy k1 k2 p1 p2 k3 k4 s1 s2",
    "RAD_TAN_THIN_PRISM_FISHEYE": "fx fy cx cy k0 k1 k2 k3 k4 k5 p0 p1 s0 s1 s2 s3",
    "SIMPLE_DIVISION": "f cx cy k",
    "DIVISION": "fx fy cx cy k",
    "SIMPLE_FISHEYE": "f cx cy",
    "FISHEYE": "fx fy cx cy",
    "EUCM": "fx fy cx cy alpha beta",
    "EQUIRECTANGULAR": "w h",
}
POINT = np.dtype([("position", "<f8", 3), ("error", "<f8"), ("track_length", "<u8")])

_STORED_POINT = np.dtype([("id", "<u8"), ("position", "<f8", 3), ("colour", "u1", 3), *POINT.descr[1:]])
_COUNT, _CAMERA, _IMAGE = struct.Struct("<Q"), struct.Struct("<IiQQ"), struct.Struct("<I7dI")
_OBSERVATION_BYTES, _TRACK_ENTRY_BYTES = 24, 8
_LONGEST_POSE_LINE = 8192


class ColmapCamera(NamedTuple):
    model: str
    width: int
    height: int
    params: tuple[float, ...]


class ColmapImage(NamedTuple):
    name: str
    camera_id: int
    pose: tuple[float, ...]  # camera_from_world: a quaternion w x y z, then a translation.


def read_cameras(path: Path) -> dict[int, ColmapCamera]:
    with about(path):
        if path.suffix == ".bin":
            return dict(_binary_cameras(path))
        return dict(_text_records(path, _text_camera, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS"))


def read_images(path: Path) -> list[ColmapImage]:
    with about(path):
        if path.suffix == ".bin":
            return list(_binary_images(path))
        images = []
        for image in filter(None, _text_records(path, _text_image, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")):
            images.append(image)
            check_image_count(len(images))
        return images


def read_points(path: Path) -> np.ndarray:
    """Records with at least the fields of `POINT`."""
    with about(path):
        if path.suffix == ".bin":
            return _binary_points(path)
        return np.fromiter(_text_records(path, _text_point, "POINT3D_ID X Y Z R G B ERROR TRACK"), POINT)


def _parameter_count(model: str) -> int:
    if model not in MODELS:
        raise RayloomError(f"The camera model {model:.40} is unknown. Run COLMAP's image_undistorter on the scene.")
    return len(MODELS[model].split())


def _text_records(path: Path, parse: Callable[[str], Record], form: str) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(map(str.strip, file), 1):
            if not line or line.startswith("#"):
                continue
            try:
                yield parse(line)
            except ValueError:
                raise RayloomError(f"Line {number} is not {form}: {line[:40]!r}. Export the model again.") from None
            except RayloomError as error:
                raise RayloomError(f"Line {number}: {error}") from None


def _text_camera(line: str) -> tuple[int, ColmapCamera]:
    identity, model, width, height, *params = line.split()
    number, size = int(identity), (int(width), int(height))
    if len(params) != (count := _parameter_count(model)):
        raise RayloomError(f"{model} has {count} parameters, not {len(params)}. Correct it, or export the model again.")
    return number, ColmapCamera(model, *size, tuple(map(float, params)))


def _text_image(line: str) -> ColmapImage | None:
    """None for a line of observations. They are told by their form, since files made by scripts often omit them."""
    if len(line) > _LONGEST_POSE_LINE or (len(words := line.split()) % 3 == 0 and _are_ids(words[2::3])):
        return None
    identity, qw, qx, qy, qz, tx, ty, tz, camera, name = line.split(maxsplit=9)
    int(identity)  # Fails for observations that were cut short.
    return ColmapImage(name, int(camera), tuple(map(float, (qw, qx, qy, qz, tx, ty, tz))))


def _are_ids(words: list[str]) -> bool:
    return all(word.removeprefix("-").isdecimal() for word in words)


def _text_point(line: str) -> tuple[tuple[float, float, float], float, int]:
    _, x, y, z, _, _, _, error, *track = line.split()
    return (float(x), float(y), float(z)), float(error), len(track) // 2


@contextmanager
def _binary_records(path: Path) -> Iterator[tuple[mmap.mmap, int]]:
    """The file's bytes, mapped so that what is skipped is never read, and the count that they open with."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            yield content, _COUNT.unpack_from(content)[0]
    except (struct.error, ValueError, OverflowError):
        raise RayloomError("It is cut short or damaged. Copy it again, or export the model again.") from None


def _check_end(content: mmap.mmap, offset: int) -> None:
    if offset != len(content):
        raise ValueError("The records do not end with the file.")


def _binary_cameras(path: Path) -> Iterator[tuple[int, ColmapCamera]]:
    names, offset = dict(enumerate(MODELS)), _COUNT.size
    with _binary_records(path) as (content, count):
        for _ in range(count):
            identity, model_id, width, height = _CAMERA.unpack_from(content, offset)
            model = names.get(model_id, f"number {model_id}")
            params = struct.unpack_from(f"<{_parameter_count(model)}d", content, offset + _CAMERA.size)
            offset += _CAMERA.size + 8 * len(params)
            yield identity, ColmapCamera(model, width, height, params)
        _check_end(content, offset)


def _binary_images(path: Path) -> Iterator[ColmapImage]:
    offset = _COUNT.size
    with _binary_records(path) as (content, count):
        if count * _IMAGE.size < len(content):  # A count that the file has no room for is damage, found below.
            check_image_count(count)
        for _ in range(count):
            _, *pose, camera = _IMAGE.unpack_from(content, offset)
            start = offset + _IMAGE.size
            if (end := content.find(b"\0", start)) < 0:
                raise ValueError("A name has no end.")
            offset = end + 1 + _COUNT.size + _OBSERVATION_BYTES * _COUNT.unpack_from(content, end + 1)[0]
            yield ColmapImage(content[start:end].decode(errors="surrogateescape"), camera, tuple(pose))
        _check_end(content, offset)


def _binary_points(path: Path) -> np.ndarray:
    """Tracks vary in length, so only the walk from record to record is a loop. NumPy then gathers the fields."""
    starts, offset, size = array("q"), _COUNT.size, _STORED_POINT.itemsize
    with _binary_records(path) as (content, count):
        for _ in range(count):
            starts.append(offset)
            offset += size + _TRACK_ENTRY_BYTES * _COUNT.unpack_from(content, offset + size - _COUNT.size)[0]
        _check_end(content, offset)
        if count == 0:
            return np.empty(0, POINT)
        stored = np.ndarray(len(content) - size + 1, f"V{size}", content, strides=1)[np.asarray(starts)]
    return stored.view(_STORED_POINT)
