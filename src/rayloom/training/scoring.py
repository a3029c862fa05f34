"""Scoring a model's pictures against photos."""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.base.progress import progress_bar
from rayloom.base.threads import in_parallel, thread_count
from rayloom.rendering.frames import render_frame
from rayloom.rendering.rays import Renderer
from rayloom.scenes.images import write_png
from rayloom.scenes.scene import View
from rayloom.training.metrics import PROTOCOL, ground_truth, psnr, ssim

Distance = Callable[[np.ndarray, np.ndarray], float]

_ERROR_GAIN = 4


class ViewScore(BaseModel):
    name: str
    psnr: float
    ssim: float
    lpips: float | None
    seconds: float  # To render it, with all threads, once kernels are compiled.


class Scores(BaseModel):
    """The means over the views, and the median of their times."""

    psnr: float
    ssim: float
    lpips: float | None
    frame_seconds: float
    views: int
    protocol: str = PROTOCOL
    pictures: Path | None  # A folder with truth, render and error, side by side, for each view.
    per_view: list[ViewScore]

    def __repr__(self) -> str:
        return f"Scores(psnr={self.psnr:.2f}, ssim={self.ssim:.4f}, lpips={self.lpips}, views={self.views})"


def score(renderer: Renderer, views: Sequence[View], lpips: Distance | None, pictures: Path | None) -> Scores:
    def timed_render(view: View) -> tuple[View, np.ndarray, float]:
        began = working_seconds()
        return view, render_frame(renderer, view.camera).rgb, working_seconds() - began

    def compare(view: View, made: np.ndarray, seconds: float) -> ViewScore:
        truth = ground_truth(view.pixels(), renderer.space.background)
        shown = np.hstack([truth, made, _error_picture(truth, made)]) if pictures else None
        if pictures and shown is not None:
            write_png(pictures / f"{view.name}.png", shown)
        mask = view.mask()
        if mask is None:
            decibels = psnr(made, truth)
        else:  # What is masked must not spill into the windows beside it.
            decibels, truth = psnr(made[None, mask], truth[None, mask]), np.where(mask[..., None], truth, made)
        distance = lpips(made, truth) if lpips else None
        return ViewScore(name=view.name, psnr=decibels, ssim=ssim(made, truth, mask), lpips=distance, seconds=seconds)

    views = [view for view in views if (mask := view.mask()) is None or mask.any()]
    if not views:
        raise RayloomError("The masks leave no pixel to score. Are they inverted?")
    rows: list[ViewScore] = []
    with progress_bar("Scoring") as report:
        while group := views[len(rows) : len(rows) + (1 if lpips else thread_count())]:  # LPIPS has its own threads.
            rows += in_parallel(lambda frame: compare(*frame), [timed_render(view) for view in group])
            report(len(rows) / len(views))
    return Scores(
        psnr=statistics.fmean(row.psnr for row in rows),
        ssim=statistics.fmean(row.ssim for row in rows),
        lpips=statistics.fmean(row.lpips or 0 for row in rows) if lpips else None,
        frame_seconds=statistics.median(row.seconds for row in rows),
        views=len(rows),
        pictures=pictures,
        per_view=rows,
    )


def _error_picture(truth: np.ndarray, made: np.ndarray) -> np.ndarray:
    """Each channel's error, made four times as bright."""
    return np.minimum(np.maximum(truth, made) - np.minimum(truth, made), 255 // _ERROR_GAIN) * np.uint8(_ERROR_GAIN)
