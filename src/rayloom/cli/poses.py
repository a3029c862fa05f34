from dataclasses import asdict
from pathlib import Path

import rayloom
from rayloom.cli.options import Force, Json, Threads, show


def poses(
    input: Path,
    /,
    *,
    out: Path,
    size: int = 1600,
    frames: int | None = None,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Find where the camera was, and write a scene. Run it again to continue after an interruption.

    Parameters
    ----------
    input
        A folder of photos, or a video.
    out
        The scene's folder.
    size
        The longest side of the scene's images, in pixels. Larger ones are shrunk.
    frames
        The most frames to take from a video. By default 40 to 200, by how far the camera moves.
    """
    from rayloom.capture.folder import PICTURE

    report = rayloom.estimate_poses(input, out, size=size, frames=frames, force=force, threads=threads)
    show({"out": out} | asdict(report), as_json, f"{report}\nThe scene: {out}\nThe report: {out / PICTURE}")
