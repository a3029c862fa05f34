from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.store import output_folder
from rayloom.commands.options import Crop, Device, Force, OwnMethod, Threads
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.editing.changes import Changes
from rayloom.editing.stored import RECORD_FILE, assembly_of, write_edit
from rayloom.models.inputs import inputs_of
from rayloom.models.opening import files_of, open_among_others, open_model, own_method
from rayloom.models.placing import placed
from rayloom.rendering.model import Model
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores


def edit(
    models: Model | Place | Sequence[Model | Place],
    out: Place,
    *,
    remove: str | Sequence[float] | None = None,
    crop: Crop = None,
    upright: bool = False,
    size: float | None = None,
    scale: float | None = None,
    turn: float = 0,
    move: str | Sequence[float] = "0,0,0",
    method: OwnMethod = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Model:
    """Cut, crop, scale, turn and move a model, or combine several.

    The changes are made in the order of the options below.

    Args:
        models: One model or more. Several are combined as they stand, and then changed as one.
        out: The folder for the new model, which needs no other.
        remove: A box to cut out, as x0,y0,z0,x1,y1,z1.
        upright: Stand the subject on the origin, with +z up.
        size: Scale so that the subject's longest side has this length.
        scale: Multiply all coordinates by this.
        turn: Degrees about the vertical through the origin, anticlockwise from above.
        move: x,y,z to add to all coordinates.
    """
    folder, changes = Path(out).expanduser(), Changes(remove, crop, upright, size, scale, turn, _numbers(move))
    listed = [models] if isinstance(models, str) or not isinstance(models, Sequence) else list(models)
    if not listed:
        raise RayloomError("Name one model or more to edit.")
    opened = [open_among_others(each, method) if isinstance(each, str | PathLike) else each for each in listed]
    for run in (model for model in opened if isinstance(model, Run)):
        if any(choice is not None for choice in run.method.viewing):
            raise RayloomError(f"An edit cannot keep the light or instant chosen for {run.folder}. Bake it first.")
    place = output_folder(folder, "edit", force=force, inputs=inputs_of(*opened), names=[RECORD_FILE])
    with place as output, computing(device, threads):
        assembly = changes.applied_to(assembly_of(list(map(placed, opened))))
        assert assembly.space  # An edit that cannot be opened fails here, before anything is written.
        method = own_method(part.source for part in assembly.parts)
        write_edit(output.staging, assembly, files_of)
        output.commit(RECORD_FILE)
    remove_scores(folder)
    return open_model(folder, method)


def report(edited: Model, show: Show, /, out: Path, **_: Any) -> None:
    text = f"Wrote {out}. It renders, meshes, bakes and opens in the viewer like any model."
    show({"out": out} | edited.space.describe(), text)


def _numbers(move: str | Sequence[float]) -> Sequence[float]:
    try:
        return [float(number) for number in move.split(",")] if isinstance(move, str) else move
    except ValueError:
        raise RayloomError(f"`move=` takes three numbers, as x,y,z, not {move!r}.") from None
