"""Pictures and CT scans as tasks: measurements as people have them, or simulated from a picture."""

import math
from dataclasses import replace

import numpy as np
import torch

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.research.signals.arrays import (
    Source,
    array_under,
    check_room,
    is_deep_picture,
    is_picture_file,
    name_of,
    read_array,
    read_grey,
    read_picture,
)
from rayloom.research.signals.radon import Projector
from rayloom.research.signals.tasks import Pixels, Projections, grid_points, within

PROJECTIONS = 20
_MOST_PROJECTIONS = 10_000


def read_image(source: Source, *, downscale: float = 1) -> Pixels:
    return Pixels.of(read_picture(source, downscale))


def read_ct(
    source: Source,
    *,
    angles: Source | None = None,
    size: int | None = None,
    projections: int | None = None,
    downscale: float = 1,
) -> Projections:
    """With `angles`, or with them in an .npz, `source` is a sinogram. Otherwise it is a picture to scan."""
    angles = array_under(source, ["angles", "theta"]) if angles is None else angles
    if angles is not None:
        if projections is not None or downscale != 1:
            raise RayloomError("`projections=` and `downscale=` are for a picture, not a sinogram. Leave them out.")
        return _measured_ct(source, _degrees(angles), size)
    if size is not None or (projections is None and not is_picture_file(source)):
        raise RayloomError(
            f"{name_of(source)} has no angles. For a sinogram give `angles=FILE`, "
            "and for a picture to scan, `projections=N` without `size=`."
        )
    projections = PROJECTIONS if projections is None else projections
    if not 1 <= projections <= _MOST_PROJECTIONS:
        raise RayloomError(f"`projections=` must be between 1 and {_MOST_PROJECTIONS:,}, not {projections}.")
    picture, unit = scaled(read_grey(source, downscale), source)
    return replace(Projections.of(picture, np.linspace(0, 180, projections, endpoint=False)), unit=unit)


def scaled(signal: np.ndarray, source: Source) -> tuple[np.ndarray, float]:
    """An array from 0 to 1, and the value that its 1 stands for."""
    unit = 1 if is_picture_file(source) and not is_deep_picture(source) else float(signal.max())
    unit = unit if signal.any() else 1
    if signal.min() < -0.01 * unit or unit <= 0:
        raise RayloomError(f"{name_of(source)} has values below 0, which a scan cannot show. Add {-signal.min():g}.")
    return signal / unit, unit


def _degrees(source: Source) -> np.ndarray:
    angles = read_array(source, ["angles", "theta"])
    if angles.size != max(angles.shape, default=1) or np.iscomplexobj(angles):
        raise RayloomError(f"{name_of(source)} is not a list of angles: it is {angles.dtype} {angles.shape}.")
    if 0 < abs(angles).max() <= 2 * math.pi + 1e-3:
        log.info("No angle is beyond 2 pi, so they are taken as radians.")
        return np.rad2deg(angles.ravel().astype(float))
    return angles.ravel().astype(float)


def _measured_ct(source: Source, angles: np.ndarray, size: int | None) -> Projections:
    sinogram = read_array(source, ["sinogram", "sino", "projections"]).squeeze()
    sinogram = sinogram[None] if sinogram.ndim == len(angles) == 1 else sinogram
    if sinogram.ndim != 2 or np.iscomplexobj(sinogram) or len(angles) not in sinogram.shape:
        raise RayloomError(
            f"{name_of(source)} is {sinogram.dtype} {sinogram.shape}, and there are {len(angles)} angles. "
            "Give the real-valued sinogram of one slice, with a row or a column for each angle."
        )
    if sinogram.sum(dtype=float) <= 0:
        raise RayloomError(f"{name_of(source)} shows no attenuation. Give line integrals: -log(counts / flat field).")
    # Every projection of a slice has the same sum. That tells the axes of a square sinogram apart.
    sinogram = sinogram.astype(np.float64)
    rows = min((rows for rows in (sinogram.T, sinogram) if len(rows) == len(angles)), key=lambda r: r.sum(1).std())
    if rows[:, [0, -1]].mean() > 1.05 * rows.mean():
        log.warning("%s is brightest at its edges. For counts, give -log(counts / flat field).", name_of(source))
    side = detectors = rows.shape[1]
    if size is not None and not 2 <= (side := size) <= detectors:
        raise RayloomError(f"`size=` must be between 2 and the number of detectors, {detectors}, not {size}.")
    check_room(name_of(source), (side, side), "Bin the detectors first.")
    points, radius = grid_points((side, side)), (detectors // 2 + 0.01) / side  # What every projection sees.
    projector, measured = Projector((side, side), angles, detectors), torch.tensor(rows / rows.max()).float()
    peak = float(
        projector.filtered_back_projection(measured).reshape(-1, 1)[within(points, (side, side), radius)].max()
    )
    return Projections(
        shape=(side, side),
        points=points,
        measurements=measured / (peak * side),
        unit=peak * float(rows.max()),
        projector=projector,
        radius=radius,
    )
