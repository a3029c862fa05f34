"""Downscale a scene with the smaller copies that came with it. They load faster, and published scores use them."""

import re
from dataclasses import replace
from pathlib import Path

from rayloom.scenes.folders import files_in
from rayloom.scenes.images import image_size
from rayloom.scenes.scene import Scene, View


def downscaled_by_copies(scene: Scene, factor: float) -> Scene | None:
    """None unless a folder such as images_4 has every image at the size that `factor` asks for."""
    if factor <= 1 or not float(factor).is_integer():
        return None
    views = (*scene.train, *scene.test)
    copies: dict[Path, Path] = {}
    for folder in {Path(str(view.image)).parent for view in views}:
        copies |= _copies_of(folder, int(factor))
    smaller = []
    for view in views:
        if not (copy := copies.get(Path(str(view.image)))) or not (small := _on_copy(view, copy, factor)):
            return None
        smaller.append(small)
    return replace(scene, train=smaller[: len(scene.train)], test=smaller[len(scene.train) :])


def _copies_of(folder: Path, factor: int) -> dict[Path, Path]:
    """Paired by stem, or by rank where LLFF has renamed them all to image000.png and so on."""
    reduced = re.fullmatch(r"(.+)_([0-9]+)", folder.name)
    name = f"{reduced[1]}_{int(reduced[2]) * factor}" if reduced else f"{folder.name}_{factor}"
    files, copies = files_in(folder), files_in(folder.parent / name)
    by_stem = {copy.stem: copy for copy in copies}
    if len({file.stem for file in files}) < len(files):
        return {}
    if len(files) == len(copies) and not any(file.stem in by_stem for file in files):
        return dict(zip(files, copies, strict=True)) if all(s.startswith("image") for s in by_stem) else {}
    return {file: by_stem[file.stem] for file in files if file.stem in by_stem}


def _on_copy(view: View, copy: Path, factor: float) -> View | None:
    width, height = image_size(copy, upright=view.upright)
    if max(abs(width - view.camera.width / factor), abs(height - view.camera.height / factor)) >= 1:
        return None
    return replace(view, camera=view.camera.resized(width, height), image=copy)
