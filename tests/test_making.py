"""`make` and `demo`."""

import json
import shutil
import signal
import sys

import pytest

import rayloom
from rayloom import RayloomError
from rayloom.api import making
from rayloom.scenes.writers import write_blender

SMALL = {"seconds": 0.3, "max_mb": 0.3}


def test_the_demo_runs_as_a_real_program_and_continues_after_ctrl_c(spawn, loom_run, tmp_path):
    line, done = ("demo", "--size", 32, "--seconds", 2, "--json"), set()
    if sys.platform != "win32":  # There a child cannot be sent Ctrl-C on its own.
        process = spawn(
            *line, cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
        )
        assert any("training views of" in message for message in process.stderr)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        done = {"scene"}
    process = spawn(*line, cwd=tmp_path)
    out, err = process.communicate()
    assert process.returncode == 0, err
    made = json.loads(out)
    assert set(made["seconds"]) == set(made["products"]) - done
    assert (made["views"], made["psnr"] > 12) == (8, True)
    assert [path.name for path in (tmp_path / "rayloom-demo" / "web").iterdir()] == ["index.html"]


def test_make_repeats_only_what_is_missing_or_has_other_options(command, loom_folder, steady_clock, tmp_path):
    def worked(source=loom_folder, **options):
        return [stage for stage in rayloom.make(source, tmp_path / "out", **SMALL | options).seconds if stage in ours]

    ours = ["poses", "train", "bake"]
    assert worked() == ["train", "bake"]
    assert worked(shutil.copytree(loom_folder, tmp_path / loom_folder.name)) == []
    (tmp_path / "out" / "web" / "index.html").unlink()
    assert worked() == ["bake"]
    assert worked(codec="jpeg") == ["bake"]
    assert rayloom.info(tmp_path / "out" / "baked")["codec"] == "jpeg"
    steps = rayloom.info(tmp_path / "out" / "run")["steps"]
    scores = rayloom.evaluate(tmp_path / "out" / "baked", out=tmp_path / "out" / "eval", lpips=False)
    assert worked(seconds=rayloom.info(tmp_path / "out" / "run")["seconds"] + 0.01) == ["train", "bake"]
    assert rayloom.info(tmp_path / "out" / "run")["steps"] > steps
    assert not scores.pictures.exists()  # They were the earlier model's.

    (tmp_path / loom_folder.name / "train" / "train_000.png").unlink()
    with pytest.raises(RayloomError, match="other input"):
        worked(tmp_path / loom_folder.name)
    code, out, _ = command("make", loom_folder, "--out", tmp_path / "out", "--seconds", 0.3, "--max-mb", 0.3, "--force")
    assert code == 0
    assert f"Open {tmp_path / 'out' / 'web' / 'index.html'}" in out.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("nowhere.mp4 --out {out}", "does not exist"),
        ("{mine}/notes.mp4 --out {out}", "notes.mp4"),
        ("{mine} --out {out}", "too few photos"),
        ("{scene} --out {mine}", "not empty"),
        ("{mine} --out {mine} --force", "the input itself"),
        ("{scene} --out {out} --max-mb -3", "--max-mb"),
        ("{scene} --out {out} --seconds 0", "more than 0"),
        ("{scene} --out {out} --hold-out 1", "--hold-out"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(command, loom_folder, tmp_path, line, message):
    (mine := tmp_path / "mine").mkdir()
    (mine / "notes.mp4").write_text("not a video")
    code, out, err = command(
        "make", *(w.format(scene=loom_folder, mine=mine, out=tmp_path / "out") for w in line.split())
    )
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert sorted(tmp_path.rglob("*")) == [mine, mine / "notes.mp4"]


def test_make_never_resumes_a_run_of_other_views_or_of_other_input(loom, tmp_path):
    def train_only(fingerprint, hold_out=None, force=False, scene=tmp_path / "scene"):
        job = making.Job(scene, scene, tmp_path / "out", "", seconds=0.1, hold_out=hold_out)
        making.carry_out(
            job, [making.STAGES[1], making.Stage("bake", "", "make.json", lambda *_: None)], fingerprint, force=force
        )
        return rayloom.info(job.run)

    write_blender(rayloom.Scene(loom.train), tmp_path / "scene")
    assert [train_only("a", hold_out)["test_views"] for hold_out in (None, 8, None)] == [0, 4, 0]
    with pytest.raises(RayloomError, match="does not exist"):
        train_only("b", force=True, scene=tmp_path / "late")
    write_blender(rayloom.Scene(loom.train[:20]), tmp_path / "late")
    assert train_only("b", scene=tmp_path / "late")["train_views"] == 20
