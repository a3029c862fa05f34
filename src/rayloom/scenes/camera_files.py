"""Cameras to render from: those of any scene, with or without its images, or a nerfstudio camera path."""

import math
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from rayloom.base.errors import RayloomError, explained
from rayloom.base.progress import log
from rayloom.geometry.cameras import Camera, swap_opengl_axes
from rayloom.scenes.folders import FileFinder
from rayloom.scenes.images import Size, image_size
from rayloom.scenes.layouts.nerf_json import SINGLE_FILE
from rayloom.scenes.layouts.transforms import Transforms, camera_of, intrinsics_of, read_json
from rayloom.scenes.readers import load_scene
from rayloom.scenes.reading import about
from rayloom.scenes.scene import MAX_IMAGES, view_names

Checked = TypeVar("Checked", bound=BaseModel)

_FRAME_FILE = "dataparser_transforms.json"  # How nerfstudio moved the scene before it trained.
_Row = Annotated[list[float], Field(min_length=4, max_length=4)]
_Rows = Annotated[list[_Row], Field(min_length=3, max_length=4)]


class _Finite(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _PathCamera(_Finite):
    camera_to_world: Annotated[list[float], Field(min_length=16, max_length=16)]
    fov: Annotated[float, Field(gt=1e-6, lt=180)]  # Vertical, in degrees.


class _CameraPath(_Finite):
    camera_path: Annotated[list[_PathCamera], Field(min_length=1, max_length=MAX_IMAGES)]
    render_width: PositiveInt
    render_height: PositiveInt
    camera_type: Literal["perspective", "fisheye"] = "perspective"
    fps: PositiveFloat | None = None
    seconds: PositiveFloat | None = None
    crop: Any = None


class _TrainingFrame(_Finite):
    transform: _Rows
    scale: PositiveFloat


class _Applied(_Finite):
    applied_transform: _Rows = Field(default_factory=lambda: np.eye(4).tolist())


class CameraFile(NamedTuple):
    cameras: dict[str, Camera]
    fps: float | None = None
    times: Mapping[str, float | None] = {}  # By the cameras' names.


def read_cameras(path: Path, size: Size, scene: Path | None) -> CameraFile:
    """`size` serves for frames that state none and have no image. `scene` is where the model's own poses came from."""
    if not (path.is_file() and path.suffix.lower() == ".json"):
        loaded = load_scene(path)
        views = (*loaded.train, *loaded.test)
        names = view_names([PurePosixPath(f"{view.name}.png") for view in views])
        named = dict(zip(names, views, strict=True))
        times = {name: view.time for name, view in named.items()}
        return CameraFile({name: view.camera for name, view in named.items()}, times=times)
    with about(path):
        content = read_json(path)
        if "camera_path" not in content:
            cameras_by_name = _frames(transforms := _checked(Transforms, content), path.parent, size)
            times = {name: frame.time for name, frame in zip(cameras_by_name, transforms.frames, strict=True)}
            return CameraFile(cameras_by_name, times=times)
        flight = _checked(_CameraPath, content)
    if flight.crop:
        log.warning("%s has a crop, which is not applied. Crop the model with `rayloom edit`.", path)
    world_from_path = _world_from_path(path.with_name(_FRAME_FILE), scene)
    with about(path):
        cameras = [_camera(flight, entry).moved(world_from_path) for entry in flight.camera_path]
    return CameraFile(numbered(cameras), flight.fps or (flight.seconds and len(cameras) / flight.seconds))


def numbered(cameras: list[Camera]) -> dict[str, Camera]:
    return {f"{index:05}": camera for index, camera in enumerate(cameras)}


def _checked(kind: type[Checked], content: dict[str, Any]) -> Checked:
    with explained("", "Correct it, or export the file again."):
        return kind.model_validate(content)


def _frames(transforms: Transforms, folder: Path, size: Size) -> dict[str, Camera]:
    if not (listed := [frame.file_path for frame in transforms.frames]):
        raise RayloomError("It has no frames. List the cameras under 'frames'.")
    files = FileFinder.for_listed(folder, listed).images(listed)
    names = view_names([file or PurePosixPath(path) for file, path in zip(files, listed, strict=True)])
    return {
        name: camera_of(intrinsics_of(frame, transforms), frame.transform_matrix, image_size(file) if file else size)
        for name, frame, file in zip(names, transforms.frames, files, strict=True)
    }


def _camera(flight: _CameraPath, entry: _PathCamera) -> Camera:
    width, height = flight.render_width, flight.render_height
    focal = height / 2 / math.tan(math.radians(entry.fov) / 2)
    pose = swap_opengl_axes(np.reshape(entry.camera_to_world, (4, 4)))
    return Camera(pose, width, height, focal, focal, width / 2, height / 2, flight.camera_type)


def _world_from_path(frame_file: Path, scene: Path | None) -> np.ndarray:
    """nerfstudio's transform includes its scene file's `applied_transform`, which the poses have already had."""
    if not frame_file.is_file():
        return np.eye(4)
    applied = _Applied()
    if scene and (scene_file := scene if scene.suffix == ".json" else scene / SINGLE_FILE).is_file():
        with about(scene_file):
            applied = _checked(_Applied, read_json(scene_file))
    with about(frame_file):
        frame = _checked(_TrainingFrame, read_json(frame_file))
        path_from_original = np.vstack([frame.scale * np.array(frame.transform[:3]), (0, 0, 0, 1)])
        if not np.linalg.det(path_from_original) > 0:
            raise RayloomError("Its transform is flat or mirrored. Copy it from nerfstudio's run again.")
    log.info("Taking the path out of nerfstudio's frame by %s.", frame_file)
    return np.vstack([applied.applied_transform[:3], (0, 0, 0, 1)]) @ np.linalg.inv(path_from_original)
