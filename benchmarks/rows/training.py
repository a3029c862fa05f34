"""Training with the defaults: quality for time, the README's picture, threads and vectors, and `hash`'s two paths."""

import json
import os
import statistics
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.harness import HERE, data, row, score_cells, scratch, timed, train, trained, vector_unit

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c,+bmi,+bmi2,-avx512f",
    "ATEN_CPU_CAPABILITY": "avx2",
}
STEPS = 400


def quality(scene, method, seconds):
    folder, training = train(scene, seconds, method)
    job = {"scene": Path(scene).name, "method": f"`{method}`", "training (s)": seconds}
    return [job | score_cells(folder) | {"memory (GB)": round(training.gigabytes, 1)}]


for scene, method, seconds in [
    *product(["bonsai", "fern", "lego", "mic"], ["splats", "hash"], [30]),
    ("fern", "hash", 300),
]:
    measure = partial(quality, scene, method, seconds)
    row(f"quality-{scene}-{method}-{seconds}", quick=seconds == 30, needs=[scene])(measure)
for scene, method, seconds in [
    *product(["can", "formats/colmap_statue"], ["splats", "hash"], [60]),
    *product(["lego", "bonsai"], ["splats", "hash"], [300]),
    ("fern", "splats", 300),
]:
    row(f"longer-{Path(scene).name}-{method}-{seconds}", needs=[scene])(partial(quality, scene, method, seconds))


@row("gallery", needs=["mic"])
def gallery():
    picture = HERE.parent / "docs" / "pictures" / "gallery.jpg"
    timed(sys.executable, HERE.parent / "examples" / "gallery.py", picture, trained("mic", 30, "splats"))
    return []


def frame_seconds(model, views, **options):
    from rayloom import render_view

    for view in views:
        began = time.perf_counter()
        render_view(model, view.camera, **options)
        yield time.perf_counter() - began


def speeds(threads):
    """A budget in steps is the same work on any processor."""
    import rayloom

    scene = rayloom.load_scene(data("fern"), hold_out=8)
    field = rayloom.train(scene, scratch("speed-hash"), steps=STEPS, threads=threads)
    splats = rayloom.train(
        scene, scratch("speed-splats"), method="splats", start_from=field, steps=STEPS, threads=threads
    )
    line = {"vectors": vector_unit(), "threads": threads}
    for name, run in {"`hash`": field, "`splats`": splats}.items():
        counters, frames = run.record.tally, frame_seconds(run, scene.test, threads=threads)
        line[f"{name} step (ms)"] = round(1000 * (counters.seconds - counters.search_seconds) / counters.steps, 1)
        line[f"{name} frame (ms)"] = round(1000 * statistics.median(frames))
    return line


@row("speed-threads", needs=["fern"])
def thread_counts():
    return [speeds(1), speeds(2)]


@row("speed-avx2", needs=["fern"])
def narrower_vectors():
    """Numba reads its target when it is imported, so this takes another process."""
    if vector_unit() != "AVX-512":
        return []
    os.environ.update(AVX2)
    return [timed(sys.executable, "-m", __name__).result]


@row("paths", quick=True, needs=["lego"])
def paths():
    import rayloom

    scene, table = rayloom.load_scene(data("lego")), []
    for fused in (True, False):
        run = rayloom.train(scene, scratch("paths"), steps=600, fused=fused)
        frames = list(frame_seconds(run, scene.test[:4]))
        counters = run.record.tally
        figures = {
            "million samples/s": round(counters.samples / counters.seconds / 1e6, 2),
            "frame (s)": round(min(frames), 3),
        }
        table.append({"path": "fused" if fused else "general", **figures})
    return table


if __name__ == "__main__":
    print(json.dumps(speeds(2)))
