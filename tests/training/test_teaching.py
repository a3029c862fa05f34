"""Gaussians as a field's teacher, and the pseudo-views through which they teach."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from rayloom import Camera, RayloomError, Scene, View
from rayloom.base.threads import using_threads
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import Space
from rayloom.methods.hash.method import Hash
from rayloom.methods.steps import Batch, Moment
from rayloom.rendering.rays import Rendered
from rayloom.training.budget import Budget
from rayloom.training.pseudo_views import PseudoViews, camera_beside
from rayloom.training.starting import Plan, new_run, read_scene
from rayloom.training.teacher_choice import usual_teacher

TINY = {"batch": 2048, "samples": 32, "cells": 16**3, "table_bits": 10, "teacher": 0.25, "threads": 1, "device": "cpu"}


def in_a_row(count, width=16, height=12, spread=1):
    places = np.linspace(-spread, spread, count)
    return [Camera.centred(look_at((x, -3, 0), (0, 0, 0)), width, height, 1) for x in places]


@dataclass
class Veil:
    """One grey, at one opacity, wherever it is looked at."""

    space: Space
    grey: float
    alpha: float
    rays_at_once: int = 1024

    def render_rays(self, rays):
        alpha = torch.full((len(rays.origins),), self.alpha)
        return Rendered(self.grey * alpha[:, None].repeat(1, 3), alpha, alpha)


@pytest.fixture(scope="module")
def scene():
    return rayloom.demo_scene(size=16, train_views=6, test_views=1)


@pytest.mark.parametrize("count", [2, 9])
def test_a_pseudo_view_stands_off_its_camera_and_still_faces_the_subject(count):
    cameras, rng = in_a_row(count), np.random.default_rng(0)
    views = [camera_beside(cameras, 0, rng) for _ in range(50)]
    shifts = np.array([view.position - cameras[0].position for view in views])
    assert 0.1 < np.median(shifts[:, 0]) < 1
    assert abs(shifts[:, 1:]).max() < 1e-9
    assert max(np.linalg.norm(np.cross(view.position, view.forward)) for view in views) < 0.1


def test_a_face_of_a_panorama_moves_towards_the_same_face_of_the_next():
    sides = [(1, 0, 0), (0, 1, 0), (-1, 0, 0), (0, -1, 0), (0.1, 0, 1), (0.1, 0, -1)]
    places = [np.array([x, 0, 0.0]) for x in range(2)]
    cameras = [Camera.centred(look_at(place, place + side), 8, 8, 1) for place in places for side in sides]
    views = [camera_beside(cameras, 1, np.random.default_rng(seed)) for seed in range(20)]
    assert np.median([view.position[0] for view in views]) > 0.2
    assert min(view.forward[1] for view in views) == pytest.approx(1)


def test_a_batch_gains_as_many_rays_with_the_teachers_colours():
    space = SPACES["object"]
    views = PseudoViews(in_a_row(5), space, None, 0)
    views.render(Veil(space, 0.8, 0.5))
    rays = random_rays(space, 300)._replace(photos=torch.zeros(300, dtype=torch.int64))
    batch = Batch(rays, torch.rand(300, 3), torch.rand(300, 3))
    both = views.added_to(batch, Moment(0, 0, np.random.default_rng(0)))
    own, added = both.pick(slice(300)), both.pick(slice(300, None))
    assert torch.equal(own.targets, batch.targets)
    assert torch.equal(own.rays.directions, rays.directions)
    assert len(added.targets) == 300
    assert_close(added.targets, 0.4 + 0.5 * added.backgrounds, atol=0.01, rtol=0)
    assert set(added.rays.photos.tolist()) == set(range(5))


@pytest.mark.parametrize(
    ("kind", "photos", "seconds", "is_taught"),
    [
        ("forward", 16, 120, True),
        ("forward", 16, 30, False),
        ("forward", 100, 300, False),
        ("object", 16, 300, False),
        ("unbounded", 16, 300, False),
    ],
)
def test_only_few_photos_from_one_side_with_time_to_spare_get_a_teacher(kind, photos, seconds, is_taught):
    with using_threads(2):
        assert bool(usual_teacher(kind, Budget(seconds), in_a_row(photos, 1000, 750))) == is_taught


@pytest.mark.parametrize(
    ("settings", "processes", "is_taught"),
    [({}, 1, True), ({"teacher": 0}, 1, False), ({"wild": True}, 1, False), ({}, 2, False)],
)
def test_a_run_is_smoothed_less_only_if_it_does_get_a_teacher(tmp_path, settings, processes, is_taught):
    pixels = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
    scene = Scene([View(str(at), camera, pixels) for at, camera in enumerate(in_a_row(6, spread=0.3))], [])
    plan = Plan(Hash, settings, Budget(steps=12_000), kind="forward", processes=processes)
    run = new_run(tmp_path, *read_scene(scene, 1, None), plan)[0]
    assert bool(run.method.settings.teacher) == is_taught
    assert (run.method.settings.variation < Hash.defaults(run.space, 120)["variation"]) == is_taught


@pytest.mark.parametrize("calls", [2, 14], ids=["while the teacher trains", "after it"])
def test_a_taught_run_resumes_exactly_and_differs_from_an_untaught_one(scene, tmp_path, calls):
    left = iter(range(calls))

    def stop(_):
        if next(left, None) is None:
            raise InterruptedError

    whole = rayloom.train(scene, tmp_path / "whole", steps=20, **TINY)
    with pytest.raises(InterruptedError):
        rayloom.train(scene, tmp_path / "parts", steps=20, on_step=stop, **TINY)
    resumed = rayloom.train(scene, tmp_path / "parts", resume=True, threads=1, device="cpu")
    untaught = rayloom.train(scene, tmp_path / "alone", steps=20, **TINY | {"teacher": 0})
    assert torch.equal(resumed.method.grid.table, whole.method.grid.table)
    assert not torch.equal(untaught.method.grid.table, whole.method.grid.table)


def test_a_run_that_is_resumed_too_late_for_its_teacher_says_so(scene, tmp_path, caplog):
    def stop(run):
        if run.record.tally.steps == 3:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        rayloom.train(scene, tmp_path, steps=100, on_step=stop, **TINY)
    assert rayloom.train(scene, tmp_path, resume=True, steps=5, device="cpu").record.tally.steps == 5
    assert "without its teacher" in caplog.text


def test_a_teacher_costs_the_run_nothing_until_it_has_finished(scene, tmp_path):
    tallies = []
    rayloom.train(scene, tmp_path, steps=20, on_step=lambda run: tallies.append(run.record.tally.model_copy()), **TINY)
    assert [tally.steps for tally in tallies] == [1] * 6 + [*range(2, 21)]
    assert (np.diff([tally.seconds for tally in tallies]) > 0).tolist() == [False] * 5 + [True] * 19


def test_a_teacher_takes_no_more_than_75_seconds_of_a_long_budget(scene, tmp_path, caplog, monkeypatch):
    def stop(_):
        if "teacher" in caplog.text:
            raise InterruptedError

    monkeypatch.setattr("rayloom.training.optimising.working_seconds", itertools.count(step=30).__next__)
    with caplog.at_level("INFO", "rayloom"), pytest.raises(InterruptedError):
        rayloom.train(scene, tmp_path, seconds=3000, on_step=stop, **TINY)
    assert "Training Gaussians for 75 s" in caplog.text


@pytest.mark.parametrize("flaw", ["wild", "refine_poses"])
def test_a_teacher_is_refused_where_photos_have_lights_or_poses_to_learn(scene, tmp_path, flaw):
    with pytest.raises(RayloomError, match=f"does not go with `{flaw}=True`"):
        rayloom.train(scene, tmp_path, steps=1, **TINY | {flaw: True})
