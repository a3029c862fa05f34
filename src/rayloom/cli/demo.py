from pathlib import Path

import rayloom
from rayloom.cli.make import show_made
from rayloom.cli.options import Device, Force, Json, Threads


def demo(
    *,
    out: Path = Path("rayloom-demo"),
    seconds: float = 15,
    size: int = 256,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Do what `make` does, on a built-in scene. Nothing is downloaded.

    Parameters
    ----------
    out
        The folder to make.
    seconds
        Training time.
    size
        The width and height of the scene's pictures.
    """
    show_made(rayloom.demo(out, seconds=seconds, size=size, force=force, device=device, threads=threads), as_json)
