"""The scene folder: where unfinished work waits, and how a result takes its place.

transforms.json is committed last, and marks a scene as finished.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.store import CHECKPOINTS, Output, contents, output_folder
from rayloom.capture.report import CaptureReport
from rayloom.geometry.cameras import Camera
from rayloom.scenes.layouts.transforms import frame_entry, intrinsics_entry

IMAGES, TRANSFORMS, POINTS = "images", "transforms.json", "points.ply"
REPORT, PICTURE = "capture.json", "capture.png"
_FAILED = "failed-"
_WORK_VERSION = 3
_LENS_KEYS = ("w", "h", "fl_x", "fl_y", "cx", "cy", "k1", "k2", "p1", "p2")
_REPORT_JSON = TypeAdapter(CaptureReport)


class UnusableCaptureError(RayloomError):
    """Running again on the same input would fail again, so the work done on it is not worth keeping."""


def finished_report(scene: Path) -> CaptureReport | None:
    """The report of a scene that `estimate_poses` has finished. None for any other folder, or none at all."""
    try:
        return _REPORT_JSON.validate_json((scene / REPORT).read_bytes()) if (scene / TRANSFORMS).is_file() else None
    except (OSError, ValidationError):
        return None


def has_failed(scene: Path) -> bool:
    """Whether it holds the report of a failure, and nothing else."""
    return {path.name for path in scene.glob("[!.]*")} == {REPORT, PICTURE}


def check_originals_are_safe(source: Path, originals: Sequence[Path], scene: Path) -> None:
    """Refuse a place where the copies would mix with other photos, or where another scene would be read instead."""
    images = (scene / IMAGES).resolve()
    if source.resolve() == scene.resolve() or any(path.resolve().is_relative_to(images) for path in originals):
        raise RayloomError(f"Writing to {scene} could replace the originals in {source}. Choose another folder.")
    ours = {scene / name for name in contents(scene)[1]}
    if scene.resolve().is_relative_to(source.resolve()) and set((scene / IMAGES).glob("[!.]*")) - ours:
        raise RayloomError(f"Writing to {scene} could replace the photos in {scene / IMAGES}. Choose another folder.")
    if rivals := sorted([*scene.glob("images_[0-9]*"), *scene.glob("transforms_train.json")]):
        raise RayloomError(f"{rivals[0]} would be read in place of the new scene. Move it, or choose another folder.")


@contextmanager
def scene_output(
    scene: Path, originals: Sequence[Path], settings: object, *, force: bool
) -> Iterator[tuple[Output, Path]]:
    """Also yield a folder for checkpoints, with those of an interrupted run on the same originals and settings."""
    work = scene / CHECKPOINTS / _fingerprint(originals, settings)
    unfinished = has_failed(scene) or (work.is_dir() and not (scene / TRANSFORMS).exists())
    names = TRANSFORMS, POINTS, REPORT, PICTURE
    with output_folder(scene, "scene", force=force, continuing=unfinished, inputs=originals, names=names) as output:
        if work.is_dir():
            log.info("Continuing the interrupted run in %s.", scene)
        else:
            shutil.rmtree(work.parent, ignore_errors=True)
        (work / IMAGES).mkdir(parents=True, exist_ok=True)
        try:
            yield output, work
        except UnusableCaptureError:
            shutil.rmtree(work.parent, ignore_errors=True)
            raise
        shutil.rmtree(work.parent, ignore_errors=True)


def publish(output: Output, report: CaptureReport, files: Mapping[str, bytes | Path]) -> None:
    """Files are copied, so that the checkpoints stay whole until the scene is."""
    output.reserve(files)
    for name, content in {**files, REPORT: _REPORT_JSON.dump_json(report, indent=1)}.items():
        (output.staging / name).parent.mkdir(exist_ok=True)
        (output.staging / name).write_bytes(content.read_bytes() if isinstance(content, Path) else content)
    output.remove([TRANSFORMS])  # Earlier poses must not be read with the new images.
    output.commit(TRANSFORMS)


def publish_failure(output: Output, report: CaptureReport, picture: bytes) -> Path:
    """Returns the picture's place. An earlier scene stays whole, with its own report."""
    prefix = _FAILED * (output.folder / TRANSFORMS).exists()
    (output.staging / f"{prefix}{REPORT}").write_bytes(_REPORT_JSON.dump_json(report, indent=1))
    (output.staging / f"{prefix}{PICTURE}").write_bytes(picture)
    output.commit(keep=True)
    return output.folder / f"{prefix}{PICTURE}"


def transforms_json(cameras: Mapping[str, Camera], masks: Mapping[str, str]) -> bytes:
    """As nerfstudio reads it. A lens is written once or in every frame, since tools disagree on which of those wins."""
    lenses = [{key: entry.get(key, 0.0) for key in _LENS_KEYS} for entry in map(intrinsics_entry, cameras.values())]
    shared = lenses[0] if all(lens == lenses[0] for lens in lenses) else {}
    frames = [
        frame_entry(file, camera) | ({} if shared else lens) | ({"mask_path": masks[file]} if file in masks else {})
        for (file, camera), lens in zip(cameras.items(), lenses, strict=True)
    ]
    content = {"camera_model": "OPENCV", **shared, "up": [0, 0, 1], "ply_file_path": POINTS, "frames": frames}
    return json.dumps(content, indent=1).encode()


def _fingerprint(originals: Sequence[Path], settings: object) -> str:
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in originals]
    return hashlib.sha256(ascii([_WORK_VERSION, settings, files]).encode()).hexdigest()[:12]
