import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import rayloom
from rayloom import RayloomError

QUICK = {"batch": 2048, "cells": 32**3, "table_bits": 12}


def tensors(run):
    return rayloom.load(run.folder).method.state_dict()


def assert_identical(a, b):
    torch.testing.assert_close(tensors(a), tensors(b), rtol=0, atol=0)


def stop_at(step):
    def stop(run):
        if run.record.tally.steps == step:
            signal.raise_signal(signal.SIGINT)

    return stop


def test_training_reaches_25_db_on_held_out_views(loom_run, tmp_path):
    scores = rayloom.evaluate(loom_run, out=tmp_path / "eval", lpips=False)
    assert scores.views == 4
    assert scores.psnr > 25
    assert scores.ssim > 0.92


def test_the_general_path_learns_as_well_as_the_fused(loom, tmp_path):
    options = {"steps": 150, "coarsest": 12, **QUICK}  # In so small a table, only coarse levels do not collide.
    runs = [rayloom.train(loom, tmp_path / str(flag), fused=flag, **options) for flag in (True, False)]
    fused, general = (rayloom.evaluate(run, loom, lpips=False).psnr for run in runs)
    assert general > 17
    assert general == pytest.approx(fused, abs=0.5)


def test_a_run_has_a_log_a_preview_and_a_curve(loom_run):
    entries = [json.loads(line) for line in (loom_run.folder / "metrics.jsonl").read_text().splitlines()]
    assert entries[-1]["step"] == 400
    assert entries[-1]["psnr"] > entries[0]["psnr"] + 10
    assert Image.open(loom_run.folder / "preview.png").size == (64, 64)
    assert np.asarray(Image.open(loom_run.folder / "curve.png")).std() > 0


@pytest.mark.parametrize(("fused", "threads"), [(True, 2), (True, 16), (False, 2)])
def test_a_seeded_run_repeats_exactly_interrupted_or_not(loom, tmp_path, fused, threads):
    options = {"steps": 100, "seed": 7, "fused": fused, "threads": threads, **QUICK}
    whole = rayloom.train(loom, tmp_path / "whole", **options)
    with pytest.raises(KeyboardInterrupt):
        rayloom.train(loom, tmp_path / "cut", on_step=stop_at(70), **options)
    assert rayloom.info(tmp_path / "cut")["steps"] == 70
    assert_identical(whole, rayloom.train(loom, tmp_path / "cut", resume=True, threads=threads))


def test_runs_in_two_threads_are_those_that_run_alone(loom, tmp_path):
    def train(name):
        return rayloom.train(loom, tmp_path / name, steps=np.int64(15), seed=np.int64(1), threads=1, **QUICK)

    alone = train("alone")
    with ThreadPoolExecutor(2) as pool:
        for run in pool.map(train, "ab"):
            assert_identical(run, alone)


def test_another_seed_gives_another_field(loom, tmp_path):
    a, b = (tensors(rayloom.train(loom, tmp_path / str(seed), steps=2, seed=seed, **QUICK)) for seed in (0, 1))
    assert not torch.equal(a["grid.table"], b["grid.table"])


def test_a_budget_is_a_total(loom_folder, tmp_path):
    rayloom.train(loom_folder, tmp_path, steps=20, downscale=2, **QUICK)
    assert rayloom.train(loom_folder, tmp_path, steps=40, resume=True).record.tally.steps == 40
    assert rayloom.train(loom_folder, tmp_path, steps=30, resume=True).record.tally.steps == 40
    spent = rayloom.info(tmp_path)["seconds"]
    assert rayloom.train(loom_folder, tmp_path, seconds=spent + 0.2, resume=True).record.tally.seconds >= spent + 0.2


@pytest.mark.parametrize(("change", "message"), [({"downscale": 2}, "other views"), ({"batch": 999}, "batch = 2048")])
def test_resuming_refuses_what_would_make_it_another_run(loom, tmp_path, change, message):
    rayloom.train(loom, tmp_path, steps=2, **QUICK)
    with pytest.raises(RayloomError, match=message):
        rayloom.train(loom, tmp_path, steps=4, resume=True, **change)
    assert rayloom.info(tmp_path)["steps"] == 2


def test_test_images_are_never_decoded_in_training(loom_folder, tmp_path):
    scene = rayloom.load_scene(shutil.copytree(loom_folder, tmp_path / "scene"))
    shutil.rmtree(tmp_path / "scene" / "test")
    assert rayloom.train(scene, tmp_path / "run", steps=3, **QUICK).record.tally.steps == 3


def test_views_that_were_trained_on_cannot_pass_as_test_views(loom, tmp_path):
    unsplit = rayloom.Scene(loom.train)
    run = rayloom.train(unsplit, tmp_path, steps=2, **QUICK)
    with pytest.raises(RayloomError, match="were trained on"):
        rayloom.evaluate(run, unsplit, hold_out=8)
    with pytest.raises(RayloomError, match="no test views"):
        rayloom.evaluate(run, unsplit)


def test_training_leaves_the_callers_pytorch_as_it_was(loom, tmp_path):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        rayloom.train(loom, tmp_path, steps=2, threads=3, fused=False, **QUICK)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads
