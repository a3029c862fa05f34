"""The pictures that come with a fit, and those of a kernel."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayloom.research.signals.tangents import Study
from rayloom.research.signals.tasks import Occupancy, Projections, Spectrum, Task

_INK, _ACCENT = "#27407a", "#c8452d"
_STYLES = {"analytic": "--", "empirical": "-", "measured": "."}


@contextmanager
def panels(path: Path, count: int, size: tuple[float, float] = (5.2, 3.8), title: str = "") -> Iterator[Any]:
    """Yield a row of axes, each of `size` in inches, and save them as a PNG."""
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(count * size[0], size[1]), dpi=100, layout="constrained")
    row = figure.subplots(1, count, squeeze=False)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    if title:
        figure.suptitle(title)
    yield row
    figure.savefig(path, format="png", pil_kwargs={"compress_level": 1})


def draw_search(path: Path, scores: Mapping[float, float], chosen: float, metric: str) -> None:
    with panels(path, 1) as (axes,):
        axes.semilogx(list(scores), list(scores.values()), "o-", color=_INK, label="trials")
        axes.axvline(chosen, color=_ACCENT, linestyle="--", label=f"chosen: {chosen:g}")
        axes.set_xticks(list(scores), [f"{scale:g}" for scale in scores])
        axes.minorticks_off()
        axes.set(xlabel="scale", ylabel=f"{'IoU' if metric == 'iou' else 'PSNR (dB)'} expected of unseen measurements")
        axes.legend(frameon=False)


def draw_comparison(path: Path, task: Task, signal: Tensor, title: str) -> None:
    """What was measured, what the classical method makes of it, the fitted `signal`, and the truth if it is known."""
    view = _shaded if isinstance(task, Occupancy) else plain_view
    views = _measured(task) | {"fit": view(signal)}
    if task.truth is not None:
        views["truth"] = view(task.truth)
        if isinstance(task, Occupancy):
            wrong = ((signal > 0) != task.truth)[..., 0].float()
            views["error: share of wrong cells, x 10"] = 10 * _upright(wrong.mean(2))
        else:
            views["error, x 4"] = 4 * plain_view((signal - task.truth).norm(dim=-1, keepdim=True))
    height, width = views["fit"].shape[:2]
    inches = min(5, max(3, max(height, width) / 100)) / max(height, width)
    with panels(path, len(views), (max(2.5, width * inches) + 0.1, height * inches + 0.8), title) as row:
        for axes, (name, picture) in zip(row, views.items(), strict=True):
            step = -(-max(picture.shape) // 2048)
            colours = "magma" if name.startswith("error") else "gray"
            axes.imshow(picture[::step, ::step].clamp(0, 1).numpy(), cmap=colours, vmin=0, vmax=1, aspect="auto")
            axes.set_box_aspect(height / width)
            axes.set_title(name, fontsize=10)
            axes.set_axis_off()


def plain_view(signal: Tensor) -> Tensor:
    """A picture as it is, a complex one's magnitude, or a volume's middle slice."""
    signal = signal[len(signal) // 2] if signal.ndim == 4 else signal
    return signal.norm(dim=-1) if signal.shape[-1] == 2 else signal.squeeze(-1)


def _measured(task: Task) -> dict[str, Tensor]:
    if isinstance(task, Projections):
        sinogram = task.measurements[np.argsort(task.projector.angles)]
        classical = task.projector.filtered_back_projection(task.measurements * max(task.shape))
        return {f"{len(sinogram)} projections": sinogram / sinogram.max(), "filtered back-projection": classical}
    if isinstance(task, Spectrum):
        mask = torch.fft.fftshift(torch.zeros(len(task.points)).index_fill(0, task.indices, 1).view(task.shape))
        classical = task.zero_filled().abs()
        return {
            f"{mask.mean():.1%} of k-space": plain_view(mask[..., None]),
            "zero-filled": plain_view(classical[..., None]),
        }
    if isinstance(task, Occupancy) or len(task.points) == np.prod(task.shape):
        return {}
    picture = torch.zeros(*task.shape, task.channels)
    picture[(task.points * max(task.shape)).long().unbind(1)] = task.measurements
    return {f"{len(task.points) / np.prod(task.shape):.0%} of the pixels": plain_view(picture)}


def _shaded(solid: Tensor) -> Tensor:
    """Seen down the z axis, and lit by how squarely the surface faces the eye."""
    inside = solid[..., 0] > 0
    hit, front = inside.any(2), (inside * torch.arange(inside.shape[2])).amax(2, keepdim=True)
    smooth = torch.nn.functional.avg_pool3d(inside[None].float(), 3, 1, 1)[0]
    normals = torch.stack([slope.gather(2, front)[..., 0] for slope in torch.gradient(smooth)])
    return _upright(torch.where(hit, 0.1 + 0.7 * normals[2].abs() / (normals.norm(dim=0) + 1e-6), 1))


def _upright(across_and_up: Tensor) -> Tensor:
    return across_and_up.T.flip(0)


def draw_kernels(path: Path, study: Study) -> None:
    count = len(study.kernels["empirical"])
    with panels(path, len(study.kernels) + 1, (4.4, 3.8), str(study.design)) as (*squares, rows):
        for axes, (name, kernel) in zip(squares, study.kernels.items(), strict=True):
            axes.figure.colorbar(axes.imshow(kernel, extent=(0, 1, 1, 0), cmap="magma"), shrink=0.8)
            axes.set(title=f"{name} kernel", xlabel="x'", ylabel="x")
            for row, colour in ((count // 4, _ACCENT), (count // 2, _INK)):
                label = f"{name}, x = {row / count:.2f}"
                rows.plot((np.arange(count) + 0.5) / count, kernel[row], _STYLES[name], color=colour, label=label)
        rows.set(title="two rows", xlabel="x'")
        rows.legend(frameon=False, fontsize=8)


def draw_spectra(path: Path, study: Study) -> None:
    with panels(path, 2, title=str(study.design)) as (waves, modes):
        for (name, kernel), colour in zip(study.kernels.items(), (_INK, _ACCENT), strict=False):
            values = np.linalg.eigvalsh(kernel)[::-1]
            for axes, curve in ((waves, study.spectra[name]), (modes, values)):
                axes.semilogy(curve.clip(1e-9 * values[0]), _STYLES[name], color=colour, label=name)
        waves.set(xlabel="cycles along the line", ylabel="the kernel's response")
        modes.set(xlabel="rank", ylabel="eigenvalue")
        waves.legend(frameon=False)


def draw_convergence(path: Path, study: Study) -> None:
    with panels(path, 2, title=str(study.design)) as (whole, waves):
        for name in study.residuals:
            measured = name == "measured"
            label = name if measured else f"predicted by the {name} kernel"
            colour = _ACCENT if measured else _INK
            whole.loglog(study.steps[1:], study.losses(name)[1:], _STYLES[name], color=colour, label=label)
            for index, (cycles, left) in enumerate(zip(study.cycles, study.amplitudes(name).T, strict=True)):
                label = str(cycles) if measured else ""
                waves.semilogx(study.steps[1:], left[1:], _STYLES[name], color=f"C{index}", label=label, lw=1, ms=4)
        whole.set(xlabel="steps of gradient descent", ylabel="loss")
        waves.set(xlabel="steps of gradient descent", ylabel="share of a wave that is still to learn")
        whole.legend(frameon=False)
        waves.legend(frameon=False, title="cycles", loc="center left", bbox_to_anchor=(1, 0.5))
