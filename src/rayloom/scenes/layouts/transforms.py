"""What a transforms*.json file holds, in the spellings of Blender's exporter, D-NeRF, instant-ngp and nerfstudio.

Poses are camera-to-world, in OpenGL's camera axes. Intrinsics may be given for the file, for a frame, or both.
"""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from pydantic import AllowInfNan, BaseModel, ConfigDict, Field, PositiveFloat, StringConstraints, field_validator

from rayloom.base.errors import RayloomError, explained
from rayloom.geometry.cameras import DISTORTION_TERMS, MAX_PIXELS, Camera, distortion_from, swap_opengl_axes
from rayloom.geometry.space import Triple, triple
from rayloom.scenes.images import Size
from rayloom.scenes.reading import about
from rayloom.scenes.scene import check_image_count

MAX_JSON_BYTES = 256 * 2**20

# instant-ngp allows comments.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_PERSPECTIVE_MODELS = {"PERSPECTIVE", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "OPENCV", "FULL_OPENCV"}
_FISHEYE_MODELS = {f"{kind}FISHEYE" for kind in ("", "SIMPLE_", "SIMPLE_RADIAL_", "RADIAL_", "OPENCV_", "THIN_PRISM_")}
_OTHER_PROJECTIONS = ("latlong", "equirectangular", "orthographic", "ftheta_p1")
# From a key to our term. k4 multiplies r^8 for nerfstudio, but leads the denominator in OpenCV's full model.
_TERMS = {"k1": "k1", "k2": "k2", "k3": "k3", "k4": "k4", "p1": "p1", "p2": "p2"}
_FULL_OPENCV_TERMS = _TERMS | {"k4": "d1", "k5": "d2", "k6": "d3"}
_THIN_PRISM_TERMS = _TERMS | {"sx1": "s1", "sy1": "s2"}
_WRITTEN_MODELS = {
    "perspective": {"OPENCV": _TERMS, "FULL_OPENCV": _FULL_OPENCV_TERMS},
    "fisheye": {"OPENCV_FISHEYE": _TERMS, "THIN_PRISM_FISHEYE": _THIN_PRISM_TERMS},
}

_Radians = Annotated[float, Field(gt=1e-9)]
_Degrees = Annotated[float, Field(gt=1e-7, lt=180)]
_Model = Annotated[str, StringConstraints(strip_whitespace=True, to_upper=True)]
_Side = Annotated[int, Field(gt=0, le=MAX_PIXELS)]


class Intrinsics(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    fl_x: PositiveFloat | None = None
    fl_y: PositiveFloat | None = None
    camera_angle_x: _Radians | None = None
    camera_angle_y: _Radians | None = None
    x_fov: _Degrees | None = None
    y_fov: _Degrees | None = None
    cx: float | None = None
    cy: float | None = None
    w: _Side | None = None
    h: _Side | None = None
    camera_model: _Model | None = None
    k1: float = 0
    k2: float = 0
    k3: float = 0
    k4: float = 0
    k5: float = 0
    k6: float = 0
    p1: float = 0
    p2: float = 0
    sx1: float = 0
    sy1: float = 0
    distortion_params: list[float] = Field(default_factory=list)
    is_fisheye: bool = False
    fisheye_crop_radius: PositiveFloat | None = None
    latlong: bool = False
    equirectangular: bool = False
    orthographic: bool = False
    ftheta_p1: float = 0

    @field_validator("camera_angle_x", "camera_angle_y")
    @classmethod
    def _in_radians(cls, angle: float) -> float:
        if angle >= math.pi:
            raise ValueError(f"{angle:g} is not below pi; the angle must be in radians, not degrees")
        return angle


class Frame(Intrinsics):
    file_path: str = Field(min_length=1)
    transform_matrix: list[list[Annotated[float, AllowInfNan()]]]  # Lost tracking leaves such numbers.
    mask_path: str | None = None
    time: float | None = None

    @field_validator("transform_matrix", mode="before")
    @classmethod
    def _null_as_nan(cls, rows: Any) -> Any:
        """Strict JSON has no other way to write one."""
        with suppress(TypeError):
            return [[math.nan if number is None else number for number in row] for row in rows]
        return rows

    @field_validator("transform_matrix")
    @classmethod
    def _four_columns(cls, rows: list[list[float]]) -> list[list[float]]:
        if any(len(row) != 4 for row in rows):
            raise ValueError("every row must have four numbers")
        return rows


class Transforms(Intrinsics):
    frames: list[Frame]
    ply_file_path: str | None = None
    up: Any = None  # Ours is a direction in the world. Other programs may mean something else by it.
    train_filenames: list[str] | None = None
    val_filenames: list[str] | None = None
    test_filenames: list[str] | None = None

    @field_validator("frames", mode="before")
    @classmethod
    def _not_too_many(cls, frames: object) -> object:
        if isinstance(frames, list):
            check_image_count(len(frames))
        return frames

    @property
    def stated_up(self) -> Triple | None:
        with suppress(TypeError, ValueError):
            if 0 < math.hypot(*self.up) < math.inf:
                return triple(self.up)
        return None


def read_transforms(path: Path) -> Transforms:
    with about(path), explained("", "Correct it, or export the file again."):
        return Transforms.model_validate(read_json(path))


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise RayloomError("It must hold one JSON object, with a focal length and frames. Export it again.")
    return content


def read_json_value(path: Path) -> Any:
    """A user's file, which may have comments. Its errors leave it to the caller to name it."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise RayloomError("It is over the limit of 256 MB of JSON. List fewer frames.")
    text = path.read_text(encoding="utf-8-sig")
    check_image_count(text.count('"file_path"'))  # Parsing a million frames only to count them would be slow.
    try:
        return json.loads(_STRING_OR_COMMENT.sub(r"\1", text), object_hook=_without_nulls)
    except (ValueError, RecursionError) as error:
        raise RayloomError(f"It is not valid JSON: {error}. Correct it, or export it again.") from None


def intrinsics_of(frame: Frame, shared: Intrinsics) -> Intrinsics:
    """The frame's values over the file's, however either spells a focal length or distortion."""
    own = {key: getattr(frame, key) for key in frame.model_fields_set & Intrinsics.model_fields.keys()}
    spellings = [(f"fl_{axis}", f"camera_angle_{axis}", f"{axis}_fov") for axis in "xy"]
    hidden: dict[str, Any] = {key: None for keys in spellings if own.keys() & set(keys) for key in keys}
    if own.keys() & _TERMS.keys():
        hidden["distortion_params"] = []
    return shared.model_copy(update=hidden | own)


def is_panorama(intrinsics: Intrinsics) -> bool:
    """instant-ngp's `equirectangular` is not one: its rows are spaced by the sine of the latitude."""
    return intrinsics.latlong or intrinsics.camera_model == "EQUIRECTANGULAR"


def camera_of(intrinsics: Intrinsics, opengl_pose: list[list[float]], stored: Size) -> Camera:
    """The camera at the size that its intrinsics refer to. What they leave out follows the `stored` image."""
    i = intrinsics
    projection = _projection(i)
    scale = i.w / stored[0] if i.w else i.h / stored[1] if i.h else 1
    width, height = i.w or max(1, round(stored[0] * scale)), i.h or max(1, round(stored[1] * scale))
    fx = i.fl_x or _focal(i.camera_angle_x or math.radians(i.x_fov or 0), width)
    fy = i.fl_y or _focal(i.camera_angle_y or math.radians(i.y_fov or 0), height)
    if not (fx or fy):
        raise RayloomError("There is no focal length. Add camera_angle_x, in radians, or fl_x, in pixels.")
    cx, cy = width / 2 if i.cx is None else i.cx, height / 2 if i.cy is None else i.cy
    return Camera(swap_opengl_axes(opengl_pose), width, height, fx or fy, fy or fx, cx, cy, projection, _distortion(i))


def frame_entry(file_path: str, camera: Camera) -> dict[str, Any]:
    """A frame without its intrinsics."""
    return {"file_path": file_path, "transform_matrix": swap_opengl_axes(camera.world_from_camera).tolist()}


def intrinsics_entry(camera: Camera) -> dict[str, Any]:
    """The inverse of `camera_of`, without the pose."""
    terms = {name: value for name, value in zip(DISTORTION_TERMS, camera.distortion, strict=False) if value}
    for model, term_of_key in _WRITTEN_MODELS[camera.projection].items():
        if terms.keys() <= set(term_of_key.values()):
            linear = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
            distortion = {key: terms[term] for key, term in term_of_key.items() if term in terms}
            return {"camera_model": model, "w": camera.width, "h": camera.height} | linear | distortion
    raise RayloomError(f"transforms.json has no {camera.projection} model with {', '.join(terms)}. Use fewer terms.")


def _without_nulls(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if value is not None}


def _focal(angle: float, side: int) -> float:
    return side / 2 / math.tan(angle / 2) if angle else 0.0


def _projection(intrinsics: Intrinsics) -> str:
    model = intrinsics.camera_model or "OPENCV"
    others = [key for key in _OTHER_PROJECTIONS if getattr(intrinsics, key)]
    if others or model not in _PERSPECTIVE_MODELS | _FISHEYE_MODELS:
        raise RayloomError(
            f"The lens {others[0] if others else model[:40]} is not supported. "
            "Resample the images to perspective or OPENCV_FISHEYE views first."
        )
    return "fisheye" if intrinsics.is_fisheye or model in _FISHEYE_MODELS else "perspective"


def _distortion(intrinsics: Intrinsics) -> tuple[float, ...]:
    if listed := intrinsics.distortion_params:
        if len(listed) != len(_TERMS) and any(listed):  # A shorter list could as well be in OpenCV's order.
            raise RayloomError(f"distortion_params has {len(listed)} numbers. Give six: {', '.join(_TERMS)}.")
        return distortion_from(dict(zip(_TERMS, listed, strict=False)))
    full = intrinsics.camera_model == "FULL_OPENCV" or intrinsics.k5 or intrinsics.k6
    term_of_key = _FULL_OPENCV_TERMS if full else _THIN_PRISM_TERMS
    return distortion_from({term: getattr(intrinsics, key) for key, term in term_of_key.items()})
