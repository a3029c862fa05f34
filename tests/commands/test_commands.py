"""The command line, as a user meets it."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from base.test_shell import pasted
from PIL import Image

import rayloom
from docs import reference
from rayloom import cli
from rayloom.commands import COMMANDS
from rayloom.commands.signatures import description_of, options_of
from rayloom.models.opening import describe_model
from rayloom.scenes.demo import loom_shapes
from rayloom.scenes.raytracer import z_depth
from rayloom.training.metrics import ground_truth, psnr


def modules_after(*lines):
    """The output of these command lines in a fresh interpreter, and the modules that it then has."""
    calls = "".join(f"run({[str(word) for word in line]}); " for line in lines)
    code = f"import sys; from rayloom.cli import run; {calls}print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return result.stdout + result.stderr, set(result.stdout.splitlines()[-1].split())


def test_help_and_mistyped_flags_import_nothing_heavy():
    lines = [
        ["--help"],
        ["--version"],
        ["prior"],
        ["eval", "--help"],
        ["eval", "run", "--slpit"],
        ["train", "scene"],
    ]
    text, modules = modules_after(*lines)
    assert all(word in text for word in ("Train a radiance field", "generate", "--no-lpips", "mean --split"))
    assert not {"torch", "numba", "numpy", "pydantic", "PIL"} & modules


def test_poses_does_without_pytorch(tmp_path):
    text, modules = modules_after(["poses", tmp_path, "--out", tmp_path / "scene", "--size", 2])
    assert "--size is the long side" in text
    assert "torch" not in modules


def test_a_scene_is_described_without_pytorch(loom_folder):
    text, modules = modules_after(["info", loom_folder])
    assert "train views" in text
    assert "torch" not in modules


def test_a_run_is_described_by_its_record_as_if_it_were_opened(loom_run, tmp_path):
    assert not {"torch", "numba"} & modules_after(["info", loom_run.folder])[1]
    old = Path(__file__).parents[1] / "stored" / "run-1-splats"
    new = rayloom.bake(old, tmp_path).folder
    assert rayloom.info(new) == describe_model(new)
    assert 0 < rayloom.info(new)["gaussians"] <= rayloom.info(old)["gaussians"]
    next(new.glob("field-*")).write_bytes(b"")
    with pytest.raises(rayloom.RayloomError, match="damaged"):
        rayloom.info(new)


@pytest.mark.parametrize("name", COMMANDS)
def test_what_is_read_from_a_commands_source_is_its_signature_and_each_option_has_help(command, name):
    function = COMMANDS[name].function
    real = [
        each for each in inspect.signature(getattr(rayloom, function)).parameters.values() if each.name != "settings"
    ]
    options = list(options_of(function))
    assert [(each.name, each.default) for each in options] == [(each.name, each.default) for each in real]
    assert all(option.meaning for option in options)
    assert set(description_of(function).meanings) <= {option.name for option in options}
    code, text, _ = command(*name.split(), "--help")
    flags = {option.name for option in options[len(COMMANDS[name].arguments) :]} - {"on_step"}
    assert code == 0
    assert {flag.replace("-", "_") for flag in re.findall(r"--([a-z-]+)", text)} >= flags


@pytest.mark.parametrize(
    ("line", "listed", "absent"),
    [
        ("train", "--table-bits", "--position-octaves"),
        ("train --method nerf", "--position-octaves", "--most-voxels"),
        ("train scene --method=nsvf --out run", "--most-voxels", "--position-octaves"),
        ("bake --to kilonerf", "--networks", "--leaves"),
        ("bake", "kilonerf, fastnerf", "--networks"),
        ("prior train", "--inner-steps", "--beta"),
        ("prior train --kind vae", "--beta", "--inner-steps"),
    ],
)
def test_help_lists_the_settings_of_the_method_or_the_form(command, monkeypatch, line, listed, absent):
    monkeypatch.setenv("COLUMNS", "400")
    code, text, _ = command(*line.split(), "--help")
    assert (code, listed in text, absent in text) == (0, True, False)
    assert all(
        re.search(r"--\S+ +\w", row)
        for row in text.partition("Settings of")[2].splitlines()[1:-2]
        if " --no-" not in row
    )


def test_an_error_names_keywords_in_python_and_flags_on_the_command_line_and_leaves_paths_alone(command, tmp_path):
    (folder := tmp_path / "a --force hold_out=8 b").mkdir()
    (folder / "notes.txt").touch()
    with pytest.raises(rayloom.RayloomError) as raised:
        rayloom.ntk(folder)
    assert str(raised.value) == f"{folder} is not empty. Choose another folder, or pass `force=True` to overwrite."
    complaint = command("ntk", "--out", folder)[2]
    assert complaint == f"Error: {folder} is not empty. Choose another folder, or pass --force to overwrite.\n"


def test_no_message_names_a_flag_outside_a_quoted_command():
    for path in Path(rayloom.__file__).parent.glob("*/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Raise) or (
                isinstance(node, ast.Call) and ast.unparse(node.func).startswith("log.")
            ):
                text = re.sub(r"`rayloom [^`]*`", "", ast.unparse(node))
                assert not re.search(r"--[a-z{]", text), f"{path}:{node.lineno} should name a keyword, as `force=True`."


def test_options_that_show_a_model_leave_the_callers_own_as_it_is(loom_run, tmp_path):
    before = loom_run.method.settings
    rayloom.render(loom_run, tmp_path, frames=1, size="8x8", terminate=False)
    assert loom_run.method.settings == before


def test_the_reference_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run python docs/reference.py."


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
    assert all(cli.parse(words).keywords["model"] == tmp_path / "R&D's run" for words in steps)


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
