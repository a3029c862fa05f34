from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.store import output_folder
from rayloom.commands.options import Activation, CoordinateEncoding, Depth, Features, Force, Threads, Width
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.research.signals.defaults import chosen_design
from rayloom.research.signals.plots import draw_convergence, draw_kernels, draw_spectra
from rayloom.research.signals.tangents import Study, study

_SCALES = {"positional": 32, "gaussian": 8, "hash": 64, "none": 30}
_MOST_POINTS = 2048
_PLOTS = {"kernel.png": draw_kernels, "spectrum.png": draw_spectra, "convergence.png": draw_convergence}
_ARRAYS_FILE = "ntk.npz"


def ntk(
    out: Place | None = None,
    *,
    encoding: CoordinateEncoding = None,
    network: Activation = None,
    scale: float | None = None,
    features: Features = None,
    width: Width = None,
    depth: Depth = None,
    points: int = 128,
    steps: int = 500,
    seed: int = 0,
    force: Force = False,
    threads: Threads = None,
) -> Study:
    """Plot a network's neural tangent kernel, its spectrum, and the convergence that it predicts.

    The network is that of `fit`, but by default 512 wide.

    Args:
        out: The folder to make, for the plots and ntk.npz.
        scale: The bandwidth, as for `fit`.
        points: Evenly spaced along a line, on which the kernel is taken.
        steps: Of gradient descent, with which the prediction is compared.
        seed: Seeds the frequencies, the weights and the target.

    Without `out`, nothing is saved.
    """
    if not (8 <= points <= _MOST_POINTS and steps >= 1):
        raise RayloomError(f"`points=` must be between 8 and {_MOST_POINTS:,}, and `steps=` 1 or more.")
    check_seed(seed)

    def usual(name: str) -> dict[str, object]:
        sizes = {"width": 32, "depth": 1} if name == "hash" else {"width": 512}
        return {"extent": (1,), "channels": 1, "output": "linear", "scale": _SCALES.get(name, 1), **sizes}

    given = {"encoding": encoding, "network": network, "scale": scale, "features": features, "width": width}
    design = chosen_design(usual, depth=depth, **given)
    place = out and output_folder(Path(out).expanduser(), "ntk", force=force, names=[*_PLOTS, _ARRAYS_FILE])
    with place or nullcontext() as output, computing("cpu", threads):
        result = study(design, points, steps, seed)
        if output:
            for name, draw in _PLOTS.items():
                draw(output.staging / name, result)
            groups = {"kernel": result.kernels, "spectrum": result.spectra, "residuals": result.residuals}
            arrays = {f"{name}_{group}": array for group, each in groups.items() for name, array in each.items()}
            path = output.staging / _ARRAYS_FILE
            np.savez(path, allow_pickle=False, steps=result.steps, cycles=result.cycles, **arrays)
            output.commit()
    return result


def report(result: Study, show: Show, /, out: Path, **_: Any) -> None:
    show({"out": out} | result.facts())
