"""The scene folder: where unfinished work waits, and how a result takes its place.

Work goes into a hidden folder inside the scene. transforms.json is written last, and marks a scene as finished.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from rayloom.base.errors import RayloomError
from rayloom.base.files import check_vacant, held, remove_outdated, write_atomically
from rayloom.base.progress import log
from rayloom.capture.report import CaptureReport
from rayloom.geometry.cameras import Camera
from rayloom.scenes.layouts.transforms import frame_entry, intrinsics_entry

IMAGES, TRANSFORMS, POINTS = "images", "transforms.json", "points.ply"
REPORT, PICTURE = "capture.json", "capture.png"
_WORK = ".unfinished"
_WORK_VERSION = 1
_LENS_KEYS = ("w", "h", "fl_x", "fl_y", "cx", "cy", "k1", "k2", "p1", "p2")
_REPORT_JSON = TypeAdapter(CaptureReport)


class UnusableCaptureError(RayloomError):
    """Running again on the same input would fail again, so the work done on it is not worth keeping."""


def finished_report(scene: Path) -> CaptureReport | None:
    """The report of a scene that `estimate_poses` has finished. None for any other folder, or none at all."""
    return _report_in(scene) if (scene / TRANSFORMS).is_file() else None


def check_originals_are_safe(source: Path, originals: Sequence[Path], scene: Path) -> None:
    images = (scene / IMAGES).resolve()
    if source.resolve() == scene.resolve() or any(path.resolve().is_relative_to(images) for path in originals):
        raise RayloomError(f"Writing to {scene} could replace the originals in {source}. Choose another folder.")
    earlier = _report_in(scene)
    ours = {scene / image.file for image in earlier.images if image.file} if earlier else set()
    inside_source = scene.resolve().is_relative_to(source.resolve()) and not (scene / _WORK).exists()
    if inside_source and set((scene / IMAGES).glob("[!.]*")) - ours:
        raise RayloomError(f"Writing to {scene} could replace the photos in {scene / IMAGES}. Choose another folder.")
    if rivals := sorted([*scene.glob("images_[0-9]*"), *scene.glob("transforms_train.json")]):
        raise RayloomError(f"{rivals[0]} would be read in place of the new scene. Move it, or choose another folder.")


@contextmanager
def work_folder(scene: Path, originals: Sequence[Path], settings: object, *, force: bool) -> Iterator[Path]:
    """Yield a folder for checkpoints, which holds those of an interrupted run on the same originals and settings."""
    root, is_new = scene / _WORK, not scene.exists()
    work = root / _fingerprint(originals, settings)
    interrupted = work.is_dir() and not (scene / TRANSFORMS).exists()
    check_vacant(scene, force=force or interrupted or (root.is_dir() and list(scene.iterdir()) == [root]))
    root.mkdir(parents=True, exist_ok=True)
    discard = False
    try:
        with held(root / "lock", scene):
            for stale in (path for path in root.iterdir() if path.is_dir() and path != work):
                shutil.rmtree(stale)
            if work.is_dir():
                log.info("Continuing the interrupted run in %s.", scene)
            (work / IMAGES).mkdir(parents=True, exist_ok=True)
            yield work
        discard = True
    except UnusableCaptureError:
        discard = True
        raise
    finally:
        if discard:
            shutil.rmtree(root, ignore_errors=True)
            if is_new and not any(scene.iterdir()):
                scene.rmdir()


def publish(scene: Path, work: Path, report: CaptureReport, files: Mapping[str, bytes], transforms: bytes) -> None:
    """Put a result in place. Of what was there, only files of the same names and an earlier result's images go."""
    wanted = {image.file for image in report.images if image.file}
    earlier = _report_in(scene)
    outdated = {image.file for image in earlier.images} - wanted if earlier else set()
    (scene / TRANSFORMS).unlink(missing_ok=True)
    (scene / IMAGES).mkdir(exist_ok=True)
    remove_outdated(path for path in (scene / IMAGES).iterdir() if f"{IMAGES}/{path.name}" in outdated)
    for file in wanted:
        with suppress(FileNotFoundError):  # An interrupted run has moved it already.
            (work / file).replace(scene / file)
    for name, content in {**files, REPORT: _REPORT_JSON.dump_json(report, indent=1), TRANSFORMS: transforms}.items():
        write_atomically(scene / name, content, durable=True)


def transforms_json(cameras: Mapping[str, Camera]) -> bytes:
    """As nerfstudio reads it. A lens is written once or in every frame, since tools disagree on which of those wins."""
    lenses = [{key: entry.get(key, 0.0) for key in _LENS_KEYS} for entry in map(intrinsics_entry, cameras.values())]
    shared = lenses[0] if all(lens == lenses[0] for lens in lenses) else {}
    frames = [frame_entry(*pair) | ({} if shared else lens) for pair, lens in zip(cameras.items(), lenses, strict=True)]
    content = {"camera_model": "OPENCV", **shared, "ply_file_path": POINTS, "frames": frames}
    return json.dumps(content, indent=1).encode()


def _report_in(scene: Path) -> CaptureReport | None:
    try:
        return _REPORT_JSON.validate_json((scene / REPORT).read_bytes())
    except (OSError, ValidationError):
        return None


def _fingerprint(originals: Sequence[Path], settings: object) -> str:
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in originals]
    return hashlib.sha256(ascii([_WORK_VERSION, settings, files]).encode()).hexdigest()[:12]
