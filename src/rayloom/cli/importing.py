from pathlib import Path

import rayloom
from rayloom.cli.options import Device, Force, HoldOut, Json, Threads, next_steps, show


def import_nerf(
    weights: Path,
    /,
    *,
    scene: Path,
    out: Path,
    hold_out: HoldOut = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Make a run from the weights of a classic NeRF.

    Parameters
    ----------
    weights
        A folder with coarse/ and fine/, each holding shapes.txt and a .bin file for each tensor.
    scene
        The scene that they were trained on, which gives the cameras and the bounds.
    out
        The run folder to make.
    """
    run = rayloom.import_nerf(weights, scene, out, hold_out=hold_out, force=force, device=device, threads=threads)
    show({"run": out}, as_json, f"Imported into {out}.\n{next_steps(out, bool(run.capture.test))}")
