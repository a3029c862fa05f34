from pathlib import Path
from typing import TYPE_CHECKING

import rayloom
from rayloom.cli.options import Codec, Crop, Device, Force, HoldOut, Json, MaxMegabytes, Threads, Title, show

if TYPE_CHECKING:
    from rayloom.api.making import Made


def make(
    input: Path,
    /,
    *,
    out: Path,
    seconds: float | None = None,
    hold_out: HoldOut = None,
    codec: Codec = "png",
    max_mb: MaxMegabytes = None,
    title: Title = None,
    crop: Crop = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Turn a video or photos into a web page, a mesh and a video. Run it again to continue.

    Parameters
    ----------
    input
        A video, a folder of photos, or a scene that has poses already.
    out
        The folder to make.
    seconds
        Training time. By default 60 to 180, to suit the scene. A larger budget later goes on training.
    """
    made = rayloom.make(
        input,
        out,
        seconds=seconds,
        hold_out=hold_out,
        codec=codec,
        max_mb=max_mb,
        title=title,
        crop=crop,
        force=force,
        device=device,
        threads=threads,
    )
    show_made(made, as_json)


def show_made(made: "Made", as_json: bool) -> None:
    parts = {
        "scene": "the photos and their cameras",
        "run": "the trained model",
        "cropped": "the part of it that was kept" if "crop" in made.products else None,
        "baked": "the same as voxels, which render faster",
        "mesh.glb": "a textured mesh of the subject",
        "tour.mp4": "a flight through the scene",
        "eval": f"{made.psnr or 0:.1f} dB on {made.views} views that training never saw" if made.views else None,
    }
    lines = [f"  {name:10} {text}" for name, text in parts.items() if text and (made.out / name).exists()]
    opening = (
        f"Open {made.page} ({made.page_megabytes:.1f} MB) in a browser. To share it, send or upload that one file."
    )
    show(made.model_dump(mode="json"), as_json, "\n".join([f"Made {made.out}:", *lines, opening]))
