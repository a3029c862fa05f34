import itertools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest

import rayloom

os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # These tests are the CPU's, on a machine with a card too.
collect_ignore = ["gpu"]  # test_gpu.py runs those in a process of their own.

if sys.platform == "win32":
    import torch

    # PyTorch declines `tensor == approx(...)` by a C++ exception, and Wine corrupts the heap as it unwinds that.
    def _equal(tensor, other, equal=torch.Tensor.__eq__):
        return NotImplemented if type(other).__name__.startswith("Approx") else equal(tensor, other)

    torch.Tensor.__eq__ = _equal

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def loom():
    return rayloom.demo_scene(size=64, train_views=32, test_views=4)


@pytest.fixture(scope="session")
def loom_folder(loom, tmp_path_factory):
    from rayloom.scenes.writers import write_blender

    folder = tmp_path_factory.mktemp("loom") / "scene"
    write_blender(loom, folder)
    return folder


@pytest.fixture(scope="session")
def loom_run(loom_folder, tmp_path_factory):
    """Shared by many tests, so copy it before changing it."""
    return rayloom.train(loom_folder, tmp_path_factory.mktemp("trained") / "run", steps=400, batch=16384)


@pytest.fixture
def steady_clock(monkeypatch):
    """Every step of training takes 5 ms, so that a budget in seconds learns as much on a busy machine."""
    monkeypatch.setattr("rayloom.training.optimising.working_seconds", itertools.count(step=0.005).__next__)


@pytest.fixture
def command(capsys):
    """Run the command line in this process. Returns the exit code, stdout (parsed, with --json) and stderr."""
    from rayloom.cli import run

    def call(*arguments):
        capsys.readouterr()
        code = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return code, json.loads(out) if code == 0 and "--json" in arguments else out, err

    return call


@pytest.fixture
def spawn():
    """Start the real program. Whatever still runs at the end of the test is killed."""
    started = []

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-m", "rayloom", *map(str, arguments)], **pipes, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="session")
def data():
    if "RAYLOOM_DATA" not in os.environ:
        pytest.skip("RAYLOOM_DATA names no folder of public scenes")
    return Path(os.environ["RAYLOOM_DATA"])


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium, drawing WebGL in software."""
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("There is no chromium or google-chrome on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--enable-unsafe-swiftshader"])
