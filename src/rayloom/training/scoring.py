"""Scoring a model's pictures against photos."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image
from pydantic import BaseModel

from rayloom.base.errors import RayloomError
from rayloom.base.jit import working_seconds
from rayloom.base.memory import available_bytes, require_memory
from rayloom.base.progress import progress_bar
from rayloom.base.store import discard
from rayloom.base.threads import in_parallel, thread_count
from rayloom.rendering.frames import render_rgb
from rayloom.rendering.model import Renderer, at_time
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.scenes.images import png_bytes
from rayloom.scenes.scene import View
from rayloom.training.fitting_appearance import right_half
from rayloom.training.metrics import PROTOCOL, ground_truth, psnr, ssim
from rayloom.training.ranks import ALONE, Ranks

Distance = Callable[[np.ndarray, np.ndarray], float]

SCORES_FILE = "scores.json"
_ERROR_GAIN, _LONGEST_SHOWN = 4, 4096
_BYTES_A_PIXEL = 24  # The render and the photo, while each is made.
_LPIPS_BYTES_A_PIXEL = 1000  # VGG's first block, for both pictures.


class ViewScore(BaseModel):
    name: str
    psnr: float
    ssim: float
    lpips: float | None
    seconds: float  # To render it, with all threads, once kernels are compiled.


class PoseErrors(BaseModel):
    """From the refined training cameras to the scene's, once their frames are aligned."""

    degrees: float  # The mean.
    worst_degrees: float
    distance: float  # The mean, in the scene's units.


class Scores(BaseModel):
    """The means over the views, and the median of their times."""

    psnr: float
    ssim: float
    lpips: float | None
    frame_seconds: float
    views: int
    protocol: str = PROTOCOL
    test_poses_refined: bool = False  # Each view was rendered from the pose that suits the model best.
    pose_errors: PoseErrors | None = None
    pictures: Path | None  # A folder with truth, render and error, side by side, for each view.
    per_view: list[ViewScore]

    def __repr__(self) -> str:
        return f"Scores(psnr={self.psnr:.2f}, ssim={self.ssim:.4f}, lpips={self.lpips}, views={self.views})"


def score(
    renderer: Renderer,
    views: Sequence[View],
    lpips: Distance | None,
    pictures: Path | None,
    ranks: Ranks = ALONE,
    refine: Callable[[View], View] | None = None,
    relight: Callable[[View], Renderer] | None = None,
) -> Scores:
    """The `ranks` share the views. All get the scores, and those that name a folder for `pictures` write them."""

    def timed_render(view: View) -> tuple[View, np.ndarray, float]:
        shown, view = (relight(view), right_half(view)) if relight else (at_time(renderer, view.time), view)
        began = working_seconds()
        return view, render_rgb(shown, view.camera), working_seconds() - began

    def compare(view: View, made: np.ndarray, seconds: float) -> tuple[bytes, bytes]:
        truth = ground_truth(view.pixels(), renderer.space.background)
        shown = _illustration(truth, made) if illustrated else b""
        mask = view.mask()
        if mask is None:
            decibels = psnr(made, truth)
        else:  # What is masked must not spill into the windows beside it.
            decibels, truth = psnr(made[mask][:, None], truth[mask][:, None]), np.where(mask[..., None], truth, made)
        distance = lpips(made, truth) if lpips else None
        row = ViewScore(name=view.name, psnr=decibels, ssim=ssim(made, truth, mask), lpips=distance, seconds=seconds)
        return json.dumps(row.model_dump()).encode(), shown

    views = [view for view in views if (mask := (right_half(view) if relight else view).mask()) is None or mask.any()]
    if not views:
        raise RayloomError("The masks leave no pixel to score. Are they inverted?")
    rows: list[ViewScore] = []
    illustrated = ranks.anyone(pictures is not None)
    at_once = ranks.count * int(ranks.least(_views_at_once(views, lpips=bool(lpips))))
    with progress_bar("Scoring") as report:
        while group := views[len(rows) : len(rows) + at_once]:
            share = group[ranks.share(len(group))]
            frames = map(timed_render, infer_in_parallel(refine, share) if refine else share)
            ours = in_parallel(lambda frame: compare(*frame), frames)
            results = ranks.collected([part for pair in ours for part in pair])
            for view, row, shown in zip(group, results[::2], results[1::2], strict=True):
                rows.append(ViewScore(**json.loads(row)))
                if pictures:
                    (pictures / f"{view.name}.png").write_bytes(shown)
            report(len(rows) / len(views))
    return Scores(
        psnr=statistics.fmean(row.psnr for row in rows),
        ssim=statistics.fmean(row.ssim for row in rows),
        lpips=statistics.fmean(row.lpips or 0 for row in rows) if lpips else None,
        frame_seconds=statistics.median(row.seconds for row in rows),
        views=len(rows),
        protocol=PROTOCOL
        + ", test poses refined" * bool(refine)
        + ", right halves, lights from the left" * bool(relight),
        test_poses_refined=bool(refine),
        pictures=pictures,
        per_view=rows,
    )


def scores_folders(model: Path) -> Iterator[Path]:
    """Where the scores of the model in this folder go by default: eval, eval-2 and so on, without end."""
    return (model / ("eval" if number == 1 else f"eval-{number}") for number in count(1))


def remove_scores(model: Path) -> None:
    """The default scores of a model that has been replaced, which would pass for the new one's."""
    for folder in [model / "eval", *model.glob("eval-[0-9]*")]:
        discard(folder, "scores")


def _views_at_once(views: Sequence[View], *, lpips: bool) -> int:
    """As many as there are threads, and memory for. LPIPS has its own threads."""
    largest = max((view.camera for view in views), key=lambda camera: camera.width * camera.height)
    need = largest.width * largest.height * (_BYTES_A_PIXEL + lpips * _LPIPS_BYTES_A_PIXEL)
    remedy = f"Score it smaller, with `downscale=2`{', or with `lpips=False`' * lpips}."
    require_memory(f"Scoring a view of {largest.width}x{largest.height}", need, remedy)
    return 1 if lpips else min(thread_count(), available_bytes() // (2 * need) or 1)


def _illustration(truth: np.ndarray, made: np.ndarray) -> bytes:
    """Truth, render and error, side by side. Very large views are shown smaller."""
    if (factor := -(-max(truth.shape) // _LONGEST_SHOWN)) > 1:
        truth, made = (np.asarray(Image.fromarray(picture).reduce(factor)) for picture in (truth, made))
    return png_bytes(np.hstack([truth, made, _error_picture(truth, made)]))


def _error_picture(truth: np.ndarray, made: np.ndarray) -> np.ndarray:
    """Each channel's error, made four times as bright."""
    return np.minimum(np.maximum(truth, made) - np.minimum(truth, made), 255 // _ERROR_GAIN) * np.uint8(_ERROR_GAIN)
