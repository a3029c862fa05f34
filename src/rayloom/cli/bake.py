from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import rayloom
from rayloom.cli.options import Codec, Device, Force, Json, MaxMegabytes, OwnMethod, Threads, Title, show


def bake(
    model: Path,
    /,
    *,
    out: Path,
    to: Literal["snerg"] = "snerg",
    codec: Codec = "png",
    max_mb: MaxMegabytes = None,
    seconds: float = 20,
    scene: Path | None = None,
    visibility: Annotated[bool, Parameter(negative="--no-visibility", show_default=False)] = True,
    title: Title = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Bake a model into sparse voxels, and write a web page that shows them.

    Parameters
    ----------
    model
        A run folder, or a baked one.
    out
        The folder to make. It is a model too, and its index.html needs no other file.
    to
        The baked form.
    seconds
        The most time to spend on tuning the voxels and the shader. 0 skips that.
    scene
        The training photos, if they have moved. Without them, tuning uses the model's own renders.
    visibility
        Drop what no training camera saw.
    """
    from rayloom.viewer.page import PAGE_FILE

    rayloom.bake(
        rayloom.load(model, method=method),
        out,
        to=to,
        codec=codec,
        max_mb=max_mb,
        seconds=seconds,
        scene=scene,
        visibility=visibility,
        title=title,
        force=force,
        device=device,
        threads=threads,
    )
    facts, page = rayloom.info(out), out / PAGE_FILE
    megabytes = page.stat().st_size / 1e6
    text = (
        f"Baked {facts['blocks']:,} blocks of {'x'.join(map(str, facts['voxels_a_side']))} voxels into {out}.\n"
        f"Open {page} ({megabytes:.1f} MB) in a browser. To share it, send or upload that one file."
    )
    show({"out": out, "page": page, "page_megabytes": megabytes} | facts, as_json, text)
