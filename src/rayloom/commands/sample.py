from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.store import output_files
from rayloom.commands.options import Force, Threads
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.research.signals.results import MESHES, PICTURES, write_signal
from rayloom.research.signals.stored import Fit, open_fit


def sample(
    fitted: Fit | Place,
    out: Place | None = None,
    *,
    size: int | Sequence[int] | None = None,
    force: Force = False,
    threads: Threads = None,
) -> np.ndarray:
    """Sample a fit at any resolution.

    Args:
        fitted: The folder that `rayloom fit` wrote.
        out: The file to write: .npy, .png, or for a shape .obj, .ply, .stl or .glb.
        size: Pixels or voxels along the longest side. By default, as in the input.

    `size` may also be a shape. It returns the values.
    """
    result = fitted if isinstance(fitted, Fit) else load_fit(fitted)
    if path := None if out is None else Path(out).expanduser():
        suffixes = MESHES if result.record.kind == "shape" else PICTURES
        if path.suffix.lower() not in suffixes:
            raise RayloomError(f"Cannot write this fit to {path}. End its name with {' or '.join(suffixes)}.")
    with output_files(path, force=force) if path else nullcontext() as output, computing("cpu", threads):
        signal = result.on_grid(result.grid(size))
        if path and output:
            write_signal(output.staging / path.name, result, signal)
            output.commit()
    return result.as_array(signal)


def report(values: np.ndarray, show: Show, /, out: Path, **_: Any) -> None:
    show({"out": out, "shape": list(values.shape)}, f"Wrote {'x'.join(map(str, values.shape))} values to {out}.")


def load_fit(path: Place) -> Fit:
    """Open the folder that `fit` wrote."""
    return open_fit(Path(path).expanduser())
