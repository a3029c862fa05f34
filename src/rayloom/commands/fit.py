import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.shell import quoted
from rayloom.base.store import output_folder
from rayloom.commands.options import Activation, CoordinateEncoding, Depth, Device, Features, Force, Threads, Width
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.research.priors.adapting import adapted_network, suited
from rayloom.research.priors.stored import Prior, as_prior
from rayloom.research.signals import defaults
from rayloom.research.signals.fitting import Schedule
from rayloom.research.signals.kspace import Origin, read_mri
from rayloom.research.signals.network import CoordinateNetwork
from rayloom.research.signals.reading import read_ct, read_image
from rayloom.research.signals.results import COMPARISON_FILE, SUFFIXES, write_results
from rayloom.research.signals.sessions import finished, fit_visibly, with_best_scale
from rayloom.research.signals.shapes import read_shape
from rayloom.research.signals.stored import RECORD_FILE, Fit
from rayloom.research.signals.tasks import Kind, Pixels, Task
from rayloom.training.budget import Budget, Counters

_READERS: dict[str, Callable[..., Task]] = {"image": read_image, "shape": read_shape, "ct": read_ct, "mri": read_mri}
_SHAPE_HOLD_OUT = 16
_GENTLY = 0.3  # Of the usual learning rate, which would shake out what a prior knows.


def fit(
    kind: Kind,
    source: Place | Any,
    out: Place | None = None,
    *,
    encoding: CoordinateEncoding = None,
    network: Activation = None,
    scale: float | None = None,
    features: Features = None,
    width: Width = None,
    depth: Depth = None,
    steps: int | None = None,
    seconds: float | None = None,
    learning_rate: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    hold_out: int | None = None,
    stride: int | None = None,
    downscale: float | None = None,
    angles: Place | Any = None,
    size: int | None = None,
    projections: int | None = None,
    mask: Place | Any = None,
    acceleration: float | None = None,
    origin: Origin | None = None,
    points: int | None = None,
    prior: Prior | Place | None = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Fit:
    """Fit a coordinate network to a picture, a mesh, or a CT or MRI scan.

    Args:
        kind: The task.
        source: A picture, a mesh, a sinogram or k-space (.npy or .npz). For ct and mri, a picture gives a simulated
            scan.
        out: The folder to make.
        scale: The bandwidth. By default it is searched for, on measurements that are held out.
        steps: Of the final fit, and of each trial of the search. By default 1,000, or 300 for a scan.
        seconds: A budget in time instead, for the search and the fit together.
        learning_rate: At its highest. By default it suits the encoding.
        batch: Pixels or points in a step.
        seed: Seeds the frequencies, the weights and the batches.
        hold_out: Keep one in K of the pixels, points, projections or Fourier coefficients for the score.
        stride: image: fit every K-th row and column, and score the other pixels. 2 fits a quarter.
        downscale: Divide each side of a picture by this.
        angles: ct: a .npy or text file with the sinogram's angles, in degrees or radians.
        size: ct: the slice's side in pixels. By default, the number of detectors.
        projections: ct: how many to simulate. By default 20.
        mask: mri: a .npy file or a picture that is not 0 where k-space was measured.
        acceleration: mri: simulate a mask with one in so many coefficients. For a picture, by default 8.
        origin: mri: where the picture's origin was when it was transformed. By default it is found.
        points: shape: how many to label as inside or outside. By default 524,288.
        prior: image, ct: go on from this file of `rayloom prior train`, once it has adapted. `steps=` may then be 0.

    `source`, `angles` and `mask` may also be arrays. Without `out`, nothing is saved.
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
        raise RayloomError(f"The prior has its own {name}. Leave out `{name}=`.")
    start = as_prior(prior) if prior else None
    inputs = [Path(each).expanduser() for each in (source, angles, mask, prior) if isinstance(each, str | PathLike)]
    names = [RECORD_FILE, COMPARISON_FILE, *(f"fit{suffix}" for suffix in SUFFIXES[kind])]
    place = out and output_folder(Path(out).expanduser(), "fit", force=force, inputs=inputs, names=names)
    with place or nullcontext() as output, computing(device, threads):
        scan = {"angles": angles, "size": size, "projections": projections, "mask": mask, "acceleration": acceleration}
        task = _read(kind, source, origin=origin, points=points, downscale=downscale, **scan)
        seen, unseen = _split(suited(task, start) if start else task, hold_out, stride)
        module, early = adapted_network(start, seen) if start else (None, Counters())
        design = module.design if module else defaults.design_for(seen, **choices)
        rate = learning_rate or defaults.learning_rate_for(design) * (_GENTLY if start else 1)
        batch = batch or defaults.batch_for(design, seen)
        schedule, spent = Schedule(budget, rate, batch, seed=seed), 0.0
        search: dict[float, float] = {}
        if not module and scale is None and defaults.needs_search(design, seen):
            design, search, spent = with_best_scale(design, seen, schedule)
            schedule = replace(schedule, budget=Budget(max(seconds - spent, seconds / 8))) if seconds else schedule
        module = module or CoordinateNetwork(design, seed)
        counters = Counters() if steps == 0 else fit_visibly(module, seen, schedule)
        times = {
            "steps": early.steps + counters.steps,
            "seconds": early.seconds + counters.seconds,
            "search_seconds": spent,
        }
        result, signal = finished(module, seen, unseen, search=search, **times)
        if output:
            write_results(output.staging, result, seen, signal)
            output.commit(RECORD_FILE)
    return result


def report(result: Fit, show: Show, /, out: Path, **_: Any) -> None:
    facts, record = result.facts(), result.record
    score = f"IoU {facts['iou']:.3f}" if "iou" in facts else f"PSNR {facts['psnr']:.2f} dB"
    searched = f"The search chose the scale {record.design.scale:g} in {record.search_seconds:.1f} s.\n"
    text = (
        f"{score} on {record.scored_on}, after {record.steps:,} steps in {record.seconds:.1f} s. "
        f"See {out / COMPARISON_FILE}.\n{searched if record.search else ''}"
        f"Next: rayloom sample {quoted(out)} --size N --out FILE"
    )
    show({"out": out} | facts, text)


def _check(kind: str, learning_rate: float | None, batch: int | None, seed: int) -> None:
    if kind not in _READERS:
        raise RayloomError(f"There is no task {kind!r}. Choose {', '.join(_READERS)}.")
    if not all(value is None or 0 < value < math.inf for value in (learning_rate, batch)):
        raise RayloomError("`learning_rate=` and `batch=` must be more than 0 and finite.")
    check_seed(seed)
    if batch and kind in ("ct", "mri"):
        raise RayloomError("Every step of a scan takes all its measurements. Leave out `batch=`.")


def _read(kind: str, source: Any, **options: Any) -> Task:
    given = {name: value for name, value in options.items() if value is not None}
    if stray := sorted(given.keys() - inspect.signature(_READERS[kind]).parameters):
        raise RayloomError(f"`fit {kind}` has no use for `{stray[0]}=`. Leave it out.")
    return _READERS[kind](source, **given)


def _split(task: Task, hold_out: int | None, stride: int | None) -> tuple[Task, Task | None]:
    if stride is not None:
        if not (type(task) is Pixels and hold_out is None and stride >= 2):
            raise RayloomError("`stride=` is for an image, goes without `hold_out=`, and must be 2 or more.")
        return task.split(task.off_lattice(stride))
    if hold_out is not None and hold_out < 2:
        raise RayloomError(f"`hold_out=` must be 2 or more, not {hold_out}.")
    hold_out = hold_out or _SHAPE_HOLD_OUT * (task.kind == "shape")  # Points cost nothing.
    return task.split(task.spare(hold_out)) if hold_out else (task, None)
