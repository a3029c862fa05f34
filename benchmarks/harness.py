"""What benchmark rows share: their registry, the data, timed commands, and runs that are trained once."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import cache, wraps
from itertools import product
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
_ALL_WORK = Path(os.environ.get("RAYLOOM_BENCHMARK_WORK", HERE / "work")).resolve()
_SOURCE = b"".join(path.read_bytes() for path in sorted(HERE.parent.glob("src/**/*.py")))
WORK = _ALL_WORK / hashlib.sha256(_SOURCE).hexdigest()[:12]  # So no row takes over a run that other code trained.
KERNELS = _ALL_WORK / "kernels"  # The rows' own cache, which some of them empty.


class Row(NamedTuple):
    measure: Callable[[], list[dict]]
    quick: bool
    needs: tuple[str, ...]


ROWS: dict[str, Row] = {}


def row(name, *, quick=False, needs=()):
    """Register a function that returns a table as a list of dicts. `needs` names files or folders in the data."""

    def register(measure):
        ROWS[name] = Row(measure, quick, tuple(needs))
        return measure

    return register


def vector_unit():
    """The widest vectors that kernels are compiled for."""
    from llvmlite.binding import get_host_cpu_features

    features = os.environ.get("NUMBA_CPU_FEATURES") or get_host_cpu_features().flatten()
    units = {"+avx512f": "AVX-512", "+avx2": "AVX2", "+neon": "NEON"}
    return next((name for feature, name in units.items() if feature in features.split(",")), "SSE")


def data(name):
    return Path(os.environ.get("RAYLOOM_DATA", "data")).resolve() / name


def scratch(name):
    """A path in the work folder at which nothing lies."""
    WORK.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(WORK / name, ignore_errors=True)
    (WORK / name).unlink(missing_ok=True)
    return WORK / name


def one_thread(measure):
    """Decorates a function whose results must repeat exactly on any number of cores."""

    @wraps(measure)
    def measured(*arguments, **options):
        from rayloom.devices.computing import computing

        with computing("cpu", 1):
            return measure(*arguments, **options)

    return measured


def climb(score, first):
    """The best score and its learning rates, by halving or doubling one of `first` while that helps."""

    def rates(powers):
        return [rate * 2**power for rate, power in zip(first, powers, strict=True)]

    at_powers, best = cache(lambda powers: score(*rates(powers))), (0,) * len(first)
    while True:
        moves = product(range(len(first)), (-1, 1))
        around = [tuple(power + move * (i == axis) for i, power in enumerate(best)) for axis, move in moves]
        if (better := max([best, *around], key=at_powers)) == best:
            return at_powers(best), rates(best)
        best = better


class Timed(NamedTuple):
    output: str
    seconds: float
    gigabytes: float  # The most resident memory that was seen, children included.

    @property
    def result(self):
        return json.loads(self.output)


def timed(*command, until_output=False):
    """`until_output` is for a command that serves: it is stopped once it has printed something."""
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output)
        while process.poll() is None and not (until_output and os.fstat(output.fileno()).st_size):
            try:
                peak = max(peak, sum(part.memory_info().rss for part in [process, *process.children(recursive=True)]))
                process.wait(0.05 if until_output else 0.2)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        seconds = time.perf_counter() - began
        if process.returncode is None:
            process.kill()
            process.wait()
        elif process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Timed(output.read(), seconds, peak / 1e9)


def rayloom(*arguments):
    return timed(sys.executable, "-m", "rayloom", *arguments, "--json")


def _run_folder(scene, seconds, method):
    return WORK / f"{method}-{Path(scene).name}-{seconds}s"


def train(scene, seconds, method="hash"):
    """Train with the defaults, holding out every 8th view. Returns the run's folder and the timing."""
    folder, flags = scratch(_run_folder(scene, seconds, method)), ("--seconds", seconds, "--hold-out", 8)
    return folder, rayloom("train", data(scene), "--out", folder, "--method", method, *flags)


def trained(scene, seconds=60, method="hash"):
    """The run that `train` left in the work folder, or a new one."""
    folder = _run_folder(scene, seconds, method)
    return folder if (folder / "curve.png").exists() else train(scene, seconds, method)[0]


def scores_of(model):
    """What `eval` says of a model's folder. It is asked only once."""
    if not (file := model / "benchmark.json").exists():
        file.write_text(rayloom("eval", model, "--no-lpips").output, encoding="utf-8")
    return json.loads(file.read_bytes())


def score_cells(model):
    scores = scores_of(model)
    frame = round(1000 * scores["frame_seconds"])
    return {"PSNR (dB)": round(scores["psnr"], 2), "SSIM": round(scores["ssim"], 3), "frame (ms)": frame}


def megabytes(model):
    """Of the files that rendering needs."""
    from rayloom.models.opening import files_of

    return round(sum(path.stat().st_size for path in files_of(model)) / 1e6, 1)
