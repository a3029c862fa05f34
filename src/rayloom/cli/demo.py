from pathlib import Path

import rayloom
from rayloom.cli.options import Device, Force, Json, Threads, show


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
    """Train on a built-in scene, score it and render an orbit. Nothing is downloaded.

    Parameters
    ----------
    out
        The folder to make.
    seconds
        Training time.
    size
        The width and height of the scene's pictures.
    """
    scores = rayloom.demo(out, seconds=seconds, size=size, force=force, device=device, threads=threads)
    text = (
        f"{scores.psnr:.1f} dB on {scores.views} views that training never saw.\n"
        f"Truth, render and error: {scores.pictures}\nAn orbit: {out / 'orbit'}\nThe run: {out / 'run'}"
    )
    show({"out": out} | scores.model_dump(mode="json"), as_json, text)
