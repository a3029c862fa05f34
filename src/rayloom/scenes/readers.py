"""Choose the reader for a folder by what lies in it."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from rayloom.base.errors import RayloomError
from rayloom.base.reuse import reused
from rayloom.scenes.conventions import checked_against_photos
from rayloom.scenes.folders import files_in
from rayloom.scenes.layouts.colmap import has_colmap_model, read_colmap
from rayloom.scenes.layouts.copies import downscaled_by_copies
from rayloom.scenes.layouts.llff import POSES_FILE, read_llff
from rayloom.scenes.layouts.metashape import read_metashape
from rayloom.scenes.layouts.nerf_json import SINGLE_FILE, TRAIN_FILE, read_single_file, read_split_files
from rayloom.scenes.layouts.nsvf import INTRINSICS_FILE, POSE_FOLDER, has_pose_files, read_nsvf
from rayloom.scenes.layouts.opensfm import RECONSTRUCTION_FILE, SHOTS_FILE, read_reconstruction, read_shots
from rayloom.scenes.layouts.polycam import polycam_cameras, read_polycam
from rayloom.scenes.layouts.realitycapture import CSV_HEADER, read_csv, read_xmp, xmp_files
from rayloom.scenes.layouts.record3d import METADATA_FILES, read_record3d, record3d_metadata
from rayloom.scenes.mask_files import with_masks
from rayloom.scenes.reading import NoImagesError, about, check_unpacked
from rayloom.scenes.scene import Scene

_SNIFFED_BYTES = 2**16


class _Layout(NamedTuple):
    marker: str  # The files by which it is recognised, as messages name them.
    find: Callable[[Path], Sequence[Path]]  # What in a folder there is to read.
    read: Callable[[Path], Scene]


def _by_file(read: Callable[[Path], Scene], *names: str) -> _Layout:
    return _Layout(names[0], lambda folder: [folder / n for n in names if (folder / n).is_file()][:1], read)


def _by_folder(marker: str, is_in: Callable[[Path], object], read: Callable[[Path], Scene]) -> _Layout:
    return _Layout(marker, lambda folder: [folder] if is_in(folder) else [], read)


def _by_content(marker: str, suffix: str, mark: re.Pattern[str], read: Callable[[Path], Scene]) -> _Layout:
    def has_mark(path: Path) -> bool:
        with suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
            return bool(mark.search(file.read(_SNIFFED_BYTES)))
        return False

    return _Layout(marker, lambda folder: list(filter(has_mark, files_in(folder, [suffix]))), read)


# Best first. LLFF's file is made from a COLMAP model, and loses its distortion, names and points.
_LAYOUTS = (
    _by_file(read_split_files, TRAIN_FILE),
    _by_file(read_single_file, SINGLE_FILE),
    _by_folder("a COLMAP model", has_colmap_model, read_colmap),
    _by_file(read_llff, POSES_FILE),
    _by_folder(f"{POSE_FOLDER}/ with {INTRINSICS_FILE}", has_pose_files, read_nsvf),
    _Layout("Polycam's keyframes/", polycam_cameras, read_polycam),
    _Layout("Record3D's metadata", record3d_metadata, read_record3d),
    _by_file(read_reconstruction, RECONSTRUCTION_FILE, f"opensfm/{RECONSTRUCTION_FILE}"),
    _by_file(read_shots, SHOTS_FILE, f"odm_report/{SHOTS_FILE}"),
    _by_content("Metashape's XML", ".xml", re.compile(r"<chunk\b.*<sensors\b", re.DOTALL), read_metashape),
    _by_folder("RealityCapture's XMP", xmp_files, read_xmp),
    _by_content("RealityCapture's CSV", ".csv", CSV_HEADER, read_csv),
)
_RENAMED = _by_content("a JSON file of frames", ".json", re.compile('"transform_matrix"'), read_single_file)
_BY_NAME = {TRAIN_FILE: read_split_files, POSES_FILE: read_llff, RECONSTRUCTION_FILE: read_reconstruction}
_BY_NAME |= dict.fromkeys(METADATA_FILES, read_record3d)
_BY_SUFFIX = {".json": read_single_file, ".xml": read_metashape, ".csv": read_csv, ".geojson": read_shots}


def load_scene(path: str | Path, *, downscale: float = 1, hold_out: int | None = None) -> Scene:
    """Read a folder of posed images in any supported layout. Only a few thumbnails are decoded, to check the poses.

    Where a folder has several layouts, `path` may name the file of poses to use.
    `downscale` divides each side of every image. `hold_out=8` keeps every 8th view by name for testing, unless the
    scene has a split of its own.
    """
    place = Path(path).expanduser()
    key = os.path.realpath(place), downscale
    return reused("scene", key, lambda: _whole_scene(place, downscale)).holding_out(hold_out)


def _whole_scene(path: Path, downscale: float) -> Scene:
    scene = with_masks(_read(path))
    scene = downscaled_by_copies(scene, downscale) or scene.downscaled(downscale)
    scene = checked_against_photos(scene, opengl=scene.layout in ("Blender", SINGLE_FILE))
    return replace(scene, notes=[*scene.notes, *_notes_on_views(scene)])


def is_scene(path: Path) -> bool:
    """Whether `path` has the marks of a layout, or is a file of poses. It may still fail to load."""
    return bool(_reader_of(path) or _layouts_in(path))


def _reader_of(file: Path) -> Callable[[Path], Scene] | None:
    with about(file):
        return (_BY_NAME.get(file.name) or _BY_SUFFIX.get(file.suffix.lower())) if file.is_file() else None


def _layouts_in(folder: Path) -> dict[_Layout, Sequence[Path]]:
    with about(folder):
        for layouts in (_LAYOUTS, [_RENAMED]) if folder.is_dir() else ():
            if found := {layout: places for layout in layouts if (places := layout.find(folder.resolve()))}:
                return found
    return {}


def _read(path: Path) -> Scene:
    if layouts := _layouts_in(path):
        return _read_best(layouts)
    if read := _reader_of(path):
        return read(path.parent.resolve() / path.name)
    check_unpacked(path)
    fault = "has no known layout" if path.is_dir() else "is a file" if path.exists() else "does not exist"
    raise RayloomError(
        f"{path} {fault}. Name the scene's folder: the one that holds {TRAIN_FILE}, {SINGLE_FILE}, a COLMAP model, "
        f"{POSES_FILE}, {POSE_FOLDER}/ with {INTRINSICS_FILE}, or what Polycam, Record3D, Metashape, RealityCapture "
        "or OpenSfM exports. Of photos or a video, `rayloom poses` makes one."
    )


def _read_best(layouts: dict[_Layout, Sequence[Path]]) -> Scene:
    """The first layout that has images: LLFF's smaller copies, for one, lack the names in the model beside them."""
    faults = []
    for layout, (place, *rivals) in layouts.items():
        if rivals:
            raise RayloomError(f"Both {place} and {rivals[0].name} hold poses. Name the file to use, not its folder.")
        try:
            scene = layout.read(place)
        except NoImagesError as fault:
            faults.append(fault)
            continue
        unused = [f"The folder also holds {other.marker}, which is not used." for other in layouts if other != layout]
        return replace(scene, notes=[*scene.notes, *unused])
    raise faults[0]


def _notes_on_views(scene: Scene) -> list[str]:
    views = (*scene.train, *scene.test)
    folders = sorted({f"{view.image.parent.name}/" for view in views if isinstance(view.image, Path)})
    counts = {
        "have a mask": sum(view.has_mask for view in views),
        "are cut out by masks that outline the subject": sum(bool(view.outline) for view in views),
        "are faces of 360-degree images": sum(bool(view.face) for view in views),
        "are turned upright by their EXIF tags, to match their cameras": sum(view.upright for view in views),
        "have a fisheye lens": sum(view.camera.projection == "fisheye" for view in views),
        "have lens distortion": sum(bool(view.camera.distortion) for view in views),
    }
    places = " and ".join(folders) if len(folders) <= 3 else f"{len(folders)} folders"
    facts = [f"{count} of {len(views)} views {fact}." for fact, count in counts.items() if count]
    return [f"The images are read from {places}.", *facts]
