"""Teachers, and the consensus of theirs that a run learns beside its photos."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from spaces import SPACES, random_rays
from torch.testing import assert_close

import rayloom
from rayloom import Camera, RayloomError
from rayloom.base.threads import using_threads
from rayloom.geometry.cameras import look_at
from rayloom.geometry.space import Space
from rayloom.methods.hash.method import Hash
from rayloom.methods.steps import Batch, Moment
from rayloom.rendering.rays import Rendered
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget
from rayloom.training.consensus import Consensus, camera_beside
from rayloom.training.teachers import teachers_for

TINY = {"batch": 2048, "samples": 32, "cells": 16**3, "table_bits": 10, "teachers": 2, "threads": 1, "device": "cpu"}


def in_a_row(count, width=16, height=12):
    return [Camera.centred(look_at((x, -3, 0), (0, 0, 0)), width, height, 1) for x in np.linspace(-1, 1, count)]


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
def test_a_view_stands_off_its_camera_and_still_faces_the_subject(count):
    cameras, rng = in_a_row(count), np.random.default_rng(0)
    views = [camera_beside(cameras, 0, rng) for _ in range(50)]
    shifts = np.array([view.position - cameras[0].position for view in views])
    assert 0.1 < np.median(shifts[:, 0]) < 1
    assert abs(shifts[:, 1:]).max() < 1e-9
    assert max(np.linalg.norm(np.cross(view.position, view.forward)) for view in views) < 0.1


def test_a_batch_gains_as_many_rays_with_the_mean_colour_of_the_teachers():
    space = SPACES["object"]
    consensus = Consensus(in_a_row(5), space, None, 0)
    consensus.ask([Veil(space, 0.2, 1.0), Veil(space, 0.8, 0.5)])
    rays = random_rays(space, 300)._replace(photos=torch.zeros(300, dtype=torch.int64))
    batch = Batch(rays, torch.rand(300, 3), torch.rand(300, 3))
    both = consensus.added_to(batch, Moment(0, 0, np.random.default_rng(0)))
    own, added = both.pick(slice(300)), both.pick(slice(300, None))
    assert torch.equal(own.targets, batch.targets)
    assert torch.equal(own.rays.directions, rays.directions)
    assert len(added.targets) == 300
    assert_close(added.targets, 0.3 + 0.25 * added.backgrounds, atol=0.01, rtol=0)
    assert set(added.rays.photos.tolist()) == set(range(5))


@pytest.mark.parametrize(
    ("kind", "photos", "budget", "asked", "wanted"),
    [
        ("forward", 16, Budget(300), {}, 4),
        ("forward", 16, Budget(150), {}, 2),
        ("forward", 16, Budget(120), {}, 0),
        ("forward", 60, Budget(300), {}, 0),
        ("forward", 16, Budget(steps=30_000), {}, 0),
        ("forward", 16, Budget(300), {"wild": True}, 0),
        ("forward", 16, Budget(300), {"refine_poses": True}, 0),
        ("object", 16, Budget(300), {}, 0),
        ("unbounded", 16, Budget(300), {}, 0),
    ],
)
def test_only_a_forward_facing_scene_with_time_to_spare_gets_teachers(kind, photos, budget, asked, wanted):
    blank = Photos.blank(in_a_row(photos, 1000, 750))
    with using_threads(2):
        assert teachers_for(Hash.Settings(**asked), SPACES[kind], blank, budget) == wanted


def test_a_taught_run_resumes_exactly_and_differs_from_an_untaught_one(scene, tmp_path):
    def stop(run):
        if run.record.tally.steps == 5:
            raise InterruptedError

    whole = rayloom.train(scene, tmp_path / "whole", steps=12, **TINY)
    with pytest.raises(InterruptedError):
        rayloom.train(scene, tmp_path / "parts", steps=12, on_step=stop, **TINY)
    resumed = rayloom.train(scene, tmp_path / "parts", resume=True, threads=1, device="cpu")
    untaught = rayloom.train(scene, tmp_path / "alone", steps=12, **TINY | {"teachers": 0})
    assert torch.equal(resumed.method.grid.table, whole.method.grid.table)
    assert not torch.equal(untaught.method.grid.table, whole.method.grid.table)


def test_teachers_are_paid_from_the_budget_and_leave_the_run_a_part(scene, tmp_path):
    tally = rayloom.train(scene, tmp_path, seconds=0.4, **TINY).record.tally
    assert 0 < tally.search_seconds <= 0.75 * 0.4
    assert tally.steps > 0


@pytest.mark.parametrize("flaw", ["wild", "refine_poses"])
def test_teachers_are_refused_where_photos_have_lights_or_poses_to_learn(scene, tmp_path, flaw):
    with pytest.raises(RayloomError, match=f"does not go with `{flaw}=True`"):
        rayloom.train(scene, tmp_path, steps=1, **TINY | {flaw: True})
