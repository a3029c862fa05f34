from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import rayloom
from rayloom.base.shell import quoted
from rayloom.cli.options import (
    Codec,
    Device,
    Force,
    Json,
    Light,
    MaxMegabytes,
    OwnMethod,
    Threads,
    Time,
    Title,
    parsed_settings,
    show,
)


def bake(
    model: Path,
    /,
    *settings: Annotated[str, Parameter(allow_leading_hyphen=True)],
    out: Path,
    to: Literal["snerg", "plenoctree", "kilonerf", "fastnerf"] = "snerg",
    codec: Codec = "png",
    max_mb: MaxMegabytes = None,
    seconds: float | None = None,
    steps: int | None = None,
    preset: str | None = None,
    seed: int | None = None,
    scene: Path | None = None,
    visibility: Annotated[bool, Parameter(negative="--no-visibility", show_default=False)] = True,
    title: Title = None,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Bake a model into a form that renders quickly: by default sparse voxels, with a web page that shows them.

    Parameters
    ----------
    model
        A run folder, or a baked or edited one.
    settings
        The form's own, as further flags: --resolution 256. `rayloom info BAKED` lists them. snerg has none.
    out
        The folder to make. It is a model too.
    to
        The baked form. Only snerg has a page, and takes --codec, --max-mb, --no-visibility and --title.
    seconds
        The time to spend on training and tuning. For snerg at most 20 by default, and 0 skips it.
    steps
        A budget in steps instead. Not for snerg.
    preset
        paper has the published settings. Not for snerg.
    seed
        Seeds all that is random. By default 0. Not for snerg.
    scene
        The training photos, if they have moved. Without them, tuning uses the model's own renders.
    visibility
        Drop what no training camera saw.
    """
    from rayloom.viewer.page import PAGE_FILE

    rayloom.bake(
        rayloom.load(model, light=light, time=time, method=method),
        out,
        to=to,
        codec=codec,
        max_mb=max_mb,
        seconds=seconds,
        steps=steps,
        preset=preset,
        seed=seed,
        scene=scene,
        visibility=visibility,
        title=title,
        force=force,
        device=device,
        threads=threads,
        **parsed_settings(settings, rayloom.bake),
    )
    facts, page = rayloom.info(out), out / PAGE_FILE
    if to != "snerg":
        text = f"Baked {facts['megabytes']:.1f} MB of {to} into {out}.\nNext: rayloom view {quoted(out)}"
        show({"out": out} | facts, as_json, text)
        return
    megabytes = page.expanduser().stat().st_size / 1e6
    text = (
        f"Baked {facts['blocks']:,} blocks of {'x'.join(map(str, facts['voxels_a_side']))} voxels into {out}.\n"
        f"Open {page} ({megabytes:.1f} MB) in a browser. To share it, send or upload that one file."
    )
    show({"out": out, "page": page, "page_megabytes": megabytes} | facts, as_json, text)
