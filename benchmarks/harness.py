"""What benchmark rows share: their registry, the data, timed commands, and runs that are trained once."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

HERE = Path(__file__).parent
WORK = Path(os.environ.get("RAYLOOM_BENCHMARK_WORK", HERE / "work"))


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


def data(name):
    return Path(os.environ.get("RAYLOOM_DATA", "data")) / name


def scratch(name):
    """A path in the work folder at which nothing lies."""
    WORK.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(WORK / name, ignore_errors=True)
    return WORK / name


class Timed(NamedTuple):
    output: str
    seconds: float
    gigabytes: float  # The most resident memory that was seen, children included.

    @property
    def result(self):
        return json.loads(self.output)


def timed(*command, **environment):
    with tempfile.TemporaryFile("w+") as output:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, env=os.environ | environment)
        while process.poll() is None:
            try:
                peak = max(peak, sum(part.memory_info().rss for part in [process, *process.children(recursive=True)]))
                process.wait(0.05)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                continue
        seconds = time.perf_counter() - began
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return Timed(output.read(), seconds, peak / 1e9)


def rayloom(*arguments, **environment):
    return timed(sys.executable, "-m", "rayloom", *arguments, "--json", **environment)


def train(scene, seconds):
    """Train with the defaults, holding out every 8th view. Returns the run's folder and the timing."""
    folder = scratch(f"{scene.replace('/', '-')}-{seconds}s")
    return folder, rayloom("train", data(scene), "--out", folder, "--seconds", seconds, "--hold-out", 8)


def trained(scene, seconds=60):
    """The run that `train` left in the work folder, or a new one."""
    folder = WORK / f"{scene.replace('/', '-')}-{seconds}s"
    return folder if (folder / "curve.png").exists() else train(scene, seconds)[0]
