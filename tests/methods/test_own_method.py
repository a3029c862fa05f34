"""A method from outside the package, and the switches that every trained field has."""

import sys
from pathlib import Path

import pytest
from PIL import Image

import rayloom
from rayloom import RayloomError
from rayloom.methods.registry import find_method

EXAMPLE = Path(__file__).parents[2] / "examples" / "planes.py"
PLANES = f"{EXAMPLE}:Planes"
QUICK = {"side": 32, "batch": 4096, "samples": 64, "cells": 32**3, "downscale": 2, "threads": 1}


def test_the_example_trains_resumes_scores_and_renders(command, loom_folder, tmp_path):
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 80
    run, flags = tmp_path / "run", [f"--{name}={value}" for name, value in QUICK.items()]
    scores = []
    for steps in (20, 200):
        counters = command(
            "train", loom_folder, "--out", run, "--method", PLANES, "--steps", steps, "--resume", *flags, "--json"
        )[1]
        assert counters["steps"] == steps
        scores.append(command("eval", run, "--method", PLANES, "--no-lpips", "--json")[1]["psnr"])
    assert scores[1] > max(17, scores[0] + 3)
    assert command("render", run, "--method", PLANES, "--frames", 1, "--out", tmp_path / "orbit")[0] == 0
    assert Image.open(tmp_path / "orbit" / "00000.png").convert("L").getextrema()[0] < 150


def test_a_run_records_the_name_and_never_imports_it_unasked(command, loom_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLE.parent)
    rayloom.train(loom_folder, tmp_path, method=find_method("planes:Planes"), steps=1, **QUICK)
    monkeypatch.delitem(sys.modules, "planes")
    assert rayloom.info(tmp_path)["method"] == "planes:Planes"
    for arguments in (["eval", tmp_path], ["train", loom_folder, "--out", tmp_path, "--resume"]):
        code, _, complaint = command(*arguments)
        assert code == 2
        assert "name it with --method" in complaint
    assert "planes" not in sys.modules


def test_settings_that_are_no_dataclass_are_refused():
    class Forgetful(rayloom.Method):
        class Settings(rayloom.Method.Settings):
            side: int = 1

    with pytest.raises(RayloomError, match="@dataclass"):
        find_method(Forgetful)


def test_each_switch_saves_work_on_a_field_that_was_trained_with_neither(loom, tmp_path):
    rayloom.train(loom, tmp_path, method=PLANES, steps=300, skip=False, cutoff=0, **QUICK)

    def measure(**switches):
        run, asked = rayloom.load(tmp_path, method=PLANES, **switches), []
        run.method.decoder.register_forward_hook(lambda _, __, output: asked.append(len(output)))
        return rayloom.evaluate(run, loom, lpips=False).psnr, sum(asked)

    dense, skipping, ending, both = (measure(skip=a, terminate=b) for b in (None, True) for a in (None, True))
    assert both[1] < skipping[1] < dense[1] / 3
    assert ending[1] < dense[1]
    assert min(skipping[0], ending[0], both[0]) > dense[0] - 0.2


def test_the_switches_are_flags_and_leave_the_run_alone(command, loom_run, tmp_path):
    before = (loom_run.folder / "run.json").read_bytes()
    usual, dense = (
        command("eval", loom_run.folder, "--no-lpips", "--out", tmp_path / str(len(flags)), "--json", *flags)[1]["psnr"]
        for flags in ([], ["--no-skip", "--no-terminate"])
    )
    assert dense != usual
    assert dense == pytest.approx(usual, abs=0.1)
    assert (loom_run.folder / "run.json").read_bytes() == before


FOG = """
import torch, rayloom

class {name}(rayloom.Method):
    def __init__(self, space, settings):
        super().__init__(space, settings)
        self.layer = torch.nn.Linear(3, 4)

    def field(self, points, directions):
        return self.layer(points)[:, {density}].exp(), self.layer(points)[:, 1:].sigmoid()
"""


def test_files_of_one_name_are_told_apart_and_a_run_keeps_to_its_method(loom, tmp_path):
    for folder, name, density in [("a", "Mist", "0"), ("b", "Mist", ":1"), ("c", "Smog", "0")]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weather.py").write_text(FOG.format(name=name, density=density))
    rayloom.train(loom, tmp_path / "run", method=f"{tmp_path}/a/weather.py:Mist", steps=1, batch=1024)
    with pytest.raises(rayloom.RayloomError, match=r"not \(5, 1\)"):
        rayloom.train(loom, tmp_path / "other", method=f"{tmp_path}/b/weather.py:Mist", steps=1)
    with pytest.raises(rayloom.RayloomError, match="was trained with"):
        rayloom.load(tmp_path / "run", method=f"{tmp_path}/c/weather.py:Smog")
