from pathlib import Path

import rayloom
from rayloom.cli.options import Device, Force, Json, OwnMethod, Skip, Terminate, Threads, show


def render(
    model: Path,
    /,
    *,
    out: Path,
    cameras: str = "orbit",
    outputs: str = "rgb",
    frames: int = 60,
    skip: Skip = None,
    terminate: Terminate = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Render pictures of a model.

    Parameters
    ----------
    model
        A run folder.
    out
        The folder for the pictures.
    cameras
        test, train or orbit.
    outputs
        Any of rgb, alpha and depth, with commas between. Depth is z in the input's units, as .npy.
    frames
        How many frames an orbit has.
    """
    files = rayloom.render(
        rayloom.load(model, method=method, skip=skip, terminate=terminate, threads=threads),
        out,
        cameras=cameras,
        outputs=[output.strip() for output in outputs.split(",")],
        frames=frames,
        force=force,
        device=device,
        threads=threads,
    )
    show({"out": out, "files": files}, as_json, f"Wrote {len(files)} files to {out}.")
