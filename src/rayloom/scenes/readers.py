"""Choose the reader for a folder by what lies in it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rayloom.base.errors import RayloomError
from rayloom.scenes.blender import TRAIN_FILE, read_blender
from rayloom.scenes.llff import POSES_FILE, read_llff
from rayloom.scenes.scene import Scene


class _Layout(NamedTuple):
    name: str
    marker: str  # The file or folder that gives the layout away.
    read: Callable[[Path], Scene]


_LAYOUTS = (
    _Layout("Blender", TRAIN_FILE, read_blender),
    _Layout("LLFF", POSES_FILE, lambda folder: read_llff(folder / POSES_FILE)),
)


def load_scene(path: str | Path, *, downscale: float = 1, hold_out: int | None = None) -> Scene:
    """Read a folder of posed images in any supported layout. Pixels are decoded only when they are asked for.

    `downscale` divides each side of every image. `hold_out=8` keeps every 8th view by name for testing, unless the
    scene has a split of its own.
    """
    folder = Path(path).expanduser()
    scene = _layout_of(folder).read(folder.resolve()).downscaled(downscale)
    return scene if hold_out is None else scene.holding_out(hold_out)


def _layout_of(folder: Path) -> _Layout:
    wanted = " or ".join(f"{layout.marker} ({layout.name})" for layout in _LAYOUTS)
    try:
        for layout in _LAYOUTS:
            if (folder / layout.marker).exists():
                return layout
        fault = "has no known layout" if folder.is_dir() else "is a file" if folder.exists() else "does not exist"
    except OSError as error:
        fault = f"cannot be read: {error.strerror}"
    raise RayloomError(f"{folder} {fault}. Name the scene's folder: the one that holds {wanted}.")
