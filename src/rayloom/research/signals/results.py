"""The pictures and files that show a fit."""

from pathlib import Path

import numpy as np
from torch import Tensor

from rayloom.research.signals import plots
from rayloom.research.signals.shapes import surface_file
from rayloom.research.signals.stored import Fit, write_fit
from rayloom.research.signals.tasks import Task
from rayloom.scenes.images import npy_bytes, write_png

COMPARISON_FILE, SEARCH_FILE = "comparison.png", "bandwidth.png"
PICTURES, MESHES = (".png", ".npy"), (".obj", ".ply", ".stl", ".glb", ".npy")
SUFFIXES = {"image": (".png",), "shape": (".obj",), "ct": PICTURES, "mri": PICTURES}  # Of fit.*, by task.


def write_results(folder: Path, result: Fit, task: Task, signal: Tensor) -> None:
    record, design, metric = result.record, result.record.design, task.metric
    score = f"IoU {record.scores[metric]:.3f}" if metric == "iou" else f"{record.scores[metric]:.2f} dB"
    plots.draw_comparison(folder / COMPARISON_FILE, task, signal, f"{design}: {score} on {record.scored_on}")
    if record.search:
        plots.draw_search(folder / SEARCH_FILE, record.search, design.scale, metric)
    for suffix in SUFFIXES[record.kind] if record.kind != "shape" or signal.max() > 0 else ():
        write_signal(folder / f"fit{suffix}", result, signal)
    write_fit(folder, result)


def write_signal(path: Path, result: Fit, signal: Tensor) -> None:
    record, suffix = result.record, path.suffix.lower()
    if suffix == ".npy":
        path.write_bytes(npy_bytes(result.as_array(signal)))
    elif suffix == ".png":
        write_png(path, (255 * plots.plain_view(signal).clamp(0, 1)).round().byte().numpy())
    else:
        sides = record.length * np.array(record.design.extent)
        path.write_bytes(surface_file(signal[..., 0].numpy(), np.array(record.origin), sides, suffix))
