"""What the trained bakes share: options, teachers and the stored folder."""

import json
import shutil
from dataclasses import dataclass

import pytest

import rayloom
from rayloom.baking import student_folder
from rayloom.baking.students import Student
from rayloom.methods.hash import Hash
from rayloom.training.metrics import psnr


class Pupil(Student, Hash):
    @dataclass(frozen=True)
    class Settings(Hash.Settings):
        pass

    @classmethod
    def taught(cls, lessons, settings):
        pupil = cls(lessons.space, settings)
        lessons.confine(pupil.occupancy)
        lessons.train(pupil, 1, "Learning")
        return pupil


@pytest.fixture(autouse=True)
def pupils(monkeypatch):
    monkeypatch.setitem(student_folder.FORMS, "plenoctree", Pupil)


def likeness(model, teacher):
    camera = teacher.capture.test["test_000"]
    return psnr(*(rayloom.render_view(each, camera).rgb for each in (model, teacher)))


def test_without_photos_a_student_learns_from_its_teachers_renders(loom_run, tmp_path):
    record = json.loads((shutil.copytree(loom_run.folder, tmp_path / "run") / "run.json").read_bytes())
    record["capture"]["scene"] = str(tmp_path / "gone")
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    rayloom.bake(tmp_path / "run", tmp_path / "out", to="plenoctree", steps=100)
    assert rayloom.info(tmp_path / "out")["tuned_on"] == "renders"
    assert likeness(rayloom.load(tmp_path / "out"), loom_run) > 20


def test_force_replaces_one_form_by_another_and_keeps_other_files(command, loom_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for flags, suffixes in [
        ("--seconds 0 --max-mb 0.2", {".png", ".html"}),
        ("--to plenoctree --steps 2 --batch 999", {".safetensors"}),
        ("--seconds 0 --max-mb 0.2", {".png", ".html"}),
    ]:
        facts = command("bake", loom_run.folder, "--out", tmp_path, "--force", "--json", *flags.split())[1]
        assert (facts["form"] == "snerg") == ("--to" not in flags)
        assert {path.suffix for path in tmp_path.iterdir()} == {".txt", ".json", *suffixes}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 5", "snerg takes no --steps"),
        ("--colour 5", "snerg takes no --colour"),
        ("--to plenoctree --codec jpeg", "takes no --codec"),
        ("--to plenoctree --colour 5", "no setting 'colour'"),
        ("--to plenoctree --batch 1", "batch"),
        ("--to plenoctree --preset best", "no preset 'best'"),
        ("--to plenoctree --seconds 0", "more than 0"),
        ("--to plenoctree --seed -1", "--seed"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, loom_run, tmp_path, flags, message):
    code, out, err = command("bake", loom_run.folder, "--out", tmp_path / "out", *flags.split())
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
    assert not list(tmp_path.iterdir())
