"""The layout of the original NeRF's Blender scenes: transforms_<split>.json, with poses in OpenGL's camera axes."""

import json
import logging
import math
import os.path
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, field_validator

from rayloom.base.errors import RayloomError, explained
from rayloom.base.files import new_folder, write_atomically
from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import MAX_PIXELS, Camera, swap_opengl_axes
from rayloom.scenes.images import Size, image_size, write_png
from rayloom.scenes.scene import Scene, View, check_image_count, view_names

TRAIN_FILE = "transforms_train.json"
MAX_JSON_BYTES = 256 * 2**20
_TEST_FILES = ("transforms_test.json", "transforms_val.json")
_SUFFIXES = ("", ".png", ".jpg", ".jpeg", ".PNG", ".JPG", ".JPEG")
_DISTORTION = ("k1", "k2", "k3", "k4", "k5", "k6", "p1", "p2")
_PROJECTIONS = ("is_fisheye", "latlong", "equirectangular", "orthographic")
_PINHOLE_UNLESS_DISTORTED = {"PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"}
_MISSING_NAMED = 20

_Angle = Annotated[float, Field(gt=1e-9)]
_Side = Annotated[int, Field(gt=0, le=MAX_PIXELS)]


class _Lens(BaseModel):
    """Intrinsics as instant-ngp and nerfstudio spell them, for a whole file or for one frame."""

    model_config = ConfigDict(allow_inf_nan=False)

    camera_angle_x: _Angle | None = None
    camera_angle_y: _Angle | None = None
    fl_x: PositiveFloat | None = None
    fl_y: PositiveFloat | None = None
    cx: float | None = None
    cy: float | None = None
    w: _Side | None = None
    h: _Side | None = None
    camera_model: str | None = None
    k1: float | None = None
    k2: float | None = None
    k3: float | None = None
    k4: float | None = None
    k5: float | None = None
    k6: float | None = None
    p1: float | None = None
    p2: float | None = None
    distortion_params: list[float] | None = None
    is_fisheye: bool | None = None
    latlong: bool | None = None
    equirectangular: bool | None = None
    orthographic: bool | None = None

    @field_validator("camera_angle_x", "camera_angle_y")
    @classmethod
    def _in_radians(cls, angle: float | None) -> float | None:
        if angle is not None and angle >= math.pi:
            raise ValueError(f"{angle:g} is not below pi; the angle must be in radians, not degrees")
        return angle


class _Frame(_Lens):
    file_path: str = Field(min_length=1)
    transform_matrix: list[list[float]]

    @field_validator("transform_matrix")
    @classmethod
    def _four_columns(cls, rows: list[list[float]]) -> list[list[float]]:
        if any(len(row) != 4 for row in rows):
            raise ValueError("every row must have four numbers")
        return rows


class _Transforms(_Lens):
    frames: list[_Frame]

    @field_validator("frames", mode="before")
    @classmethod
    def _not_too_many(cls, frames: object) -> object:
        if isinstance(frames, list):
            check_image_count(len(frames))
        return frames


def read_blender(folder: Path) -> Scene:
    """Read the poses and the images' headers. The validation split tests only where there is no test split."""
    folder = folder.resolve()
    test_file = next((folder / name for name in _TEST_FILES if (folder / name).is_file()), None)
    train, missing = _read_split(folder / TRAIN_FILE)
    if missing and not train:
        raise RayloomError(
            f"{folder / TRAIN_FILE}: none of its {len(missing)} images exists. Tried {folder / missing[0]}, also with "
            ".png and .jpg added. Make each file_path relative to that file's folder."
        )
    if not train:
        raise RayloomError(f"{folder / TRAIN_FILE} has no frames. List the training images under 'frames'.")
    test, missing_test = _read_split(test_file) if test_file else ([], [])
    if missing := missing + missing_test:
        _warn_of_missing(folder, missing, len(train) + len(test) + len(missing))
    with _about(folder):
        return Scene(train, test, folder)


def write_blender(scene: Scene, folder: Path) -> None:
    """Write `scene` so that `read_blender` gives it back."""
    with new_folder(folder) as target:
        _write_split(scene.train, target, "train")
        _write_split(scene.test, target, "test")  # Even if empty, so that an older test split cannot outlive its scene.


@contextmanager
def _about(subject: object) -> Iterator[None]:
    try:
        yield
    except RayloomError as error:
        raise RayloomError(f"{subject}: {error}") from None


def _read_split(path: Path) -> tuple[list[View], list[PurePosixPath]]:
    """The views whose images exist, and the listed paths of the rest."""
    transforms = _read_transforms(path)
    listed = [PurePosixPath(frame.file_path.replace("\\", "/")) for frame in transforms.frames]
    files = {index: file for index, entry in enumerate(listed) if (file := _find_image(path.parent, entry))}
    views = []
    for (index, file), name in zip(files.items(), view_names(list(files.values())), strict=True):
        with _about(f"{path}, frame {index}"):
            views.append(_view(name, file, transforms.frames[index], transforms))
    return views, [entry for index, entry in enumerate(listed) if index not in files]


def _read_transforms(path: Path) -> _Transforms:
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise RayloomError(f"{path} is over the limit of 256 MB of JSON. List fewer frames.")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise RayloomError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise RayloomError(f"{path} is not valid JSON: {error}. Correct it, or export it again as UTF-8.") from None
    if not isinstance(content, dict):
        raise RayloomError(f"{path} must hold one JSON object, with camera_angle_x and frames. Export it again.")
    with _about(path), explained("", "Correct it, or export the file again."):
        return _Transforms.model_validate(content)


def _find_image(folder: Path, listed: PurePosixPath) -> Path | None:
    """Suffixes are added, never swapped, because names have dots. Some tools list paths from a folder further up."""
    bases = [folder, *(up for k, up in enumerate(folder.parents, 1) if listed.parts[:k] == folder.parts[-k:])]
    candidates = (f"{base / listed}{suffix}" for base in bases for suffix in _SUFFIXES)
    # Unlike Path.is_file, this does not raise for a name that is too long to exist.
    return next(map(Path, filter(os.path.isfile, candidates)), None)


def _warn_of_missing(folder: Path, missing: Sequence[PurePosixPath], listed: int) -> None:
    names = ", ".join(map(str, missing[:_MISSING_NAMED]))
    if len(missing) > _MISSING_NAMED:
        names += f" and {len(missing) - _MISSING_NAMED} more"
    logging.getLogger("rayloom").warning(
        "%s: skipping %d of %d frames, whose images are missing: %s.", folder, len(missing), listed, names
    )


def _view(name: str, file: Path, frame: _Frame, shared: _Lens) -> View:
    lens = _merged(frame, shared)
    _check_pinhole(lens)
    size = image_size(file)
    declared = _declared_size(lens, size)
    upright = not _same_shape(declared, size)
    if upright:
        size = image_size(file, upright=True)
    if not _same_shape(declared, size):
        raise RayloomError(
            f"{file.name} is {size[0]}x{size[1]}, but w and h say {declared[0]}x{declared[1]}. "
            "Use the images that the poses were made for, neither turned nor cropped."
        )
    return View(name, _camera(lens, frame.transform_matrix, *declared).resized(*size), file, upright=upright)


def _merged(frame: _Lens, shared: _Lens) -> _Lens:
    """The frame's values over the file's. An angle in the frame also overrides a focal length in the file."""
    own = {key: value for key in _Lens.model_fields if (value := getattr(frame, key)) is not None}
    overridden = {f"fl_{axis}": None for axis in "xy" if f"camera_angle_{axis}" in own}
    return shared.model_copy(update=overridden | own)


def _check_pinhole(lens: _Lens) -> None:
    found = [f"{key} = {value}" for key in (*_PROJECTIONS, *_DISTORTION) if (value := getattr(lens, key))]
    if any(lens.distortion_params or ()):
        found.append("distortion_params")
    if lens.camera_model and lens.camera_model.upper() not in _PINHOLE_UNLESS_DISTORTED:
        found.insert(0, f"camera_model = {lens.camera_model}")
    if found:
        raise RayloomError(
            f"Distorted and non-pinhole lenses are not supported yet ({found[0]}). "
            "Undistort the images first, for example with COLMAP's image_undistorter."
        )


def _declared_size(lens: _Lens, stored: Size) -> Size:
    """The size that the intrinsics refer to. A side that is not given follows the file's shape."""
    width, height = stored
    scale = lens.w / width if lens.w else lens.h / height if lens.h else 1
    return lens.w or max(1, round(width * scale)), lens.h or max(1, round(height * scale))


def _same_shape(a: Size, b: Size) -> bool:
    """Whether one scale takes the larger to the smaller, to within the pixel that tools round either way."""
    (width, height), (large_width, large_height) = sorted([a, b], key=math.prod)
    return abs(width * large_height - height * large_width) < large_width + large_height


def _camera(lens: _Lens, opengl_pose: list[list[float]], width: int, height: int) -> Camera:
    fx = lens.fl_x or _focal(lens.camera_angle_x, width)
    fy = lens.fl_y or _focal(lens.camera_angle_y, height)
    if not (fx or fy):
        raise RayloomError("There is no focal length. Add camera_angle_x, in radians, or fl_x, in pixels.")
    cx = width / 2 if lens.cx is None else lens.cx
    cy = height / 2 if lens.cy is None else lens.cy
    return Camera(swap_opengl_axes(opengl_pose), width, height, fx or fy, fy or fx, cx, cy)


def _focal(angle: float | None, side: int) -> float:
    return side / 2 / math.tan(angle / 2) if angle else 0.0


def _write_split(views: Sequence[View], folder: Path, split: str) -> None:
    if views:
        (folder / split).mkdir(exist_ok=True)
    in_parallel(lambda view: write_png(folder / split / f"{view.name}.png", view.pixels()), views)
    # Other Blender loaders know only the shared angle.
    shared = {"camera_angle_x": 2 * math.atan(views[0].camera.width / 2 / views[0].camera.fx)} if views else {}
    content = shared | {"frames": [_frame_entry(view, split) for view in views]}
    write_atomically(folder / f"transforms_{split}.json", json.dumps(content, indent=1).encode())


def _frame_entry(view: View, split: str) -> dict[str, Any]:
    camera = view.camera
    suffix = ".png" if "." in view.name else ""  # Left off by custom, unless a part of the name could pass for it.
    return {
        "file_path": f"./{split}/{view.name}{suffix}",
        "transform_matrix": swap_opengl_axes(camera.world_from_camera).tolist(),
        "w": camera.width,
        "h": camera.height,
        "fl_x": float(camera.fx),
        "fl_y": float(camera.fy),
        "cx": float(camera.cx),
        "cy": float(camera.cy),
    }
