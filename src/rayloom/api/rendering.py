"""`render` and `render_view`."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, inputs_of
from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes
from rayloom.base.progress import Report, log, progress_bar
from rayloom.base.store import SIGNATURE, Output, output_files, output_folder
from rayloom.base.threads import thread_count
from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import Frame, render_frame
from rayloom.rendering.model import Model, at_time, period_of
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.paths import PATHS, fitted
from rayloom.rendering.pictures import depth_picture, depth_range, normal_picture
from rayloom.rendering.surfaces import normals_of
from rayloom.rendering.video import LONGEST_SIDE, video_file
from rayloom.scenes.camera_files import CameraFile, numbered, read_cameras
from rayloom.scenes.images import npy_bytes, png_bytes
from rayloom.scenes.layouts.nerf_json import SINGLE_FILE
from rayloom.scenes.layouts.transforms import frame_entry, intrinsics_entry
from rayloom.scenes.scene import MAX_IMAGES, check_view_name
from rayloom.training.ranks import Ranks, together

Cameras = Place | Mapping[str, Camera] | Sequence[Camera]

_OTHER_FILES = (".avi", ".gif", ".jpeg", ".jpg", ".mkv", ".mov", ".png", ".webm")
_BYTES_A_PIXEL, _BYTES_FOR_NORMALS = 48, 128


class _Take:
    """One camera's frame, and what can be made of it."""

    def __init__(self, model: Model, camera: Camera, depths: tuple[float, float]) -> None:
        self.camera, self.depths, self.background = camera, depths, model.space.background
        self.frame = render_frame(model, camera)

    @cached_property
    def normals(self) -> np.ndarray:
        return normals_of(self.frame.depth, self.camera)


class _Channel(NamedTuple):
    infix: str
    picture: Callable[[_Take], np.ndarray]
    floats: Callable[[_Take], np.ndarray] | None = None


_OUTPUTS = {
    "rgb": _Channel("", lambda take: take.frame.rgb),
    "rgba": _Channel(".rgba", lambda take: take.frame.rgba(take.background)),
    "alpha": _Channel(".alpha", lambda take: np.rint(take.frame.alpha * 255).astype(np.uint8)),
    "depth": _Channel(".depth", lambda take: depth_picture(take.frame, *take.depths), lambda take: take.frame.depth),
    "normal": _Channel(".normal", lambda take: normal_picture(take.frame, take.normals), lambda take: take.normals),
}
_NUMBERED = re.compile(r"[0-9]{5}\..*")
_NAMED = ("train", "test", *PATHS)
_COMMIT_EVERY_SECONDS = 5  # Pictures appear as they are made, and an interruption costs only the last few.
_CAMERAS = "cameras"  # An output too, but one file for all frames.


def render_view(model: Model | Place, camera: Camera, *, device: Device = "auto", threads: int | None = None) -> Frame:
    """One picture, as the arrays `rgb`, `alpha` and `depth`. The camera is in the input's frame."""
    with computing(device, threads):
        return render_frame(as_model(model), camera)


def render(
    model: Model | Place,
    out: Place,
    *,
    cameras: Cameras = "orbit",
    outputs: Sequence[str] = ("rgb",),
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> list[Path]:
    """Render each camera into the folder `out`, or all into the video `out` if it ends in .mp4. Returns the files.

    `cameras` is "test", "train", "orbit", "spiral", "tour" or "still" (of so many `frames`), a scene's folder or file,
    a nerfstudio camera path, a list of cameras, or cameras by name. `size` is (width, height). `outputs` are any of
    rgb, rgba, alpha, depth, normal and cameras. A model that moves is shown at each camera's own time, or else plays.
    """
    target = Path(out).expanduser()
    outputs = outputs.split(",") if isinstance(outputs, str) else outputs
    video = target.suffix.lower() == ".mp4"
    _check_request(target, outputs, video, fps)
    chosen = [_OUTPUTS[name] for name in dict.fromkeys(outputs) if name != _CAMERAS]
    listing = [target.with_suffix(".json") if video else target / SINGLE_FILE] * (_CAMERAS in outputs)
    with computing(device, threads), together() as ranks, progress_bar("Rendering") as report, ExitStack() as stack:
        opened = as_model(model)
        named, own_fps, times = _named(opened, cameras, (180 if video else 60) if frames is None else frames)
        if video and not (fps or 0.01 <= (own_fps or 30) <= 1000):
            raise RayloomError(f"{cameras} asks for {own_fps:g} frames a second. Choose a rate with --fps.")
        shots, output = _sized(named, size, video), None
        inputs = inputs_of(opened, cameras if isinstance(cameras, str | PathLike) and cameras not in _NAMED else None)
        if video:
            files = [target.with_stem(target.stem + each.infix) for each in chosen]
            place = output_files(target, files + listing, force=force, inputs=inputs)
        else:
            endings = [each.infix + kind for each in chosen for kind in (".png", ".npy")[: 1 + bool(each.floats)]]
            files = [target / (name + ending) for name in shots for ending in endings]
            names = [path.name for path in files + listing]
            place = output_folder(target, "pictures", force=force, inputs=inputs, names=names)
        if ranks.leads:
            output = stack.enter_context(place)
        instants = _instants(opened, list(shots), times)
        at_once = _frames_at_once(shots, _BYTES_FOR_NORMALS if "normal" in outputs else _BYTES_A_PIXEL)
        depths = depth_range(opened, list(shots.values())) if "depth" in outputs else (1.0, 2.0)
        job = _Job(opened, shots, instants, chosen, depths, ranks.count * int(ranks.least(at_once)), ranks, report)
        if video:
            job.film([output.staging / path.name for path in files] if output else [], fps or own_fps or 30)
        else:
            job.photograph(output, [path.name for path in files])
        if output:
            for path in listing:
                _write_cameras(output.staging / path.name, shots, instants)
            output.commit(keep=True)
            if old := [name for name in output.listed if _NUMBERED.fullmatch(name) and name[:5] not in shots]:
                log.warning(
                    "%s also holds %d numbered files of an earlier flight, such as %s.", target, len(old), old[0]
                )
    return files + listing


class _Job(NamedTuple):
    model: Model
    shots: Mapping[str, Camera]
    instants: Mapping[str, float]
    outputs: list[_Channel]
    depths: tuple[float, float]
    at_once: int  # Frames in memory, on all ranks together.
    ranks: Ranks
    report: Report

    def photograph(self, output: Output | None, names: Sequence[str]) -> None:
        def files(take: _Take) -> Iterator[bytes]:
            for _, picture, floats in self.outputs:
                yield png_bytes(picture(take))
                if floats:
                    yield npy_bytes(floats(take))

        committed = time.monotonic()
        for name, content in zip(names, self._made(files), strict=True):
            if output:
                (output.staging / name).write_bytes(content)
                if time.monotonic() - committed > _COMMIT_EVERY_SECONDS:
                    output.commit(keep=True)
                    committed = time.monotonic()

    def film(self, paths: list[Path], fps: float) -> None:
        first = next(iter(self.shots.values()))
        with ExitStack() as stack:
            reels = [stack.enter_context(video_file(path, first.width, first.height, fps)) for path in paths]
            pictures = self._made(lambda take: (output.picture(take).tobytes() for output in self.outputs))
            for number, pixels in enumerate(pictures):
                if reels:
                    reels[number % len(reels)](np.frombuffer(pixels, np.uint8))

    def _made(self, make: Callable[[_Take], Iterator[bytes]]) -> Iterator[bytes]:
        """What is made of each frame, in order. A thread takes a frame, unless they are too few to go round."""

        def shoot(name: str) -> list[bytes]:
            return list(make(_Take(at_time(self.model, self.instants.get(name)), self.shots[name], self.depths)))

        names = list(self.shots) if self.outputs else []
        for start in range(0, len(names), self.at_once):
            group = names[start : start + self.at_once]
            ours = group[self.ranks.share(len(group))]
            frames = infer_in_parallel(shoot, ours) if len(ours) >= thread_count() else map(shoot, ours)
            yield from self.ranks.collected([part for frame in frames for part in frame])
            self.report((start + len(group)) / len(names))


def _check_request(target: Path, outputs: Sequence[str], video: bool, fps: float | None) -> None:
    if not outputs or not set(outputs) <= {*_OUTPUTS, _CAMERAS}:
        choices = ", ".join([*_OUTPUTS, _CAMERAS])
        raise RayloomError(f"--outputs takes {choices}, with commas between, not {','.join(outputs)!r}.")
    if target.suffix.lower() in _OTHER_FILES and not target.is_dir():
        raise RayloomError(f"Cannot write {target}. Name a folder for pictures, or a file that ends in .mp4.")
    if video and "rgba" in outputs:
        raise RayloomError("An MP4 has no alpha channel. Use --outputs rgb,alpha, or write rgba into a folder.")
    if fps is not None and not 0.01 <= fps <= 1000:
        raise RayloomError(f"--fps must be between 0.01 and 1000, not {fps}.")


def _named(model: Model, cameras: Cameras, frames: int) -> CameraFile:
    capture = model.capture
    first = next(iter(capture.train.values()))
    match cameras:
        case "train":
            return CameraFile(capture.train, times=capture.instants("train"))
        case "test" if not capture.test:
            raise RayloomError(f"{model.folder} has no test views. Train with --hold-out 8, or use --cameras orbit.")
        case "test":
            if capture.given:
                log.warning(
                    "Only the training poses were refined, so these pictures may not line up with the test photos. "
                    "`rayloom eval` and `rayloom poses` refine the test poses too."
                )
            return CameraFile(capture.test, times=capture.instants("test"))
        case str() if cameras in PATHS:
            if not 1 <= frames <= MAX_IMAGES:
                raise RayloomError(f"--frames must be between 1 and {MAX_IMAGES:,}, not {frames}.")
            return CameraFile(numbered(PATHS[cameras](model.space, capture.viewpoints, frames)))
        case Mapping():
            for name in cameras:
                check_view_name(name)
            return CameraFile(dict(cameras))
        case [*listed]:
            return CameraFile(numbered(listed))
    path = Path(cameras).expanduser()
    if not path.exists():
        raise RayloomError(f"--cameras takes test, train, {', '.join(PATHS)} or a file, and {path} does not exist.")
    return read_cameras(path, (first.width, first.height), capture.scene)


def _instants(model: Model, names: Sequence[str], times: Mapping[str, float | None]) -> dict[str, float]:
    """For a model that moves: each camera's own time, or else its share of the way through the model's period."""
    if not (period := period_of(model)):
        return {}
    played = dict(zip(names, np.linspace(*period, len(names)).tolist(), strict=True))
    return played | {name: instant for name, instant in times.items() if instant is not None}


def _sized(cameras: Mapping[str, Camera], size: tuple[int, int] | None, video: bool) -> Mapping[str, Camera]:
    if not cameras:
        raise RayloomError("There are no cameras to render. Give one or more.")
    first = next(iter(cameras.values()))
    if not (size := size or ((first.width, first.height) if video else None)):
        return cameras
    if min(size) < 1 or (video and max(size) > LONGEST_SIDE):
        raise RayloomError(f"Each side must be 1 or more, and in a video {LONGEST_SIDE} or less. Give another --size.")
    return {name: fitted(camera, *size) for name, camera in cameras.items()}


def _frames_at_once(cameras: Mapping[str, Camera], bytes_a_pixel: int) -> int:
    largest = max(cameras.values(), key=lambda camera: camera.width * camera.height)
    room = available_bytes() // (largest.width * largest.height * bytes_a_pixel)
    if not room:
        raise RayloomError(f"A frame of {largest.width}x{largest.height} will not fit in memory. Use a smaller --size.")
    return min(room, 4 * thread_count())


def _write_cameras(path: Path, cameras: Mapping[str, Camera], instants: Mapping[str, float]) -> None:
    frames = [
        frame_entry(f"{name}.png", camera) | intrinsics_entry(camera) | ({"time": instants[name]} if instants else {})
        for name, camera in cameras.items()
    ]
    path.write_bytes(json.dumps({"comment": SIGNATURE, "frames": frames}, indent=1).encode())
