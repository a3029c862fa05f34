"""Every command, and its Python function, on a generated input and on one ten times as large.

A job's result is the input of later ones. A row that runs by itself first makes whatever it lacks.
"""

import os
import sys
from functools import partial
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import rayloom
from benchmarks.harness import KERNELS, WORK, row, scratch, timed

SIZES = {"small": 1, "large": 10}
LIBRARIES = ("matplotlib.figure", "matplotlib.backends.backend_agg", "skimage.metrics", "skimage.transform", "av")


class Job(NamedTuple):
    command: str
    function: str
    arguments: tuple[str | Path, ...]  # Paths are inputs.
    options: dict  # The function's keywords, which are also the command's flags. A pair is (small, large).

    def keywords(self, size):
        pick = list(SIZES).index(size)
        return {name: value[pick] if isinstance(value, tuple) else value for name, value in self.options.items()}

    def words(self, keywords):
        flags = ([f"--no-{name}"] if value is False else [f"--{name}", value] for name, value in keywords.items())
        return [*self.command.split(), *map(str, chain(self.arguments, *flags))]


def job(command, function, *arguments, **options):
    return Job(command, function, arguments, options)


MAIN_JOBS = {
    "train": job("train", "train", Path("scene"), out="run", steps=300),
    "info": job("info", "info", Path("scene")),
    "eval": job("eval", "evaluate", Path("run"), out="scores", lpips=False),
    "render": job("render", "render", Path("run"), out="orbit.mp4", frames=(60, 150)),
    "view": job("view", "view", Path("run")),
    "edit": job("edit", "edit", Path("run"), out="subject", crop="subject"),
    "mesh": job("mesh", "mesh", Path("run"), out="mesh.glb"),
    "bake": job("bake", "bake", Path("run"), out="baked", seconds=1),
    "export": job("export", "export", Path("run"), out="splats.spz", seconds=1),
    "import-splats": job("import", "import_model", Path("splats.spz"), out="gaussians"),
    "poses": job("poses", "estimate_poses", Path("walk.mp4"), out="posed"),
    "make": job("make", "make", Path("scene"), out="made", seconds=2),
}
OTHER_JOBS = {
    "demo": job("demo", "demo", out="demo", seconds=2, size=(48, 152)),
    "import": job("import", "import_nerf", Path("weights"), scene=Path("scene"), out="imported"),
    "fit-image": job("fit", "fit", "image", Path("photo.jpg"), out="fit", steps=300, scale=10),
    "fit-shape": job("fit", "fit", "shape", Path("shape.ply"), out="solid", steps=300, scale=4, points=(40000, 400000)),
    "fit-ct": job("fit", "fit", "ct", Path("slice.png"), out="ct", steps=100, scale=2),
    "fit-mri": job("fit", "fit", "mri", Path("slice.png"), out="mri", steps=100, scale=2),
    "sample": job("sample", "sample", Path("fit"), out="sampled.png", size=(400, 1265)),
    "ntk": job("ntk", "ntk", out="ntk", points=(32, 320), steps=50),
    "prior-generate": job("prior generate", "generate_class", "faces", out="class", count=(50, 500)),
    "prior-train": job("prior train", "train_prior", Path("class"), out="faces.prior", steps=50),
    "prior-fit": job("prior fit", "fit_prior", Path("faces.prior"), Path("photo.jpg"), out="adapted"),
    "prior-chairs": job("prior generate", "generate_class", "chairs", out="chairs", count=(4, 40)),
    "prior-vae": job("prior train", "train_prior", Path("chairs"), out="chairs.vae", kind="vae", steps=10),
    "prior-sample": job("prior sample", "sample_prior", Path("chairs.vae"), out="drawn"),
}
JOBS = MAIN_JOBS | OTHER_JOBS
MAKERS = {job.options["out"]: job for job in JOBS.values() if "out" in job.options}


def enter(size):
    (folder := WORK / f"command-{size}").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)


def prepared(job, size):
    """The job's keywords, once its inputs are there and its output is not."""
    keywords = job.keywords(size)
    for path in [*job.arguments, *keywords.values()]:
        if isinstance(path, Path) and not path.exists():
            if path.name in MAKERS:
                as_command(MAKERS[path.name], size)
            else:
                import_module("benchmarks.inputs").WRITERS[path.name](path.resolve(), SIZES[size])
    if "out" in keywords:
        scratch(Path(keywords["out"]).resolve())
    return keywords


def as_command(job, size):
    """`view` is done once it has printed its address."""
    words = job.words(prepared(job, size))
    return timed(sys.executable, "-m", "rayloom", *words, "--json", until_output=job.command == "view")


def as_function(job, size, threads):
    """Its seconds, without compiling."""
    from rayloom.base.jit import working_seconds

    function, keywords = getattr(rayloom, job.function), prepared(job, size)
    began = working_seconds()
    result = function(*job.arguments, **keywords, threads=threads)
    seconds = working_seconds() - began
    if job.command == "view":
        result.close()
    return seconds


def without_compiling(job, size):
    """A command that had to compile a kernel is run again."""
    kernels, result = set(KERNELS.rglob("*.nbc")), as_command(job, size)
    return result if kernels == set(KERNELS.rglob("*.nbc")) else as_command(job, size)


def line_of(job, sizes):
    shown = {key: value for key, value in job.keywords(sizes[0]).items() if key != "out"}
    if len(sizes) > 1:
        shown |= {key: " or ".join(map(str, pair)) for key, pair in job.options.items() if isinstance(pair, tuple)}
    line = {"`rayloom`": f"`{' '.join(job.words(shown))}`"}
    enter(sizes[0])
    for threads, column in {2: "Python (s)", 1: "on one thread (s)"}.items():
        line[column] = round(as_function(job, sizes[0], threads), 1)
    for size in sizes:
        enter(size)
        line[f"command, {size} (s)"] = round(without_compiling(job, size).seconds, 1)
    return line


def commands(jobs, *sizes):
    """Each as a Python function at the first size, and on the command line at all."""
    for library in LIBRARIES:  # Or else the first function to use one would pay for all.
        import_module(library)
    return [line_of(job, sizes) for job in jobs.values()]


row("command-main")(partial(commands, MAIN_JOBS, "small", "large"))
row("command-others")(partial(commands, OTHER_JOBS, "small"))
row("commands-large")(partial(commands, JOBS, "large"))
