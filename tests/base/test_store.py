"""No command costs anyone a file: the store's rules, by themselves and through every command that writes."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from comparing import files_in
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rayloom
from benchmarks.inputs import octahedron, write_walk, write_weights
from rayloom import RayloomError
from rayloom.base import files
from rayloom.base.store import contents, output_files, output_folder
from rayloom.scenes.writers import write_blender

STORED = Path(__file__).parents[1] / "stored"
TINY = {"steps": 2, "batch": 2048, "cells": 32**3, "table_bits": 12}
NAMES = st.sampled_from(["a.json", "b.png", "sub/c.png", "sub/d.png"])


def write(folder, named):
    for name, content in named.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def commit(folder, named, **options):
    with output_folder(folder, "test", **{"force": False, "continuing": True} | options) as output:
        write(output.staging, named)
        output.commit("a.json")


@given(st.lists(st.tuples(st.sampled_from(["user", "plain", "forced"]), st.sets(NAMES, min_size=1)), max_size=8))
def test_only_what_the_rules_allow_ever_changes(tmp_path_factory, history):
    folder, serial, ours = tmp_path_factory.mktemp("store"), count(), {}
    for who, names in history:
        before, new = files_in(folder), {name: str(next(serial)).encode() for name in sorted(names)}
        if who == "user":
            write(folder, new)
            continue
        with suppress(RayloomError):
            commit(folder, new, force=who == "forced")
        after = files_in(folder)
        assert set(new.values()) <= set(after.values())  # A finished result is never lost, either.
        for name, content in before.items():
            if after.get(name) != content:
                assert ours.get(name) == content or (who == "forced" and name in ours and name in new)
        ours |= {name: content for name, content in new.items() if after.get(name) == content}


def test_removing_a_file_keeps_what_is_staged(tmp_path):
    commit(tmp_path, {"a.json": b"old", "b.png": b"old"})
    with output_folder(tmp_path, "test", force=True) as output:
        write(output.staging, {"a.json": b"new", "sub/c.png": b"new"})
        output.remove(["a.json"])
        output.commit("a.json")
    assert files_in(tmp_path) == {"a.json": b"new", "sub/c.png": b"new"}


def test_after_a_kill_at_any_point_old_and_new_files_are_both_known(tmp_path, monkeypatch):
    folder, moments = tmp_path / "out", []
    commit(folder, {"a.json": b"old", "b.png": b"old"})

    def after_a_snapshot(operation):
        def watched(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments)), ignore=shutil.ignore_patterns("lock")))
            return operation(*arguments, **options)

        return watched

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, after_a_snapshot(getattr(Path, name)))
        commit(folder, {"a.json": b"new", "sub/c.png": b"new"})
    assert len(moments) > 4
    for moment in moments:
        found = files_in(moment)
        assert found["b.png" if found["a.json"] == b"old" else "sub/c.png"] == found["a.json"]
        commit(moment, {"a.json": b"third"})
        assert files_in(moment) == {"a.json": b"third"}
        assert len(list((moment / ".rayloom").glob("record-*"))) == 1


def test_the_next_writer_clears_away_what_a_killed_one_left(tmp_path):
    script = (
        "import os, pathlib; from rayloom.base.store import *\n"
        "with output_files(pathlib.Path('a.mp4'), force=False) as one:\n"
        "    with output_folder(pathlib.Path('out'), 'test', force=False) as other:\n"
        "        (one.staging / 'a.mp4').touch(), (other.staging / 'half.png').touch(), os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    commit(tmp_path / "out", {"a.json": b"new"}, continuing=False)
    with output_files(tmp_path / "a.mp4", force=False):
        pass
    assert files_in(tmp_path) == {"out/a.json": b"new"}
    assert not list(tmp_path.rglob("half.png"))


@pytest.mark.parametrize("held", ["a.json", "record-"])
def test_a_finished_result_survives_a_rename_that_is_refused(tmp_path, monkeypatch, held):
    def refuse(source, target, replace=Path.replace):
        if target.name.startswith(held):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(files, "_PAUSES", (0,))
    commit(tmp_path, {"a.json": b"old", "b.png": b"old"})  # A new file is copied instead.
    if held == "a.json":
        with pytest.raises(RayloomError, match=r"a\.json cannot be replaced.*kept as .*a\.new\.json") as refusal:
            commit(tmp_path, {"a.json": b"new"})
        assert ".rayloom" not in str(refusal.value)
        assert files_in(tmp_path) == {"a.json": b"old", "b.png": b"old", "a.new.json": b"new"}
        monkeypatch.undo()
        (tmp_path / "a.new.json").replace(tmp_path / "a.json")
    commit(tmp_path, {"a.json": b"third"})
    assert files_in(tmp_path) == {"a.json": b"third"}


@pytest.mark.parametrize(("held", "how"), [("a.json", "rb"), ("b.png", "rb"), (".rayloom/staging/a.json", "r+b")])
def test_a_finished_result_survives_a_file_that_cannot_be_opened(tmp_path, monkeypatch, held, how):
    def refuse(path, mode="r", *rest, real=Path.open, **options):
        if (path, mode) == (tmp_path / held, how):
            raise PermissionError(13, "Access is denied", str(path))
        return real(path, mode, *rest, **options)

    commit(tmp_path, {"a.json": b"old", "b.png": b"old"})
    with monkeypatch.context() as patch, suppress(RayloomError):
        patch.setattr(Path, "open", refuse)
        commit(tmp_path, {"a.json": b"new"})
    assert files_in(tmp_path)["a.new.json" if held == "a.json" else "a.json"] == b"new"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "newer Rayloom"),
        *(({"files": {name: []}}, "not a path inside") for name in ("../a", "/a", "C:a", "b\\..\\..\\a")),
    ],
)
def test_a_record_from_the_future_or_with_a_path_that_leads_out_is_refused(tmp_path, change, message):
    commit(tmp_path, {"a.json": b"old"})
    [record] = tmp_path.glob(".rayloom/record-*")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(RayloomError, match=message):
        commit(tmp_path, {"a.json": b"new"}, force=True)


@pytest.mark.parametrize("folder", sorted(path.parent for path in STORED.glob("*/*.json")), ids=lambda path: path.name)
def test_all_files_of_a_folder_from_the_first_release_are_recognised(folder):
    assert set(contents(folder)[1]) == set(files_in(folder))


@pytest.fixture(scope="module")
def given_files(loom, loom_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    write_blender(rayloom.Scene(loom.train[::4], loom.test[:1]), folder / "scene")
    Image.fromarray(loom.train[0].pixels()[::4, ::4, :3]).save(folder / "picture.png")
    rayloom.train(folder / "scene", folder / "refined", refine_poses=True, rough_poses="given", **TINY)
    write_walk(folder / "walk.mp4", 6)
    write_weights(folder / "weights", octahedron())
    rayloom.generate_class("faces", folder / "faces", count=2, size=16)
    return {path.stem: path for path in folder.iterdir()}


FLAGS = "--steps 2 --batch 2048 --cells 32768 --table-bits 12"
WRITERS = [
    f"train {{scene}} {FLAGS} --out .",
    "eval {run} --scene {scene} --no-lpips --out .",
    "render {run} --frames 2 --size 8x8 --outputs rgb,depth,cameras --out .",
    "render {run} --frames 2 --size 8x8 --outputs rgb,alpha,cameras --out a.mp4",
    "mesh {run} --resolution 24 --texture-size 256 --out a.obj",
    "bake {run} --max-mb 0.2 --seconds 0 --out .",
    "edit {run} --turn 90 --out .",
    "poses {refined} --out .",
    "fit image {picture} --steps 2 --scale 4 --width 16 --out .",
    "sample {stored}/fit-1-gaussian --size 8 --out a.png",
    "ntk --points 8 --steps 1 --width 16 --out .",
    "prior generate faces --count 2 --size 16 --out .",
    "prior train {faces} --steps 1 --width 16 --out a.prior",
    "prior fit {stored}/priors-1/image.safetensors {picture} --out .",
    "poses {walk} --out .",
    "import {weights} --scene {scene} --out .",
    "bake {run} --to splats --steps 2 --out .",
    "make {scene} --seconds 0.3 --max-mb 0.2 --out .",
    "prior sample {stored}/priors-2/vae.safetensors --out .",
]
LOOKALIKES = [
    "notes.txt",
    "field-0123abcd.safetensors",
    "weights-0123abcd.safetensors",
    "channel0-0-0123abcd.png",
    "part-0123abcd/run.json",
    "eval/scores.json",
    "eval/test_000.png",
    "00007.png",
]


@pytest.mark.parametrize("line", WRITERS, ids=lambda line: "-".join(line.split()[:1] + line.split()[-1:]))
def test_every_command_keeps_the_rules(command, given_files, loom_run, steady_clock, tmp_path, monkeypatch, line):
    """Into folders of the user's files, among them some with the very names that the command writes."""
    words = [word.format(run=loom_run.folder, stored=STORED, **given_files) for word in line.split()]
    monkeypatch.setattr("rayloom.methods.nerf.weights._SETTINGS", {"near": 2, "far": 6, "skip": True, "cells": 16**3})
    named, rng = words[-1], np.random.default_rng(0)

    def call(folder, *flags):
        folder.mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        before, (code, _, message), after = files_in(folder), command(*words, *flags), files_in(folder)
        assert code in (0, 2), message
        return code, {name for name, content in before.items() if after.get(name) != content}

    used = tmp_path / "used"
    assert call(used) == (0, set())
    own = sorted(files_in(used))
    write(used, dict.fromkeys(LOOKALIKES, b"mine"))
    assert call(used) == (0 if words[0] == "make" else 2, set())  # `make` goes on, and finds nothing to do.
    code, changed = call(used, "--force")
    assert code == 0 and changed <= set(own)

    for trial, flags in enumerate([[], ["--force"]]):
        taken = [name for name in own if rng.random() < 0.5] or own
        write(strange := tmp_path / f"strange-{trial}", dict.fromkeys([*LOOKALIKES, *taken], b"mine"))
        assert call(strange, *flags)[1] <= ({named} if flags else set())


@pytest.mark.parametrize(
    "line",
    [
        "eval run --no-lpips --out scene/test",
        "render run --cameras train --out scene/train",
        "render run --frames 2 --outputs rgb,cameras --out scene",
        "render run --cameras path.json --outputs rgb,cameras --out path.mp4",
        "mesh run --out scene/sparse_pc.ply",
        f"train scene {FLAGS} --out scene",
        "edit edit --turn 90 --out edit",
        "fit image fit/fit.png --steps 2 --out fit",
        "prior train scene --steps 1 --out scene/transforms_train.json",
    ],
)
def test_force_never_writes_an_input_or_what_it_refers_to(command, loom, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    write_blender(rayloom.Scene(loom.train[::4], loom.test[:1], points=np.eye(3)), tmp_path / "scene")
    run = rayloom.train("scene", "run", head_start=False, **TINY)
    rayloom.edit(run, "edit")
    rayloom.render(run, "path.mp4", frames=2, outputs=["cameras"])
    shutil.copytree(STORED / "fit-1-gaussian", "fit")
    before = files_in(tmp_path)
    code, _, message = command(*line.split(), "--force")
    assert (code, "input" in message) == (2, True), message
    assert files_in(tmp_path) == before
