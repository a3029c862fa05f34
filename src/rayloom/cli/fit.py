from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

import rayloom
from rayloom.base.shell import quoted
from rayloom.cli.options import Device, Force, Json, Threads, show

Encoding = Annotated[
    Literal["none", "basic", "positional", "gaussian", "hash"] | None,
    Parameter(help="Of the coordinates. By default gaussian, or none for a SIREN."),
]
Network = Annotated[Literal["relu", "siren"] | None, Parameter(help="The layers' activation. By default relu.")]
Features = Annotated[int | None, Parameter(help="The number of positional or Gaussian frequencies.")]
Width = Annotated[int | None, Parameter(help="Of the hidden layers.")]
Depth = Annotated[int | None, Parameter(help="The number of hidden layers.")]


def fit(
    kind: Literal["image", "shape", "ct", "mri"],
    source: Annotated[Path, Parameter(name="INPUT")],
    /,
    *,
    out: Path,
    encoding: Encoding = None,
    network: Network = None,
    scale: float | None = None,
    hold_out: int | None = None,
    stride: int | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    downscale: float | None = None,
    angles: Path | None = None,
    size: int | None = None,
    projections: int | None = None,
    mask: Path | None = None,
    acceleration: float | None = None,
    origin: Literal["corner", "centre"] | None = None,
    points: int | None = None,
    prior: Path | None = None,
    features: Features = None,
    width: Width = None,
    depth: Depth = None,
    learning_rate: float | None = None,
    batch: int | None = None,
    seed: int = 0,
    device: Device = "auto",
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Fit a coordinate network to a picture, a mesh, or a CT or MRI scan.

    Parameters
    ----------
    kind
        The task.
    source
        A picture, a mesh, a sinogram or k-space (.npy or .npz). For ct and mri, a picture gives a simulated scan.
    out
        The folder to make.
    scale
        The bandwidth. By default it is searched for, on measurements that are held out.
    hold_out
        Keep one in K of the pixels, points, projections or Fourier coefficients for the score.
    stride
        image: fit every K-th row and column, and score the other pixels. 2 fits a quarter.
    steps
        Of the final fit, and of each trial of the search. By default 1,000, or 300 for a scan.
    seconds
        A budget in time instead, for the search and the fit together.
    downscale
        Divide each side of a picture by this.
    angles
        ct: a .npy or text file with the sinogram's angles, in degrees or radians.
    size
        ct: the slice's side in pixels. By default, the number of detectors.
    projections
        ct: how many to simulate. By default 20.
    mask
        mri: a .npy file or a picture that is not 0 where k-space was measured.
    acceleration
        mri: simulate a mask with one in so many coefficients. For a picture, by default 8.
    origin
        mri: where the picture's origin was when it was transformed. By default it is found.
    points
        shape: how many to label as inside or outside. By default 524,288.
    prior
        image, ct: start from this file of `rayloom prior train`.
    learning_rate
        At its highest. By default it suits the encoding.
    batch
        Pixels or points in a step.
    seed
        Seeds the frequencies, the weights and the batches.
    """
    options = {name: value for name, value in locals().items() if name != "as_json"}
    result = rayloom.fit(**options)
    facts, record = result.facts(), result.record
    score = f"IoU {facts['iou']:.3f}" if "iou" in facts else f"PSNR {facts['psnr']:.2f} dB"
    searched = f"The search chose the scale {record.design.scale:g} in {record.search_seconds:.1f} s.\n"
    text = (
        f"{score} on {record.scored_on}, after {record.steps:,} steps in {record.seconds:.1f} s. "
        f"See {out / 'comparison.png'}.\n{searched if record.search else ''}"
        f"Next: rayloom sample {quoted(out)} --size N --out FILE"
    )
    show({"out": out} | facts, as_json, text)


def sample(
    fit: Path,
    /,
    *,
    out: Path,
    size: int | None = None,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Sample a fit at any resolution.

    Parameters
    ----------
    fit
        The folder that `rayloom fit` wrote.
    out
        The file to write: .npy, .png, or for a shape .obj, .ply, .stl or .glb.
    size
        Pixels or voxels along the longest side. By default, as in the input.
    """
    shape = rayloom.sample(fit, out, size=size, force=force, threads=threads).shape
    show({"out": out, "shape": list(shape)}, as_json, f"Wrote {'x'.join(map(str, shape))} values to {out}.")
