import re
from pathlib import Path

import rayloom
from rayloom.cli.options import Device, Force, Json, Light, OwnMethod, Skip, Terminate, Threads, Time, show


def render(
    model: Path,
    /,
    *,
    out: Path,
    cameras: str = "orbit",
    outputs: str = "rgb",
    frames: int | None = None,
    size: str | None = None,
    fps: float | None = None,
    skip: Skip = None,
    terminate: Terminate = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Render pictures or a video of a model.

    Parameters
    ----------
    model
        A model's folder.
    out
        The folder for the pictures, or a video's name, which ends in .mp4.
    cameras
        test, train, orbit, spiral, tour, still, a scene's folder or file, or a nerfstudio camera_path.json.
    outputs
        Any of rgb, rgba, alpha, depth, normal and cameras, with commas between. Depth is z in the input's units.
    frames
        How many frames an orbit, a spiral, a tour or still has. By default 60, or 180 in a video. A moving model plays.
    size
        WIDTHxHEIGHT. By default, each camera's own.
    fps
        A video's frames a second. By default a camera path's own, or 30.
    """
    sides = re.fullmatch(r"(\d{1,9})[xX,](\d{1,9})", size or "")
    if size is not None and not sides:
        raise rayloom.RayloomError(f"--size takes a width and a height, such as 1920x1080, not {size!r}.")
    files = rayloom.render(
        rayloom.load(model, light=light, time=time, method=method, skip=skip, terminate=terminate, threads=threads),
        out,
        cameras=cameras,
        outputs=[output.strip() for output in outputs.split(",")],
        frames=frames,
        size=(int(sides[1]), int(sides[2])) if sides else None,
        fps=fps,
        force=force,
        device=device,
        threads=threads,
    )
    written = ", ".join(map(str, files)) if out.suffix.lower() == ".mp4" else f"{len(files)} files to {out}"
    show({"out": out, "files": files}, as_json, f"Wrote {written}.")
