"""The ladder: every method on lego at 800x800, a row each in one table. `ladder-plot` draws the stored rows."""

import json
from functools import partial

from benchmarks.harness import HERE, ROWS, WORK, data, rayloom, row, scratch, trained
from benchmarks.rows.nerf import WEIGHTS, importing, pixel_sample, render_sample

TEACHER_SECONDS = 60


def megabytes(folder):
    from rayloom.models.opening import files_of

    return round(sum(path.stat().st_size for path in files_of(folder)) / 1e6, 1)


def rung(method, folder, seconds, published, **more):
    """Score a model. `seconds` is all that went into it, a teacher's too, and `published` the paper's PSNR on lego."""
    scores = rayloom("eval", folder, "--no-lpips").result
    return [
        {
            "method": method,
            "PSNR (dB)": round(scores["psnr"], 2),
            "published (dB)": published,
            "SSIM": round(scores["ssim"], 3),
            "frame (ms)": round(1000 * scores["frame_seconds"]),
            "size (MB)": megabytes(folder),
            "training (s)": round(seconds),
        }
        | more
    ]


def baked_rung(method, form, published, *flags):
    """Bake the `hash` run. All of the command's time counts, with loading and saving."""
    teacher, folder = trained("lego", TEACHER_SECONDS), scratch(f"ladder-{form}")
    baking = rayloom("bake", teacher, "--out", folder, "--to", form, *flags)
    memory = {"baking (GB)": round(baking.gigabytes, 1)}
    return rung(method, folder, TEACHER_SECONDS + baking.seconds, published, **memory)


@row("ladder-nerf", needs=["lego", WEIGHTS])
def classic():
    """Imported weights, rendered densely. A frame would take minutes, so a sample of rays stands for it."""
    from rayloom import load, load_scene

    if not ((folder := WORK / "nerf-imported") / "run.json").exists():
        importing()
    run = load(folder, skip=False, terminate=False)
    rays, truth = pixel_sample(load_scene(data("lego")).test, run.capture.test, run.space, 1500)
    render_sample(run.method, rays.pick(slice(512)), truth[:1, :512])  # Load the kernels.
    decibels, seconds = render_sample(run.method, rays, truth)
    scores = {"PSNR (dB)": round(decibels, 2), "published (dB)": 32.54, "SSIM": ""}
    costs = {"frame (ms)": int(round(1000 * seconds * 800**2 / len(rays.origins), -3)), "size (MB)": megabytes(folder)}
    return [{"method": "NeRF"} | scores | costs | {"training (s)": "imported"}]


@row("ladder-nsvf", needs=["lego"])
def sparse_voxels():
    folder = scratch("ladder-nsvf")
    counters = rayloom("train", data("lego"), "--out", folder, "--method", "nsvf", "--seconds", 210).result
    return rung("NSVF", folder, counters["seconds"], 32.29)


row("ladder-kilonerf", needs=["lego"])(partial(baked_rung, "KiloNeRF", "kilonerf", 33.02))
row("ladder-plenoctree", needs=["lego"])(partial(baked_rung, "PlenOctree", "plenoctree", 32.95))
row("ladder-fastnerf", needs=["lego"])(partial(baked_rung, "FastNeRF", "fastnerf", 32.28))
row("ladder-snerg", needs=["lego"])(partial(baked_rung, "SNeRG", "snerg", 33.82))


@row("ladder-hash", needs=["lego"])
def hash_grid():
    return rung("hash", trained("lego", TEACHER_SECONDS), TEACHER_SECONDS, 36.39)


@row("ladder-plot")
def plot():
    from matplotlib.figure import Figure

    paths = [HERE / "results" / f"{name}.json" for name in ROWS if name.startswith("ladder-")]
    rungs = [line for path in paths if path.exists() for line in json.loads(path.read_bytes())["table"]]
    figure = Figure(figsize=(11, 3.8), dpi=90, layout="constrained")
    columns = ["frame (ms)", "size (MB)", "training (s)"]
    for axes, column in zip(figure.subplots(1, 3, sharey=True), columns, strict=True):
        for number, line in enumerate(rungs):
            if isinstance(x := line[column], int | float):
                ours, theirs, colour = line["PSNR (dB)"], line["published (dB)"], f"C{number}"
                axes.plot([x, x], [ours, theirs], ":", color=colour, linewidth=1)
                axes.plot(x, theirs, "_", color=colour, markersize=10)
                axes.plot(x, ours, "o", color=colour, label=line["method"])
        axes.set(xscale="linear" if column == "training (s)" else "log", xlabel=column)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    first = figure.axes[0]
    first.set_ylabel("PSNR (dB)")
    first.plot([], [], "_", color="grey", markersize=10, label="published PSNR")
    figure.legend(*first.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(HERE.parent / "docs" / "pictures" / "ladder.png")
    return []
