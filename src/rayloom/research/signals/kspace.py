"""MRI scans as tasks: k-space as people have it, or simulated from a picture or a volume.

In here, k-space and masks start with frequency 0, as `numpy.fft.fftn` leaves them.
"""

import math
from typing import Literal

import numpy as np
import torch

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.research.signals.arrays import Source, array_under, is_picture_file, name_of, read_array, read_grey
from rayloom.research.signals.reading import scaled
from rayloom.research.signals.tasks import Spectrum, grid_points, opposites, radial_frequencies

Origin = Literal["corner", "centre"]
Axes = tuple[int, ...]

ACCELERATION = 8
_CLEAR_LEANING = 0.3  # A mask that was drawn evenly leans less than this by chance.
_KEYS = ("kspace", "k_space", "k", "image", "volume")


def read_mri(
    source: Source,
    *,
    mask: Source | None = None,
    acceleration: float | None = None,
    origin: Origin | None = None,
    downscale: float = 1,
) -> Spectrum:
    """Complex numbers, or pairs along a last axis, are k-space. Real numbers are a picture or a volume to scan."""
    mask = array_under(source, ["mask"]) if mask is None else mask
    if acceleration is not None and not (mask is None and 1 <= acceleration < math.inf):
        raise RayloomError("`acceleration=` makes a mask, so it goes without one, and must be 1 or more.")
    array = None if is_picture_file(source) else read_array(source, _KEYS).squeeze()
    if array is not None and (np.iscomplexobj(array) or array.shape[-1:] == (2,)):
        (kspace, centred), unit = _measured(array, source, origin, downscale), None
    else:
        signal, unit = scaled(read_grey(source, downscale, most_axes=3), source)
        if array is not None and mask is not None:
            log.info("%s is not complex, so it is taken as a picture to scan, not as k-space.", name_of(source))
        kspace, centred = np.fft.fftn(signal, norm="ortho"), None
        acceleration = acceleration or ACCELERATION
    known = kspace != 0 if unit is None else np.ones(kspace.shape, bool)
    if mask is not None:
        seen = _read_mask(mask, known, centred)
        if 2 * (seen & known).sum() < seen.sum():
            raise RayloomError(f"{name_of(source)} is 0 in most of its mask. Check that the two belong together.")
    else:
        seen = known & gaussian_mask(kspace.shape, acceleration) if acceleration else known
    return _task(kspace, seen, unit, complete=known.mean() > 0.99)


def gaussian_mask(shape: tuple[int, ...], acceleration: float) -> np.ndarray:
    """One coefficient in `acceleration`, drawn without replacement from a Gaussian about frequency 0."""
    radii = radial_frequencies(shape)
    deviation = 0.6 * np.quantile(radii, 1 / acceleration) + 1 / max(shape)
    keys = np.random.default_rng(0).gumbel(size=shape) - (radii / deviation) ** 2 / 2
    keys.flat[0] = keys.max() + 1
    return keys >= np.quantile(keys, 1 - 1 / acceleration)


def _measured(array: np.ndarray, source: Source, origin: Origin | None, downscale: float) -> tuple[np.ndarray, Axes]:
    """The k-space, and the axes along which it came centred."""
    kspace = array.astype(complex) if np.iscomplexobj(array) else array[..., 0] + 1j * array[..., 1].astype(float)
    if kspace.ndim not in (2, 3) or not kspace.any() or downscale != 1:
        raise RayloomError(
            f"{name_of(source)} is k-space of shape {kspace.shape}. "
            "Give one coil's slice or volume, not all 0, and no `downscale=`."
        )
    if kspace.ndim == 3:
        log.info("K-space of shape %s is taken as one volume. Give coils or slices one at a time.", kspace.shape)
    centred = _centred_axes(abs(kspace) ** 2)
    kspace = np.fft.ifftshift(kspace, centred)
    signal = np.fft.ifftn(kspace)
    if origin is None:
        origin = "centre" if centred and _is_split(abs(signal)) else "corner"
        if centred:
            log.info("The picture's origin is taken as its %s. If it comes out in quarters, pass `origin=`.", origin)
    return np.fft.fftn(np.fft.fftshift(signal)) * (kspace != 0) if origin == "centre" else kspace, centred


def _leanings(weights: np.ndarray) -> list[float]:
    """For each axis, from -1 if all the weight lies in its middle to 1 if it lies at its ends."""
    profiles = (np.moveaxis(weights, axis, 0).reshape(side, -1).sum(1) for axis, side in enumerate(weights.shape))
    return [np.fft.fft(profile)[1].real / profile.sum() for profile in profiles]


def _centred_axes(weights: np.ndarray) -> Axes:
    """The axes along which more of the weight lies in the middle than at the ends."""
    axes, leanings = range(weights.ndim), _leanings(weights)
    clear = max(leanings, key=abs)  # An axis that is sampled throughout goes with the others.
    return tuple(axis for axis in axes if (leanings[axis] if abs(leanings[axis]) > 1e-6 else clear) < -1e-6)


def _is_split(magnitude: np.ndarray) -> bool:
    """Whether the edges of the field of view, which are dark or else a seam, run through the middle of the array."""

    def edges(picture: np.ndarray) -> tuple[float, float]:
        pairs = [(picture.take(0, axis), picture.take(-1, axis)) for axis in range(picture.ndim)]
        return sum((a + b).mean() for a, b in pairs), sum(abs(a - b).mean() for a, b in pairs)

    (level, seam), (other_level, other_seam) = edges(magnitude), edges(np.fft.fftshift(magnitude))
    return other_level < level if max(level, other_level) > 2 * min(level, other_level) else other_seam > seam


def _read_mask(source: Source, known: np.ndarray, centred: Axes | None) -> np.ndarray:
    """The mask, laid so that it covers the coefficients that are `known`, if there is such a way.

    Otherwise it is `centred` as the k-space was, unless it clearly is not.
    """

    def readings(mask: np.ndarray) -> list[np.ndarray]:
        own = _centred_axes(mask)
        likely = own if centred is None or max(map(abs, _leanings(mask))) > _CLEAR_LEANING else centred
        return [np.fft.ifftshift(mask, axes) for axes in (likely, (), tuple(range(mask.ndim)))]

    options = [option for mask in _masks_in(source, known.shape) for option in readings(mask)]
    return next((seen for seen in options if seen[known].all()), options[0])


def _masks_in(source: Source, shape: tuple[int, ...]) -> list[np.ndarray]:
    """A list of whole lines gives one for each axis that has so many, the last first."""
    array = abs(read_array(source, ["mask"]).astype(complex))
    mask = array > (array.max() / 2 if is_picture_file(source) else 0)
    mask = mask.squeeze() if mask.ndim > len(shape) else mask
    if mask.ndim == 1 and len(mask) in shape and mask.any():
        fitting = (later for later, side in enumerate(shape[::-1]) if side == len(mask))
        return [np.broadcast_to(mask.reshape(-1, *[1] * later), shape) for later in fitting]
    sides = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sides) or not mask.any():
        raise RayloomError(
            f"{name_of(source)} is a mask of shape {array.shape} with {mask.sum()} entries set, for k-space of shape "
            f"{shape}. Give one that fits, and is not 0 where k-space was measured."
        )
    return [np.broadcast_to(mask, shape)]


def _task(kspace: np.ndarray, seen: np.ndarray, unit: float | None, *, complete: bool) -> Spectrum:
    """Without a `unit`, the brightest value of the classical reconstruction becomes 1."""
    shape, real = kspace.shape, unit is not None or _is_real(kspace, seen)
    if unit is None:
        peak = float(abs(np.fft.ifftn(kspace if complete else kspace * seen, norm="ortho")).max())
        kspace, unit = kspace / peak, peak / math.sqrt(kspace.size)  # Values come out as `ifftn` would give them.
    truth = torch.view_as_real(torch.from_numpy(np.fft.ifftn(kspace, norm="ortho"))).float()
    return Spectrum(
        shape=shape,
        points=grid_points(shape),
        measurements=torch.view_as_real(torch.from_numpy(kspace[seen])).float(),
        truth=truth[..., : 1 if real else 2] if complete else None,
        unit=unit,
        indices=torch.from_numpy(np.flatnonzero(seen)),
        real=real,
    )


def _is_real(kspace: np.ndarray, seen: np.ndarray) -> bool:
    """Whether opposite frequencies are conjugates, and the signal has no more below 0 than ringing explains."""
    flat, mirror = kspace.ravel(), opposites(kspace.shape)
    both = seen.ravel() & seen.ravel()[mirror] & (mirror != np.arange(len(flat)))
    signal = np.fft.ifftn(kspace * seen).real
    conjugate = np.linalg.norm((flat - flat[mirror].conj())[both]) < 1e-3 * np.linalg.norm(flat[both])
    return bool(conjugate and signal.sum() > 0.7 * abs(signal).sum())
