"""What the trained bakes share: options, teachers and the stored folder."""

import json
import shutil

import numpy as np
import pytest
from comparing import likeness
from safetensors import numpy as tensor_files

import rayloom
from rayloom import RayloomError
from rayloom.base.records import checksum

SMALL = {"batch": 4096, "resolution": 64}


@pytest.fixture(scope="module", params=["plenoctree", "fastnerf"])
def student(request, loom_run, tmp_path_factory):
    return rayloom.bake(loom_run, tmp_path_factory.mktemp("student"), to=request.param, steps=60, **SMALL)


def test_commands_take_a_student_like_a_run(command, loom_run, student, tmp_path):
    folder = shutil.copytree(student.folder, tmp_path / "moved")
    facts, scores = (command(*line, folder, "--json")[1] for line in (["info"], ["eval", "--no-lpips"]))
    assert (facts["form"], facts["tuned_on"], facts["resolution"]) == (student.record.form, "photos", 64)
    assert scores["psnr"] > 20
    assert likeness(rayloom.load(folder), student) > 60
    ours, theirs = (rayloom.render_view(model, student.capture.test["test_000"]) for model in (student, loom_run))
    solid = (ours.alpha > 0.95) & (theirs.alpha > 0.95)
    assert np.median(abs(ours.depth[solid] / theirs.depth[solid] - 1)) < 0.01


def test_a_student_can_be_edited_and_teach_in_its_turn(student, tmp_path):
    edited = rayloom.edit(student, tmp_path / "edited", crop=(-99, -99, -99, 99, 99, 99))
    assert likeness(edited, student) > 35
    assert likeness(rayloom.bake(edited, tmp_path / "snerg", seconds=0, max_mb=0.5), student) > 17


@pytest.mark.parametrize("student", ["plenoctree"], indirect=True)
def test_an_edited_student_teaches_another_form_by_its_renders(student, tmp_path):
    edited = rayloom.edit(student, tmp_path / "edited", crop=(-99, -99, -99, 99, 99, 99))
    again = rayloom.bake(edited, tmp_path / "again", to="fastnerf", steps=200, tuning=0.1, batch=2048, resolution=64)
    assert again.record.tuned_on == "renders"
    assert likeness(again, student) > 18


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record, _: record.update(format=2), "newer Rayloom"),
        (lambda record, _: record.update(form="hologram"), "hologram"),
        (lambda record, _: record.update(field_file="student-00000000.safetensors"), "Cannot read"),
        (lambda record, _: record["settings"].update(resolution=10**6), "resolution"),
        (lambda record, _: record["settings"].update(resolution=128), "do not make a tree"),
        (lambda record, _: record["settings"].update(resolution=36), "beyond the scene"),
        (lambda _, arrays: arrays["nodes"].put(-1, 1 if arrays["nodes"][-1] == 255 else 255), "do not fit its nodes"),
        (lambda _, arrays: arrays["densities"].put(5, -1), "densities"),
        (lambda _, arrays: arrays.update(coefficients=arrays["coefficients"][1:]), "coefficients does not fit"),
        (lambda _, arrays: arrays.pop("nodes"), "nodes"),
    ],
)
def test_a_damaged_folder_is_refused_before_a_kernel_sees_it(student, tmp_path, change, message):
    record = json.loads((student.folder / "student.json").read_bytes())
    arrays = tensor_files.load_file(student.folder / record["field_file"])
    change(record, arrays)
    name = f"student-{checksum(content := tensor_files.save(arrays))}.safetensors"
    (tmp_path / name).write_bytes(content)
    (tmp_path / "student.json").write_text(json.dumps(record).replace(student.record.field_file, name))
    with pytest.raises(RayloomError, match=message):
        rayloom.load(tmp_path)


def test_without_photos_a_student_learns_from_its_teachers_renders(loom_run, tmp_path):
    record = json.loads((shutil.copytree(loom_run.folder, tmp_path / "run") / "run.json").read_bytes())
    record["capture"]["scene"] = str(tmp_path / "gone")
    (tmp_path / "run" / "run.json").write_text(json.dumps(record))
    rayloom.bake(tmp_path / "run", tmp_path / "out", to="plenoctree", steps=20, **SMALL)
    assert rayloom.info(tmp_path / "out")["tuned_on"] == "renders"
    assert likeness(rayloom.load(tmp_path / "out"), loom_run) > 20


def test_force_replaces_one_form_by_another_and_keeps_other_files(command, loom_run, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for flags, suffixes in [
        ("--seconds 0 --max-mb 0.2", {".png", ".html"}),
        ("--to plenoctree --steps 2 --resolution 16", {".safetensors", ".npz"}),
        ("--to fastnerf --steps 2 --resolution 16", {".safetensors"}),
        ("--seconds 0 --max-mb 0.2", {".png", ".html"}),
    ]:
        facts = command("bake", loom_run.folder, "--out", tmp_path, "--force", "--json", *flags.split())[1]
        assert (facts["form"] == "snerg") == ("--to" not in flags)
        assert {path.suffix for path in tmp_path.glob("[!.]*")} == {".txt", ".json", *suffixes}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 5", "snerg takes no --steps"),
        ("--colour 5", "snerg takes no --colour"),
        ("--to plenoctree --codec jpeg", "takes no --codec"),
        ("--to plenoctree --colour 5", "no setting 'colour'"),
        ("--to fastnerf --npz", "elbow_room, huber, trunk"),
        ("--to plenoctree --wild", "no setting 'wild'"),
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
