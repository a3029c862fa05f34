"""`fit`, `load_fit` and `sample`."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rayloom.api.machine import Device, computing
from rayloom.api.models import Place
from rayloom.base.errors import RayloomError
from rayloom.base.store import output_files, output_folder
from rayloom.devices.seeding import check_seed
from rayloom.fields.encodings import Encoding
from rayloom.priors.adapting import adapted_network, suited
from rayloom.priors.stored import Prior, as_prior
from rayloom.scenes.images import npy_bytes, write_png
from rayloom.signals import defaults, plots
from rayloom.signals.fitting import Schedule
from rayloom.signals.kspace import Origin, read_mri
from rayloom.signals.network import CoordinateNetwork, Network
from rayloom.signals.reading import read_ct, read_image
from rayloom.signals.sessions import finished, fit_visibly, with_best_scale
from rayloom.signals.shapes import read_shape, surface_file
from rayloom.signals.stored import RECORD_FILE, Fit, open_fit, write_fit
from rayloom.signals.tasks import Kind, Pixels, Task
from rayloom.training.budget import Budget, Tally

COMPARISON_FILE, SEARCH_FILE = "comparison.png", "bandwidth.png"

_READERS: dict[str, Callable[..., Task]] = {"image": read_image, "shape": read_shape, "ct": read_ct, "mri": read_mri}
_PICTURES, _MESHES = (".png", ".npy"), (".obj", ".ply", ".stl", ".glb", ".npy")
_RESULTS = {"image": (".png",), "shape": (".obj",), "ct": _PICTURES, "mri": _PICTURES}
_SHAPE_HOLD_OUT = 16
_GENTLY = 0.3  # Of the usual learning rate, which would shake out what a prior knows.


def fit(
    kind: Kind,
    source: Any,
    out: Place | None = None,
    *,
    encoding: Encoding | None = None,
    network: Network | None = None,
    scale: float | None = None,
    features: int | None = None,
    width: int | None = None,
    depth: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    learning_rate: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    hold_out: int | None = None,
    stride: int | None = None,
    downscale: float | None = None,
    angles: Any = None,
    size: int | None = None,
    projections: int | None = None,
    mask: Any = None,
    acceleration: float | None = None,
    origin: Origin | None = None,
    points: int | None = None,
    prior: Prior | Place | None = None,
    force: bool = False,
    device: Device = "auto",
    threads: int | None = None,
) -> Fit:
    """Fit a coordinate network to a picture, a mesh, a CT scan or an MRI scan, and save it in `out` if that is given.

    `source`, `angles` and `mask` are files or arrays. Without a `scale`, the bandwidth is chosen on measurements that
    are held out for the purpose. With a `prior`, fitting goes on from its network, once that has been adapted; `steps`
    may then be 0. The other keywords are the flags of `rayloom fit`.
    """
    _check(kind, learning_rate, batch, seed)
    budget = Budget(
        seconds, defaults.STEPS[kind] if seconds is None and (steps is None or (prior and not steps)) else steps
    )
    choices = {
        "encoding": encoding,
        "network": network,
        "scale": scale,
        "features": features,
        "width": width,
        "depth": depth,
    }
    if prior and (name := next((name for name, value in choices.items() if value is not None), None)):
        raise RayloomError(f"The prior has its own {name}. Leave out --{name}.")
    start = as_prior(prior) if prior else None
    inputs = [Path(each).expanduser() for each in (source, angles, mask, prior) if isinstance(each, str | PathLike)]
    names = [RECORD_FILE, COMPARISON_FILE, *(f"fit{suffix}" for suffix in _RESULTS[kind])]
    place = out and output_folder(Path(out).expanduser(), "fit", force=force, inputs=inputs, names=names)
    with place or nullcontext() as output, computing(device, threads):
        scan = {"angles": angles, "size": size, "projections": projections, "mask": mask, "acceleration": acceleration}
        task = _read(kind, source, origin=origin, points=points, downscale=downscale, **scan)
        seen, unseen = _split(suited(task, start) if start else task, hold_out, stride)
        module, early = adapted_network(start, seen) if start else (None, Tally())
        design = module.design if module else defaults.design_for(seen, **choices)
        rate = learning_rate or defaults.learning_rate_for(design) * (_GENTLY if start else 1)
        batch = batch or defaults.batch_for(design, seen)
        schedule, spent = Schedule(budget, rate, batch, seed=seed), 0.0
        search: dict[float, float] = {}
        if not module and scale is None and defaults.needs_search(design, seen):
            design, search, spent = with_best_scale(design, seen, schedule)
            schedule = replace(schedule, budget=Budget(max(seconds - spent, seconds / 8))) if seconds else schedule
        module = module or CoordinateNetwork(design, seed)
        tally = Tally() if steps == 0 else fit_visibly(module, seen, schedule)
        times = {"steps": early.steps + tally.steps, "seconds": early.seconds + tally.seconds, "search_seconds": spent}
        result, signal = finished(module, seen, unseen, search=search, **times)
        if output:
            _write(output.staging, result, seen, signal)
            output.commit(RECORD_FILE)
    return result


def load_fit(path: Place) -> Fit:
    """Open the folder that `fit` wrote."""
    return open_fit(Path(path).expanduser())


def sample(
    fitted: Fit | Place,
    out: Place | None = None,
    *,
    size: int | Sequence[int] | None = None,
    force: bool = False,
    threads: int | None = None,
) -> np.ndarray:
    """A fit's signal on a grid with this longest side, or of this shape.

    `out` may be a .npy, a .png, or for a shape a .obj, .ply, .stl or .glb.
    """
    result = fitted if isinstance(fitted, Fit) else load_fit(fitted)
    if path := None if out is None else Path(out).expanduser():
        suffixes = _MESHES if result.record.kind == "shape" else _PICTURES
        if path.suffix.lower() not in suffixes:
            raise RayloomError(f"Cannot write this fit to {path}. End its name with {' or '.join(suffixes)}.")
    with output_files(path, force=force) if path else nullcontext() as output, computing("cpu", threads):
        signal = result.on_grid(result.grid(size))
        if path and output:
            _write_signal(output.staging / path.name, result, signal)
            output.commit()
    return result.as_array(signal)


def _check(kind: str, learning_rate: float | None, batch: int | None, seed: int) -> None:
    if kind not in _READERS:
        raise RayloomError(f"There is no task {kind!r}. Choose {', '.join(_READERS)}.")
    if not all(value is None or 0 < value < math.inf for value in (learning_rate, batch)):
        raise RayloomError("--learning-rate and --batch must be more than 0 and finite.")
    check_seed(seed)
    if batch and kind in ("ct", "mri"):
        raise RayloomError("Every step of a scan takes all its measurements. Leave out --batch.")


def _read(kind: str, source: Any, **options: Any) -> Task:
    given = {name: value for name, value in options.items() if value is not None}
    if stray := sorted(given.keys() - inspect.signature(_READERS[kind]).parameters):
        raise RayloomError(f"`fit {kind}` has no use for --{stray[0]}. Leave it out.")
    return _READERS[kind](source, **given)


def _split(task: Task, hold_out: int | None, stride: int | None) -> tuple[Task, Task | None]:
    if stride is not None:
        if not (type(task) is Pixels and hold_out is None and stride >= 2):
            raise RayloomError("--stride is for an image, goes without --hold-out, and must be 2 or more.")
        return task.split(task.off_lattice(stride))
    if hold_out is not None and hold_out < 2:
        raise RayloomError(f"--hold-out must be 2 or more, not {hold_out}.")
    hold_out = hold_out or _SHAPE_HOLD_OUT * (task.kind == "shape")  # Points cost nothing.
    return task.split(task.spare(hold_out)) if hold_out else (task, None)


def _write(folder: Path, result: Fit, task: Task, signal: Tensor) -> None:
    record, design, metric = result.record, result.record.design, task.metric
    score = f"IoU {record.scores[metric]:.3f}" if metric == "iou" else f"{record.scores[metric]:.2f} dB"
    plots.draw_comparison(folder / COMPARISON_FILE, task, signal, f"{design}: {score} on {record.scored_on}")
    if record.search:
        plots.draw_search(folder / SEARCH_FILE, record.search, design.scale, metric)
    for suffix in _RESULTS[record.kind] if record.kind != "shape" or signal.max() > 0 else ():
        _write_signal(folder / f"fit{suffix}", result, signal)
    write_fit(folder, result)


def _write_signal(path: Path, result: Fit, signal: Tensor) -> None:
    record, suffix = result.record, path.suffix.lower()
    if suffix == ".npy":
        path.write_bytes(npy_bytes(result.as_array(signal)))
    elif suffix == ".png":
        write_png(path, (255 * plots.plain_view(signal).clamp(0, 1)).round().byte().numpy())
    else:
        sides = record.length * np.array(record.design.extent)
        path.write_bytes(surface_file(signal[..., 0].numpy(), np.array(record.origin), sides, suffix))
