"""Fitting Gaussians into a page: weigh, prune, tune, weigh again and encode."""

import math
from typing import NamedTuple

import numpy as np

from rayloom.baking.compact.coding import Coded, batches_of, canonical, encode, loss_without
from rayloom.baking.compact.sensitivity import Sensitivity, sensitivity_of
from rayloom.baking.compact.tuning import tuned
from rayloom.baking.pages import PageSize
from rayloom.baking.splats import renders_of
from rayloom.baking.survey import NOTHING_SEEN
from rayloom.base.errors import RayloomError
from rayloom.base.progress import progress_bar
from rayloom.editing.stored import assembly_of
from rayloom.methods.splats.gaussians import MEANS, morton_order, table_of
from rayloom.methods.splats.method import Splats
from rayloom.rendering.model import Capture, Model
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, effort
from rayloom.training.runs import Run

TUNING_SECONDS = 20
# The noise times the number of Gaussians: by default, and the least that a larger page is spent on.
_USUAL_NOISE, _LEAST_NOISE = 1.5e-7, 3e-8
# A Gaussian is pruned if its loss is less than so many noises. More may go if tuning follows, to close the gaps.
_WORTH, _WORTH_BEFORE_TUNING = 6, 60
_FULL = 0.95  # A page that uses this share of its bytes is not refined further.
_MOST_TRIES = 12
_BYTES_A_PART = 50  # Its tag and its numbers in the page.


class Compact(NamedTuple):
    run: Run  # The Gaussians as the page has them.
    parts: list[bytes]
    counts: list[int]  # Of the Gaussians in each.


class _Fit(NamedTuple):
    noise: float
    rows: list[np.ndarray]
    batches: list[Coded]


def compacted(
    run: Run, original: Model, photos: Photos | None, size: PageSize, tuning: Budget | None, visibility: bool
) -> Compact:
    """`run` holds the Gaussians of `original`.

    Without `photos`, they are tuned on its renders, but only if those show more: at the edges of a crop, or because
    the size forces more than the usual loss.
    """
    like, cameras = run.method, run.capture.viewpoints
    assert isinstance(like, Splats)
    table = canonical(table_of(like.chunks.numpy()))
    usual = _USUAL_NOISE / len(table)
    least = _LEAST_NOISE / len(table) if size.megabytes else usual
    sensitivity = sensitivity_of(table, like, cameras)
    is_cut = any(part.is_cut for part in assembly_of([original]).parts)
    is_asked = bool(tuning and (photos or is_cut))
    fit = _fitted(table, sensitivity, size, usual, least, visibility * (_WORTH_BEFORE_TUNING if is_asked else _WORTH))
    if tuning and (is_asked or fit.noise > usual):
        capture, kept = run.capture, table[np.concatenate(fit.rows)]
        if not photos:
            scene = renders_of(original, effort(tuning))
            capture, photos = Capture.of(scene, None), Photos.load(scene.train, quiet=True)
        table = canonical(tuned(kept[morton_order(kept[:, MEANS])], run, capture, photos, tuning))
        fit = _fitted(table, sensitivity_of(table, like, cameras), size, fit.noise, least, visibility * _WORTH)
    table, method = np.vstack([batch.table for batch in fit.batches]), Splats(like.space, like.settings)
    method.take(table[morton_order(table[:, MEANS])], float(like.focal), float(like.near))
    return Compact(Run(run.folder, run.record, method), [batch.part for batch in fit.batches], list(map(len, fit.rows)))


def _fitted(
    table: np.ndarray, sensitivity: Sensitivity, size: PageSize, noise: float, least: float, worth: float
) -> _Fit:
    """With about the least noise, down to `least`, at which the parts fit. The search begins at `noise`."""
    loss, best = loss_without(table, sensitivity), None
    if worth and not loss.any():
        raise RayloomError(NOTHING_SEEN)
    batches, tried = batches_of(table, sensitivity), {}
    with progress_bar("Encoding") as report:
        for attempt in range(_MOST_TRIES):
            threshold = min(worth * noise, loss.max())
            fit = _encoded(table, sensitivity, [rows[loss[rows] >= threshold] for rows in batches], noise)
            tried[noise] = used = sum(len(batch.part) + _BYTES_A_PART for batch in fit.batches) / size.part_bytes
            if used <= 1:
                best = fit
                if used > _FULL or noise <= least:
                    break
            noise = max(least, _next_noise(tried, noise))
            report(1 - 0.5 ** (attempt + 1))
    if best is None:
        raise size.too_small()
    return best


def _next_noise(tried: dict[float, float], last: float) -> float:
    """From the share of the bytes that each noise has used. That falls with about its fourth root."""
    over, under = ([noise for noise, used in tried.items() if (used <= 1) == fits] for fits in (False, True))
    if not (over and under):
        return last * min(tried[last] / math.sqrt(_FULL), 4) ** 4
    ends = min(under), max(over)
    return math.exp(np.interp(math.log(_FULL) / 2, np.log([tried[end] for end in ends]), np.log(ends)))


def _encoded(table: np.ndarray, sensitivity: Sensitivity, batches: list[np.ndarray], noise: float) -> _Fit:
    batches = [rows for rows in batches if len(rows)]
    return _Fit(
        noise, batches, infer_in_parallel(lambda rows: encode(table[rows], sensitivity.pick(rows), noise), batches)
    )
