"""`edit`."""

from collections.abc import Sequence
from pathlib import Path

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place, as_model, files_of, inputs_of, load, own_method
from rayloom.base.errors import RayloomError
from rayloom.base.store import output_folder
from rayloom.editing.changes import Changes, Crop
from rayloom.editing.stored import RECORD_FILE, assembly_of, write_edit
from rayloom.rendering.model import Model
from rayloom.training.runs import Run
from rayloom.training.scoring import remove_scores


def edit(
    models: Model | Place | Sequence[Model | Place],
    out: Place,
    *,
    remove: Crop | None = None,
    crop: Crop | None = None,
    upright: bool = False,
    size: float | None = None,
    scale: float | None = None,
    turn: float = 0,
    move: Sequence[float] = (0, 0, 0),
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Model:
    """Combine models as they stand, change the whole, and keep it in the folder `out`, which needs no other.

    In this order: `remove` a box (x0, y0, z0, x1, y1, z1); `crop` to one, or to "subject"; stand the subject `upright`
    on the origin; `scale`, or give the subject's longest side a `size`; `turn` by degrees about the vertical; `move`.
    """
    folder, changes = Path(out).expanduser(), Changes(remove, crop, upright, size, scale, turn, move)
    listed = [models] if isinstance(models, str) or not isinstance(models, Sequence) else list(models)
    if not listed:
        raise RayloomError("Name one model or more to edit.")
    place = output_folder(folder, "edit", force=force, inputs=inputs_of(*listed), names=[RECORD_FILE])
    with place as output, computing(device, threads):
        opened = list(map(as_model, listed))
        for run in (model for model in opened if isinstance(model, Run)):
            if any(choice is not None for choice in run.method.viewing):
                raise RayloomError(f"An edit cannot keep the light or instant chosen for {run.folder}. Bake it first.")
        assembly = changes.applied_to(assembly_of(opened))
        assert assembly.space  # An edit that cannot be opened fails here, before anything is written.
        method = own_method(part.source for part in assembly.parts)
        write_edit(output.staging, assembly, files_of)
        output.commit(RECORD_FILE)
    remove_scores(folder)
    return load(folder, method=method)
