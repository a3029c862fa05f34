from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import rayloom
from rayloom.cli.options import Crop, Device, Force, Json, OwnMethod, Threads, show


def edit(
    *models: Path,
    out: Path,
    remove: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    crop: Crop = None,
    upright: Annotated[bool, Parameter(show_default=False)] = False,
    size: float | None = None,
    scale: float | None = None,
    turn: float = 0,
    move: Annotated[str, Parameter(allow_leading_hyphen=True)] = "0,0,0",
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Cut, crop, scale, turn and move a model, or combine several.

    The changes are made in the order of the flags below.

    Parameters
    ----------
    models
        One model's folder or more. Several are combined as they stand, and then changed as one.
    out
        The folder for the new model.
    remove
        A box to cut out, as x0,y0,z0,x1,y1,z1.
    upright
        Stand the subject on the origin, with +z up.
    size
        Scale so that the subject's longest side has this length.
    scale
        Multiply all coordinates by this.
    turn
        Degrees about the vertical through the origin, anticlockwise from above.
    move
        x,y,z to add to all coordinates.
    """
    try:
        shift = [float(number) for number in move.split(",")]
    except ValueError:
        raise rayloom.RayloomError(f"--move takes three numbers, as x,y,z, not {move!r}.") from None
    from rayloom.api.models import load_among_others

    edited = rayloom.edit(
        [load_among_others(model, method) for model in models],
        out,
        remove=remove,
        crop=crop,
        upright=upright,
        size=size,
        scale=scale,
        turn=turn,
        move=shift,
        force=force,
        device=device,
        threads=threads,
    )
    facts = {"out": out} | edited.space.describe()
    show(facts, as_json, f"Wrote {out}. It renders, meshes, bakes and opens in the viewer like any model.")
