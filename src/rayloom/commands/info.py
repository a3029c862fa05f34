from pathlib import Path
from typing import Any

import rayloom
from rayloom.base.files import Place
from rayloom.base.records import FIT_FILE, holds_model, refuse_splat_file
from rayloom.commands.options import HoldOut, Threads
from rayloom.commands.printing import Show
from rayloom.scenes.folders import IMAGE_SUFFIXES
from rayloom.scenes.scene import Scene
from rayloom.training.run_record import describe_unopened


def info(
    target: Scene | Place, *, hold_out: HoldOut = None, downscale: float = 1, threads: Threads = None
) -> dict[str, Any]:
    """Describe a scene, a model, a fit or a prior.

    Args:
        target: A scene's folder, a model's or a fit's, or a prior's file.
        downscale: Describe the scene with each side of every image divided by this.

    It returns plain JSON values. A scene's include how it is framed.
    """
    # What describes each kind is imported once that is met: a run needs only its record, and a scene no PyTorch.
    if isinstance(target, Scene):
        scene = target.downscaled(downscale).holding_out(hold_out)
    elif holds_model(folder := Path(target).expanduser()):
        return describe_unopened(folder) or _describe_opened(folder)
    elif (folder / FIT_FILE).is_file():
        return rayloom.load_fit(folder).facts()
    elif folder.is_file() and not _could_be_a_scene(folder):
        refuse_splat_file(folder)
        return rayloom.load_prior(folder).facts()
    else:
        scene = rayloom.load_scene(folder, downscale=downscale, hold_out=hold_out)
    from rayloom.training.describing import describe_scene

    return describe_scene(scene, threads)


def report(facts: dict[str, Any], show: Show, /, **_: Any) -> None:
    show(facts)


def _describe_opened(folder: Path) -> dict[str, Any]:
    from rayloom.models.opening import describe_model

    return describe_model(folder)


def _could_be_a_scene(file: Path) -> bool:
    from rayloom.capture.originals import VIDEO_SUFFIXES
    from rayloom.scenes.readers import is_scene

    return file.suffix.lower() in (".npy", ".zip", *IMAGE_SUFFIXES, *VIDEO_SUFFIXES) or is_scene(file)
