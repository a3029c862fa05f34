"""The README and the docs are true: their examples run, their links lead somewhere, and every command has a figure.

A page's blocks run from top to bottom in one folder. Only budgets and sizes are changed, and inputs are generated.
"""

import inspect
import json
import pkgutil
import re
import shlex
import shutil
import tomllib
from fnmatch import filter as matching
from functools import partial, wraps
from pathlib import Path

import numpy as np
import pytest
from layouts import write_colmap
from PIL import Image
from skimage.transform import radon

import rayloom
from benchmarks import __main__ as benchmarks
from benchmarks import tables
from benchmarks.harness import Row
from benchmarks.inputs import WRITERS, write_walk
from benchmarks.rows.commands import JOBS
from rayloom import cli
from rayloom.commands import COMMANDS
from rayloom.commands import make as making
from rayloom.scenes.classes import phantom
from rayloom.scenes.puppet import puppet_scene
from rayloom.scenes.writers import write_blender
from rayloom.viewer.live import LiveViewer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def text_of(page):
    return page.read_text(encoding="utf-8")


def small_training(given):
    if given.get("method") == "splats":
        return {"steps": 20}
    if given.get("method") or given.get("prior"):
        return {"steps": 2, "downscale": 4} | ({} if given.get("prior") else {"batch": 1024, "cells": 12**3})
    return {"steps": 120 + 5 * bool(given.get("resume")), "batch": 8192, "cells": 32**3, "samples": 96}


def small_bake(given):
    if given.get("to") == "splats":
        return {"seconds": None, "steps": 4}
    if given.get("to", "snerg") == "snerg":
        return {"seconds": 0.01, "max_mb": 0.3}
    return {"steps": 4, "batch": 64} | ({"networks": 20} if given["to"] == "kilonerf" else {"resolution": 24})


# For each function, the keywords that replace the manual's.
SMALL = {
    "train": lambda given: {"seconds": None} | small_training(given),
    "bake": small_bake,
    "export": lambda _: {"seconds": 0.05},
    "evaluate": lambda _: {"lpips": False},
    "render": lambda _: {"frames": 2, "size": (32, 24)},
    "mesh": lambda _: {"resolution": 24},
    "fit": lambda given: {"seconds": None, "steps": 3} | ({"points": 4096} if given.get("kind") == "shape" else {}),
    "sample": lambda _: {"size": 32},
    "ntk": lambda _: {"points": 16, "steps": 3, "width": 32},
    "generate_class": lambda given: {"count": min(given.get("count") or 3, 3), "size": 32, "views": 4},
    "train_prior": lambda _: {"seconds": None, "steps": 2},
    "fit_prior": lambda _: {"steps": 2},
}


@pytest.fixture
def inputs(loom, loom_folder, loom_run):
    """What writes each file or folder that the manual takes for granted."""
    head, angles = phantom(np.random.default_rng(0), 32), np.arange(0, 180, 20.0)
    return WRITERS | {
        "scene": lambda path, _: shutil.copytree(loom_folder, path),
        "run": lambda path, _: shutil.copytree(loom_run.folder, path),
        "colmap-folder": lambda path, _: write_colmap(loom, path),
        "moving-scene": lambda path, _: write_blender(puppet_scene(48, 8, 1), path),
        "walk.mp4": lambda path, _: write_walk(path, 10),
        "slice.png": lambda path, _: Image.fromarray(head).save(path),
        "sinogram.npy": lambda path, _: np.save(path, radon(head, angles)),
        "angles.txt": lambda path, _: np.savetxt(path, angles),
        "kspace.npy": lambda path, _: np.save(path, np.fft.fft2(head)),
        "mask.npy": lambda path, _: np.save(path, np.arange(32) % 3 < 2),
    }


@pytest.fixture
def small(monkeypatch, tmp_path, inputs):
    """Work in an empty folder, in which inputs appear when a function is given their names."""

    def shrunk(name, function):
        @wraps(function)
        def call(*arguments, **keywords):
            for key, value in inspect.signature(function).bind(*arguments, **keywords).arguments.items():
                for each in value if key == "models" else [value]:
                    if key not in ("out", "kind") and isinstance(each, str | Path) and not Path(each).exists():
                        inputs.get(str(each), lambda *_: None)(tmp_path / each, 0.1)
            return function(*arguments, **keywords | SMALL.get(name, lambda _: {})(keywords))

        return call

    monkeypatch.chdir(tmp_path)
    for name in rayloom.__all__:
        if inspect.isfunction(function := getattr(rayloom, name)):
            monkeypatch.setattr(rayloom, name, shrunk(name, function))
            if name in SMALL and hasattr(making, name):
                monkeypatch.setattr(making, name, getattr(rayloom, name))
    monkeypatch.setattr("rayloom.methods.nerf.weights._SETTINGS", {"near": 2, "far": 6, "skip": True, "cells": 16**3})
    monkeypatch.setattr("rayloom.baking.snerg.edits._MOST_BATCHES", 4)
    monkeypatch.setattr(LiveViewer, "wait", lambda _: None)


def check_without_running(words):
    """Lines that install, or that need other machines or minutes."""
    match [re.split(r"[/\\]", words[0])[-1], *words[1:]]:
        case ["rayloom", *arguments]:
            cli.parse(arguments)
        case ["torchrun", *arguments]:
            own = arguments[arguments.index("rayloom") + 1 :]
            assert cli.parse(own).command.shared
        case ["python", "-m", "benchmarks", *patterns]:
            assert all(map(benchmarks.rows_for, patterns))
        case ["pip", "install", *wanted] | ["python", "-m", "pip", "install", *wanted]:
            extras = tomllib.loads(text_of(ROOT / "pyproject.toml"))["project"]["optional-dependencies"]
            known = {"-c", "-r", "-e", *(f".[{name}]" for name in extras)}
            assert all(word in known or (ROOT / word).exists() for word in wanted)
        case other:
            assert other[1:3] == ["-m", "venv"] or "activate" in other[-1] or other[1:3] == ["-m", "pytest"]


@pytest.mark.parametrize("page", [page for page in PAGES if "```sh" in text_of(page)], ids=lambda page: page.stem)
def test_the_examples_run(page, small, command):
    names = {}
    for language, code in BLOCK.findall(text_of(page)):
        if language == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language in ("sh", "bat"):
            for line in filter(None, re.split(r"\n|&&", code)):
                words = shlex.split(line, comments=True, posix=language == "sh")
                if words and words[0] == "rayloom" and "pip install -c" not in code:  # Others test the demo.
                    exit_code, _, complaint = command(*words[1:])
                    assert exit_code == 0, f"{line}\n{complaint}"
                    assert "--out" not in words or Path(words[words.index("--out") + 1]).exists()
                elif words:
                    check_without_running(words)
        else:
            assert "rayloom" not in code, "An example needs a language, or it is not run."


@each_page
def test_links_lead_to_files_and_headings(page):
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text_of(page)):
        name, _, anchor = target.partition("#")
        linked = page.parent / name if name else page
        assert linked.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(linked)), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings], target


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    for name in re.findall(r"`(\w+/[\w/]+\.py)`", text_of(page)):
        assert name == "path/file.py" or (ROOT / name).exists() or (ROOT / "src" / "rayloom" / name).exists(), name


def test_the_commands_and_python_names_in_the_text_exist():
    for page in PAGES:
        for name in re.findall(r"`(rayloom(?:\.\w+)+)", text_of(page)):
            assert pkgutil.resolve_name(name), name
        named = set(re.findall(r"`rayloom ([a-z]+)", text_of(page)))
        assert named <= {command.split()[0] for command in COMMANDS}, page.name


def test_scores_stand_only_in_the_benchmarks():
    assert not [page.name for page in PAGES if page not in tables.PAGES and re.search(r"\d dB", text_of(page))]


def test_every_flag_in_the_text_is_a_parameter_or_a_setting():
    source = "".join(map(text_of, ROOT.glob("src/rayloom/**/*.py")))
    known = {*re.findall(r"\b(\w+): ", source), "json", "help", "tests", "nproc_per_node"}
    for page in PAGES:
        flags = re.findall(r"[` ]--(?:no-)?([a-z][a-z\d-]*[a-z\d])\b(?![-*])", BLOCK.sub("", text_of(page)))
        assert not {flag.replace("-", "_") for flag in flags} - known, page.name


def test_the_readme_leads_to_every_page_and_every_picture_is_shown():
    assert all(f"(docs/{page.name})" in text_of(PAGES[0]) for page in PAGES[1:])
    everything = "".join(map(text_of, PAGES))
    assert all(f"pictures/{path.name})" in everything for path in ROOT.glob("docs/pictures/[!.]*"))


@each_page
def test_the_tables_are_the_stored_results(page):
    assert tables.refreshed(text_of(page)) == text_of(page), "Run python -m benchmarks."
    assert page in tables.PAGES or not tables.TABLE.search(text_of(page))


def test_every_stored_result_is_shown_once_and_all_are_of_one_machine():
    patterns = [found[2] for page in PAGES for found in tables.TABLE.finditer(text_of(page)) if found[2]]
    shown = [name for pattern in patterns for name in matching(benchmarks.ROWS, pattern)]
    assert sorted([*shown, "gallery"]) == sorted(benchmarks.rows_for("manual"))
    stored = [path for path in tables.RESULTS.glob("*.json") if not path.stem.startswith("gpu-")]
    assert {path.stem for path in stored} | {name for name, _, _ in tables.HEADLINES} <= set(shown)
    assert len({json.loads(text_of(path))["hardware"] for path in stored}) <= 1


def test_the_docs_name_every_further_row():
    lines = re.findall(r"^\| (`.*`) \|", text_of(tables.PAGES[1]).partition("what it compares")[2], re.MULTILINE)
    patterns = re.findall(r"[\w*-]+", " ".join(lines))
    assert all(map(benchmarks.rows_for, patterns))
    assert {name for word in ["manual", *patterns] for name in benchmarks.rows_for(word)} == set(benchmarks.ROWS)


def test_a_row_that_fails_does_not_cost_the_others(monkeypatch, tmp_path):
    for module, name in [(benchmarks, "WORK"), (benchmarks, "KERNELS"), (tables, "WORK")]:
        monkeypatch.setattr(module, name, tmp_path)
    monkeypatch.setenv("RAYLOOM_CACHE", "")  # So that it is put back.
    monkeypatch.setattr(tables, "PAGES", [])
    monkeypatch.setitem(benchmarks.ROWS, "broken", Row(partial(int, "no number"), False, ()))
    monkeypatch.setitem(benchmarks.ROWS, "sound", Row(partial(list, [{"answer": 42}]), False, ()))
    with pytest.raises(SystemExit, match=r"failed: broken$"):
        benchmarks.main(["broken", "sound"])
    assert "| 42 |" in tables.markdown("sound")


def test_every_command_has_a_benchmark_row():
    assert {job.command for job in JOBS.values()} == set(COMMANDS)
    for job in JOBS.values():
        keywords = job.keywords("large")
        assert cli.parse(job.words(keywords))
        inspect.signature(getattr(rayloom, job.function)).bind(*job.arguments, **keywords)
