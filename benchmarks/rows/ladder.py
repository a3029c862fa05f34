"""The ladder: every method on lego at 800x800, a row each in one table. `ladder-plot` draws those that were run."""

from fnmatch import filter as matching
from functools import partial

from benchmarks.harness import ROWS, WORK, data, megabytes, rayloom, row, score_cells, scratch, trained
from benchmarks.rows.nerf import WEIGHTS, importing, pixel_sample, render_sample
from benchmarks.tables import results_of

TEACHER_SECONDS = 60


def rung(method, folder, seconds, **more):
    """Score a model. `seconds` is all that went into it, a teacher's too."""
    costs = {"size (MB)": megabytes(folder), "training (s)": round(seconds)}
    return [{"method": method} | score_cells(folder) | costs | more]


def baked_rung(method, form):
    """Bake the `hash` run. All of the command's time counts, with loading and saving."""
    teacher, folder = trained("lego", TEACHER_SECONDS), scratch(f"ladder-{form}")
    baking = rayloom("bake", teacher, "--out", folder, "--to", form)
    memory = {"baking (GB)": round(baking.gigabytes, 1)}
    return rung(method, folder, TEACHER_SECONDS + baking.seconds, **memory)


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
    scores = {"PSNR (dB)": round(decibels, 2), "SSIM": ""}
    costs = {"frame (ms)": int(round(1000 * seconds * 800**2 / len(rays.origins), -3)), "size (MB)": megabytes(folder)}
    return [{"method": "NeRF"} | scores | costs | {"training (s)": "imported"}]


@row("ladder-nsvf", needs=["lego"])
def sparse_voxels():
    folder = scratch("ladder-nsvf")
    counters = rayloom("train", data("lego"), "--out", folder, "--method", "nsvf", "--seconds", 210).result
    return rung("NSVF", folder, counters["seconds"])


row("ladder-kilonerf", needs=["lego"])(partial(baked_rung, "KiloNeRF", "kilonerf"))
row("ladder-plenoctree", needs=["lego"])(partial(baked_rung, "PlenOctree", "plenoctree"))
row("ladder-fastnerf", needs=["lego"])(partial(baked_rung, "FastNeRF", "fastnerf"))
row("ladder-snerg", needs=["lego"])(partial(baked_rung, "SNeRG", "snerg"))


@row("ladder-hash", needs=["lego"])
def hash_grid():
    return rung("hash", trained("lego", TEACHER_SECONDS), TEACHER_SECONDS)


@row("ladder-splats", needs=["lego"])
def gaussians():
    return rung("Gaussians", trained("lego", TEACHER_SECONDS, "splats"), TEACHER_SECONDS)


@row("ladder-plot")
def plot():
    from matplotlib.figure import Figure

    rungs = [line for result in results_of(matching(ROWS, "ladder-*")).values() for line in result["table"]]
    figure = Figure(figsize=(11, 3.8), dpi=90, layout="constrained")
    columns = ["frame (ms)", "size (MB)", "training (s)"]
    for axes, column in zip(figure.subplots(1, 3, sharey=True), columns, strict=True):
        for number, line in enumerate(rungs):
            if isinstance(x := line[column], int | float):
                axes.plot(x, line["PSNR (dB)"], "o", color=f"C{number}", label=line["method"])
        axes.set(xscale="linear" if column == "training (s)" else "log", xlabel=column)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    first = figure.axes[0]
    first.set_ylabel("PSNR (dB)")
    figure.legend(*first.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(WORK / "ladder.png")
    return []
