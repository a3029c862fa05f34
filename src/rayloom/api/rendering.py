"""`render` and `render_view`."""

import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model
from rayloom.base.errors import RayloomError
from rayloom.base.files import check_vacant, write_atomically
from rayloom.base.progress import progress_bar
from rayloom.base.threads import thread_count
from rayloom.geometry.cameras import Camera
from rayloom.rendering.frames import Frame, render_frame
from rayloom.rendering.model import Model
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.rendering.paths import orbit
from rayloom.scenes.images import write_png
from rayloom.scenes.scene import MAX_IMAGES, check_view_name

Cameras = str | Mapping[str, Camera] | Sequence[Camera]


def _write_array(path: Path, array: np.ndarray) -> None:
    content = io.BytesIO()
    np.save(content, array)
    write_atomically(path, content.getvalue())


_OUTPUTS: dict[str, tuple[str, Callable[[Path, Frame], None]]] = {
    "rgb": (".png", lambda path, frame: write_png(path, frame.rgb)),
    "alpha": (".alpha.png", lambda path, frame: write_png(path, np.rint(frame.alpha * 255).astype(np.uint8))),
    "depth": (".depth.npy", lambda path, frame: _write_array(path, frame.depth)),
}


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
    frames: int = 60,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> list[Path]:
    """Write each of `outputs` (rgb, alpha, depth) for each camera into the folder `out`, and return the files.

    `cameras` is "test", "train", "orbit" (of so many `frames`), a list of cameras, or cameras by name.
    """
    folder = Path(out).expanduser()
    if not outputs or not set(outputs) <= _OUTPUTS.keys():
        raise RayloomError(f"--outputs takes {', '.join(_OUTPUTS)}, with commas between, not {','.join(outputs)!r}.")
    check_vacant(folder, force=force)
    writers = [_OUTPUTS[output] for output in dict.fromkeys(outputs)]
    with computing(device, threads), progress_bar("Rendering") as report:
        opened = as_model(model)
        shots, written = _named(opened, cameras, frames), []
        folder.mkdir(parents=True, exist_ok=True)

        def shoot(name: str) -> None:
            frame = render_frame(opened, shots[name])
            for suffix, write in writers:
                write(folder / f"{name}{suffix}", frame)
            written.append(name)
            report(len(written) / len(shots))

        names, shared = list(shots), len(shots) % thread_count()  # A thread for each frame, and all for the last few.
        infer_in_parallel(shoot, names[shared:])
        for name in names[:shared]:
            shoot(name)
    return [folder / f"{name}{suffix}" for name in names for suffix, _ in writers]


def _named(model: Model, cameras: Cameras, frames: int) -> Mapping[str, Camera]:
    capture = model.capture
    match cameras:
        case "train":
            return capture.train
        case "test" if not capture.test:
            raise RayloomError(f"{model.folder} has no test views. Train with --hold-out 8, or use --cameras orbit.")
        case "test":
            return capture.test
        case "orbit" if not 1 <= frames <= MAX_IMAGES:
            raise RayloomError(f"--frames must be between 1 and {MAX_IMAGES:,}, not {frames}.")
        case "orbit":
            return _named(model, orbit(model.space, list(capture.train.values()), frames), frames)
        case str():
            raise RayloomError(f"--cameras takes test, train or orbit, not {cameras!r}.")
        case Mapping():
            for name in cameras:
                check_view_name(name)
            return cameras
        case _:
            return {f"{index:05}": camera for index, camera in enumerate(cameras)}
