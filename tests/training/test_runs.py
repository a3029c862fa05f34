"""A run folder survives what happens to processes and disks, and a damaged one is refused."""

import json
import os
import shutil
import signal
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from safetensors import numpy as tensor_files

import rayloom
from rayloom import RayloomError
from rayloom.training import sessions

QUICK = {"batch": 2048, "cells": 32**3, "table_bits": 12}
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal or sets a POSIX limit")


@pytest.fixture
def copy(loom_run, tmp_path):
    return Path(shutil.copytree(loom_run.folder, tmp_path / "copy"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file() and path.name != ".lock"}


def started(spawn, scene, folder):
    process = spawn("train", scene, "--out", folder, "--seconds", 600)
    while not (folder / "metrics.jsonl").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    time.sleep(1)
    return process


@posix_only
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_ctrl_c_saves_and_exits(spawn, loom_run, loom_folder, tmp_path, number, code):
    process = started(spawn, loom_folder, tmp_path / "run")
    process.send_signal(number)
    message = process.communicate()[1]
    assert process.returncode == code
    assert "Traceback" not in message
    assert f"Stopped at step {rayloom.info(tmp_path / 'run')['steps']}," in message
    assert rayloom.info(tmp_path / "run")["steps"] > 0


def test_a_second_trainer_is_refused_and_a_killed_one_leaves_a_run_that_resumes(spawn, loom_run, loom_folder, tmp_path):
    process = started(spawn, loom_folder, tmp_path / "run")
    with pytest.raises(RayloomError, match="Another process"):
        rayloom.train(loom_folder, tmp_path / "run", resume=True)
    process.kill()
    process.wait()
    assert rayloom.train(loom_folder, tmp_path / "run", steps=3, resume=True).record.tally.steps >= 3


def test_the_folder_holds_a_whole_run_between_any_two_file_operations(loom, tmp_path, monkeypatch):
    folder, moments = tmp_path / "run", []

    def after_a_snapshot(operation):
        def watched(*arguments, **options):
            if folder.exists():
                moments.append(shutil.copytree(folder, tmp_path / f"moment-{len(moments)}"))
            return operation(*arguments, **options)

        return watched

    with monkeypatch.context() as patch:
        patch.setattr(sessions, "_SAVE_EVERY_SECONDS", 0)
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, after_a_snapshot(getattr(Path, name)))
        rayloom.train(loom, folder, steps=2, **QUICK)
    whole = [moment for moment in moments if (moment / "run.json").exists()]
    assert whole == moments[-len(whole) :]
    assert {rayloom.load(moment).record.tally.steps for moment in whole} == {0, 1, 2}
    for moment in moments[::4]:  # Also those from before the first save, which must not stand in the way.
        assert rayloom.train(loom, moment, steps=3, resume=True, **QUICK).record.tally.steps == 3
        assert len(list(moment.glob("*.safetensors"))) == 2


@posix_only
def test_a_full_disk_leaves_the_last_save(spawn, copy, loom_folder):
    import resource

    before = contents(copy)
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))  # noqa: E731
    process = spawn("train", loom_folder, "--out", copy, "--steps", 402, "--resume", preexec_fn=limit)
    assert "Cannot write" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 2
    assert contents(copy) == before


def test_an_existing_output_is_kept_unless_forced(copy, loom):
    (copy / "notes.txt").write_text("mine")
    before = contents(copy)
    with pytest.raises(RayloomError, match=r"`resume=True`.*`force=True`"):
        rayloom.train(loom, copy, steps=2)
    with pytest.raises(RayloomError, match="not empty"):
        rayloom.render(copy, copy)
    assert contents(copy) == before
    rayloom.train(loom, copy, steps=2, force=True, **QUICK)
    assert rayloom.info(copy)["steps"] == 2
    assert (copy / "notes.txt").read_text() == "mine"


def test_a_forced_run_that_fails_at_once_leaves_the_earlier_one(copy, loom, monkeypatch):
    before = contents(copy)
    monkeypatch.setattr("rayloom.training.loop.Trainer._backward", lambda *_: float("nan"))
    with pytest.raises(RayloomError, match="diverged"):
        rayloom.train(loom, copy, steps=2, force=True, **QUICK)
    assert contents(copy) == before


def test_a_replaced_run_keeps_no_scores_of_the_one_before(copy, loom):
    for out in (None, None, copy / "eval-kept"):
        rayloom.evaluate(copy, loom, out=out, lpips=False)
    (copy / "eval-2" / "mine.png").write_text("mine")
    rayloom.train(loom, copy, steps=2, force=True, **QUICK)
    assert not (copy / "eval").exists() and (copy / "eval-kept" / "scores.json").exists()
    assert [path.name for path in (copy / "eval-2").iterdir()] == ["mine.png"]


def test_a_moved_run_renders_without_its_photos_or_training_state(loom, loom_folder, tmp_path, monkeypatch):
    scene = shutil.copytree(loom_folder, tmp_path / "scene")
    run = rayloom.train(scene, tmp_path / "run", steps=30, **QUICK)
    picture = rayloom.render_view(run, loom.test[0].camera).rgb
    shutil.rmtree(scene)
    os.remove(run.folder / run.record.training_file)  # noqa: PTH107
    run.folder.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    assert np.array_equal(rayloom.render_view(".", loom.test[0].camera).rgb, picture)
    with pytest.raises(RayloomError, match="`scene=`"):
        rayloom.evaluate(".")


def set_in(record, path, value):
    *parents, last = path.split(".")
    for parent in parents:
        record = record[parent]
    record[last] = value


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", 2, "newer Rayloom"),
        ("format", "one", "format"),
        ("method", "os:system", "`method=`"),
        ("settings.table_bits", 8, "does not fit"),
        ("settings.table_bits", 60, "table_bits"),
        ("settings.cells", 500, "does not fit"),
        ("settings.width", 20, "width"),
        ("settings.samples", 0, "samples"),
        ("settings.colour", "red", "colour"),
        ("space.extent", [1, 0, 5], "bounds"),
        ("space.kind", "unbounded", "bounds"),
        ("space.field_from_world", [[1, 2], [3]], "field_from_world|space"),
        ("field_file", "../field-00000000.safetensors", "field_file"),
        ("field_file", "field-00000000.safetensors", "Cannot read"),
        ("capture.train", {}, "train"),
        ("capture.test.test_000.width", -4, "width"),
        ("capture.test.test_000", 5, "test_000"),
    ],
)
def test_a_damaged_record_gets_a_clear_error(copy, path, value, message):
    record = json.loads((copy / "run.json").read_text())
    set_in(record, path, value)
    (copy / "run.json").write_text(json.dumps(record))
    with pytest.raises(RayloomError, match=message):
        rayloom.load(copy)


def test_a_views_name_in_a_record_cannot_lead_out_of_the_output_folder(copy):
    (copy / "run.json").write_text((copy / "run.json").read_text().replace('"test_000"', '"../escaped"'))
    with pytest.raises(RayloomError, match="cannot name a view"):
        rayloom.load(copy)


@pytest.mark.parametrize("pattern", ["run.json", "field-*"])
@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"\xff" + b[-8:]])
def test_a_damaged_file_is_named(copy, pattern, damage):
    (path,) = copy.glob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RayloomError, match=f"{path.name}.*damaged"):
        rayloom.load(copy)


@pytest.mark.parametrize(
    ("key", "name", "value"),
    [("field_file", "grid.table", np.nan), ("training_file", "sampler.queue", 2**30)],
)
def test_values_that_would_mislead_a_kernel_are_refused_despite_a_right_checksum(copy, loom_folder, key, name, value):
    record = json.loads((copy / "run.json").read_text())
    arrays = tensor_files.load_file(copy / record[key])
    arrays[name] = np.full(max(1, arrays[name].size), value, arrays[name].dtype)
    content = tensor_files.save(arrays)
    record[key] = f"{key.removesuffix('_file')}-{zlib.crc32(content):08x}.safetensors"
    (copy / record[key]).write_bytes(content)
    (copy / "run.json").write_text(json.dumps(record))
    with pytest.raises(RayloomError, match="damaged"):
        rayloom.train(loom_folder, copy, steps=401, resume=True)


def test_a_folder_that_was_only_looked_at_is_empty_and_a_busy_file_is_waited_for(loom, tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 2, Path.replace

    def busy_at_first(source, target):
        if refusals:
            raise refusals.pop()
        return replace(source, target)

    (tmp_path / ".DS_Store").touch()
    monkeypatch.setattr(Path, "replace", busy_at_first)
    rayloom.train(loom, tmp_path, steps=2, **QUICK)
    assert rayloom.info(tmp_path)["steps"] == 2
