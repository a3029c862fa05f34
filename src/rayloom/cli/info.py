from pathlib import Path

import rayloom
from rayloom.cli.options import HoldOut, Json, Threads, show


def info(
    path: Path, /, *, hold_out: HoldOut = None, downscale: float = 1, threads: Threads = None, as_json: Json = False
) -> None:
    """Describe a scene, a model or a prior.

    Parameters
    ----------
    path
        A scene's folder or a model's, or a prior's file.
    downscale
        Describe the scene with each side of every image divided by this.
    """
    show(rayloom.info(path, hold_out=hold_out, downscale=downscale, threads=threads), as_json)
