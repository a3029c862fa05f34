"""The command line, as a user meets it."""

import inspect
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from test_shell import pasted

import rayloom
from rayloom.cli import app
from rayloom.scenes.demo import loom_shapes
from rayloom.scenes.raytracer import z_depth
from rayloom.training.metrics import ground_truth, psnr


def test_help_imports_nothing_heavy():
    code = "import sys, rayloom.cli; rayloom.cli.run(['train', '--help']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "--seconds" in words
    assert not {"torch", "numba", "numpy", "pydantic", "PIL"} & set(words)


def test_every_public_name_exists_and_is_documented():
    for name in rayloom.__all__:
        assert inspect.getdoc(getattr(rayloom, name)), name


def test_eval_scores_the_very_pictures_that_render_writes(command, loom, loom_run, tmp_path):
    assert command("render", loom_run.folder, "--cameras", "test", "--out", tmp_path / "views")[0] == 0
    scores = command("eval", loom_run.folder, "--out", tmp_path / "eval", "--no-lpips", "--json")[1]
    made = [np.asarray(Image.open(tmp_path / "views" / f"{view.name}.png")) for view in loom.test]
    own = [psnr(picture, ground_truth(view.pixels())) for picture, view in zip(made, loom.test, strict=True)]
    assert [row["psnr"] for row in scores["per_view"]] == pytest.approx(own)
    assert scores["psnr"] == pytest.approx(np.mean(own))
    assert (scores["protocol"], scores["views"]) == ("nerfbaselines", 4)
    assert Image.open(tmp_path / "eval" / "test_000.png").size == (3 * 64, 64)


def test_rendered_alpha_and_depth_match_the_ray_tracer(command, loom, loom_run, tmp_path):
    command("render", loom_run.folder, "--cameras", "test", "--outputs", "alpha,depth", "--out", tmp_path)
    view = loom.test[0]
    alpha, depth = np.asarray(Image.open(tmp_path / "test_000.alpha.png")), np.load(tmp_path / "test_000.depth.npy")
    assert np.mean(abs(alpha.astype(int) - view.pixels()[..., 3])) < 5
    truth, solid = z_depth(view.camera, loom_shapes()), view.pixels()[..., 3] == 255
    assert np.median(abs(depth[solid] / truth[solid] - 1)) < 0.015


def test_an_orbit_keeps_the_whole_subject_in_view(loom_run, tmp_path):
    for path in rayloom.render(loom_run, tmp_path, outputs=["alpha"], frames=5):
        alpha = np.asarray(Image.open(path))
        assert alpha.mean() > 50
        assert alpha[:, [0, -1]].mean() < 5


def test_info_describes_scenes_and_runs(command, loom_folder, loom_run):
    scene, run = (command("info", folder, "--json")[1] for folder in (loom_folder, loom_run.folder))
    assert (scene["train_views"], scene["test_views"], scene["type"], run["steps"]) == (32, 4, "object", 400)
    assert scene["size"] == pytest.approx(run["size"])
    assert "train views" in command("info", loom_folder)[1]


def test_a_methods_settings_are_flags(command, loom_folder, tmp_path):
    flags = ["--steps", "2", "--table-bits", "9", "--no-fused", "--skip", "--huber=0.5", "--json"]
    assert command("train", loom_folder, "--out", tmp_path, *flags)[1]["steps"] == 2
    assert rayloom.info(tmp_path)["settings"].items() >= {"table_bits": 9, "fused": False, "huber": 0.5}.items()


def test_the_next_steps_that_training_suggests_can_be_pasted(command, loom_folder, tmp_path):
    printed = command("train", loom_folder, "--out", tmp_path / "R&D's run", "--steps", 2)[1]
    steps = [pasted(line)[1:] for line in printed.partition("Next:\n")[2].splitlines()]
    assert [words[0] for words in steps] == ["eval", "view", "mesh", "bake"]
    assert all(app.parse_args(words, exit_on_error=False)[1].args == (tmp_path / "R&D's run",) for words in steps)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nowhere --out {out}", "nowhere does not exist"),
        ("train {scene}", "--out"),
        ("train {scene} --out {out} --seconds 5 --steps 5", "not both"),
        ("train {scene} --out {out} --seconds nan", "finite"),
        ("train {scene} --out {out} --steps 0", "more than 0"),
        ("train {scene} --out {out} --seconds soon", "soon"),
        ("train {scene} --out {out} --secs 5", "no setting 'secs'"),
        ("train {scene} --out {out} --width 7", "width"),
        ("train {scene} --out {out} --method magic", "no method"),
        ("train {scene} --out {out} --method json:loads", "not a subclass"),
        ("train {scene} --out {out} --threads 0", "--threads"),
        ("train {scene} --out {out} --seed -1", "--seed"),
        ("train {scene} --out {out} --downscale 0", "--downscale"),
        ("train {scene} stray --out {out}", "stray"),
        ("train {scene} --out {out} --no-resume", "no flag"),
        ("eval {scene}", "has no run.json"),
        ("render {run} --out {out} --cameras drone", "--cameras"),
        ("render {run} --out {out} --outputs smell", "--outputs"),
        ("render {run} --out {run}/run.json", "is a file"),
        ("info nowhere", "does not exist"),
        ("paint", "paint"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(command, loom_folder, loom_run, tmp_path, line, message):
    places = {"scene": loom_folder, "run": loom_run.folder, "out": tmp_path / "out"}
    code, out, err = command(*(word.format(**places) for word in line.split()))
    assert (code, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1
    assert not (tmp_path / "out").exists()
