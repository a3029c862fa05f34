"""Methods are made of parts: each setting is read, no kernel hides an override, and a new part takes one line."""

import dataclasses
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from comparing import assert_alike
from methods.test_fused import SMALL, twins
from spaces import SPACES, random_rays

import rayloom
from rayloom.baking.students.base import Student
from rayloom.baking.students.folder import FORMS, form_of
from rayloom.base.settings import list_settings
from rayloom.methods.base import BaseMethod
from rayloom.methods.corrections import CORRECTIONS
from rayloom.methods.corrections.base import Correction
from rayloom.methods.hash.method import Hash
from rayloom.methods.registry import BUILT_IN, find_method
from rayloom.rendering.occupancy import Occupancy
from rayloom.training.budget import Budget, Counters
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import optimise

TINY = {"batch": 256, "samples": 16, "cells": 8**3, "threads": 1}
OWN = {
    "hash": {"table_bits": 8, "half_table": True},
    "nerf": {"width": 8, "depth": 1, "encoding": "gaussian"},
    "nsvf": {"splits": (0.5,), "prune_every": 2},
    "deform": {"table_bits": 8, "warp_width": 8, "half_table": True},
}


@pytest.fixture(scope="module")
def scene():
    made = rayloom.demo_scene(size=16, train_views=6, test_views=1)
    return replace(made, points=np.random.default_rng(0).normal(0, 0.2, (200, 3)))


def random_batch(count=301):
    rays = random_rays(SPACES["object"], count)._replace(photos=torch.arange(count) % 2)
    return rayloom.Batch(rays, torch.rand(count, 3), torch.rand(count, 3))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_method_reads_every_setting_that_it_accepts(name, scene, tmp_path, monkeypatch):
    kind, read = find_method(name), set()

    def noting(settings, attribute):
        if sys._getframe(1).f_globals["__name__"].startswith("rayloom."):  # Not `asdict` or `replace`.
            read.add(attribute)
        return object.__getattribute__(settings, attribute)

    monkeypatch.setattr(kind.Settings, "__getattribute__", noting, raising=False)
    flaws = {"wild": True, "refine_poses": True, "rough_poses": "given", "crowding": 0.01}
    if name == "splats":
        del flaws["crowding"]
        rayloom.train(scene, tmp_path, method=name, steps=3 * len(scene.train), space="unbounded", threads=1, **flaws)
    else:
        run = rayloom.train(scene, tmp_path, method=name, steps=4, space="unbounded", **flaws | TINY | OWN[name])
        run.method.derive_occupancy()  # So short a run never refreshes its grid.
    assert {field.name for field in dataclasses.fields(kind.Settings)} - read == set()


@pytest.mark.parametrize("name", ["nerf", "nsvf"])
def test_a_method_that_does_not_anneal_its_steps_refuses_haste(name, scene, tmp_path):
    with pytest.raises(rayloom.RayloomError, match="has no setting 'haste'"):
        rayloom.train(scene, tmp_path / "run", method=name, steps=1, haste=2)


def test_every_setting_has_a_meaning_and_keeps_it_under_a_new_default():
    listed = [*map(rayloom.settings_of, BUILT_IN), *(list_settings(form_of(name).Settings) for name in FORMS)]
    assert [setting.name for settings in listed for setting in settings if not setting.meaning] == []
    usual, nerf = ({s.name: s for s in rayloom.settings_of(kind)}["cutoff"] for kind in (rayloom.Method, "nerf"))
    assert nerf == ("cutoff", float, 0.02, usual.meaning) and "transmittance" in usual.meaning


class DoubledLoss(Hash):
    def loss(self, batch):
        loss, outcome = super().loss(batch)
        return 2 * loss, outcome


class Opaque(Hash):
    def penalty(self, trace):
        return super().penalty(trace) - trace.rendered.alpha.sum()


class Thinner(Hash):
    def field(self, points, directions):
        density, values = super().field(points, directions)
        return density / 2, values


class Matte(Hash):
    def shade(self, sums, alpha, directions):
        return sums[:, :3]


class Shallow(Hash):
    def __init__(self, space, settings):
        super().__init__(space, settings)
        self.decoder = torch.nn.Linear(self.grid.width, 8)


@pytest.mark.parametrize("kind", [DoubledLoss, Opaque, Thinner, Matte, Shallow])
def test_the_fused_path_gives_way_to_what_a_subclass_changes(kind):
    stock, batch, points = twins("object")[0], random_batch(), torch.rand(100, 3)
    results = []
    for method in stock, kind(stock.space, SMALL), kind(stock.space, replace(SMALL, fused=False)):
        method.load_state_dict(stock.state_dict(), strict=False)
        if isinstance(method.decoder, torch.nn.Linear):
            method.decoder.weight.data[:], method.decoder.bias.data[:] = 0.1, 0
        method.backward(batch)
        with torch.no_grad():
            results.append((method.grid.table.grad, method.render_rays(batch.rays).rgb, method.density(points)))
    unchanged, asked_to_fuse, general = results
    torch.testing.assert_close(asked_to_fuse, general, rtol=1e-3, atol=1e-3)
    assert (general[0] - unchanged[0]).norm() > 0.05 * unchanged[0].norm()


def test_a_subclass_with_only_a_schedule_of_its_own_stays_fused(monkeypatch):
    class Patient(Hash):
        def learning_rate(self, parameter, moment):
            return 1e-3

    stock, batch = twins("object")[0], random_batch()
    (method := Patient(stock.space, SMALL)).load_state_dict(stock.state_dict())
    monkeypatch.setattr("rayloom.rendering.volume.march", None)
    assert_alike(method.backward(batch).colours, stock.backward(batch).colours)


class Flare(Correction):
    """A veil of one brightness over each photo."""

    Settings = object

    @classmethod
    def create(cls, method, capture):
        flare = cls()
        flare.veils = torch.nn.Parameter(torch.zeros(len(capture.train), 1))
        return flare

    def adjust(self, rays, sums, alpha):
        return sums + alpha[:, None] * (self.veils - self.veils.mean())[rays.photos]


def test_a_new_correction_is_trained_stored_and_resumed(scene, tmp_path, monkeypatch):
    monkeypatch.setitem(CORRECTIONS, "flare", Flare)
    pixels = scene.train[2].pixels().copy()
    pixels[..., :3] = np.minimum(pixels[..., :3], 175) + 80
    veiled = replace(scene, train=[replace(v, image=pixels) if n == 2 else v for n, v in enumerate(scene.train)])
    for steps in (30, 60):
        rayloom.train(veiled, tmp_path, steps=steps, resume=True, **TINY | OWN["hash"] | {"batch": 2048})
    assert rayloom.load(tmp_path).method.flare.veils.argmax() == 2


class Cubes(Student):
    """The teacher's answers at the centres of a grid's cells."""

    @dataclass(frozen=True)
    class Settings(Student.Settings):
        side: int = 48

    def __init__(self, space, settings):
        super().__init__(space, settings)
        self.occupancy = Occupancy(space, settings.side**3)
        self.register_buffer("values", torch.zeros(*self.occupancy.shape, 4))

    @classmethod
    def taught(cls, context, settings):
        cubes = cls(context.space, settings)
        context.confine(cubes.occupancy)
        points = (torch.ones(cubes.occupancy.shape).nonzero() + 0.5) / cubes.occupancy.resolution
        density, colour = context.query(points, torch.eye(3)[2].expand_as(points))
        cubes.values.view(-1, 4)[:] = torch.cat([density[:, None], colour], 1)
        return cubes

    def march_grid(self):
        return self.occupancy.march_grid(1 / self.settings.samples)

    def field(self, points, directions):
        cells = (points * self.occupancy.resolution).long().minimum(torch.tensor(self.occupancy.shape) - 1)
        values = self.values[cells.unbind(1)]
        return values[:, 0], values[:, 1:]


def test_a_new_baked_form_is_made_stored_and_scored(loom_run, tmp_path, monkeypatch):
    monkeypatch.setitem(FORMS, "cubes", f"{__name__}:Cubes")
    rayloom.bake(loom_run, tmp_path, to="cubes", side=64)
    assert rayloom.info(tmp_path)["settings"] == {"samples": 256, "cutoff": 0.005, "side": 64}
    assert rayloom.evaluate(tmp_path, lpips=False).psnr > 18


def test_a_method_needs_neither_a_field_nor_rays(scene):
    class MeanPhoto(BaseMethod):
        def meet(self, capture, points=None):
            self.picture = torch.nn.Parameter(torch.zeros(16, 16, 4))

        def learning_rate(self, parameter, moment):
            return 0.1 * (1 - moment.progress)

    def backward(moment):
        (loss := (method.picture - photos[moment.step % len(photos)]).square().mean()).backward()
        return loss.item()

    method, photos = MeanPhoto(SPACES["object"], None), torch.tensor(np.array([v.pixels() / 255 for v in scene.train]))
    method.set_up(rayloom.Capture.of(scene, None))
    list(optimise(backward, Optimiser(method), method.rate_of, Budget(steps=120), Counters()))
    assert (method.picture - photos.mean(0)).abs().max() < 0.1


@pytest.mark.parametrize(("budget", "slowed"), [({"seconds": 0.05}, True), ({"steps": 1}, False)])
def test_a_slow_field_gets_a_smaller_batch_unless_the_budget_is_in_steps(budget, slowed, scene, tmp_path, monkeypatch):
    clock = [0.0]

    class Slow(rayloom.Method):
        def meet(self, capture, points=None):
            self.colour = torch.nn.Parameter(torch.zeros(3))

        def field(self, points, directions):
            clock[0] += 1e-5 * len(points)
            return torch.ones(len(points)), self.colour.sigmoid().expand_as(points)

    monkeypatch.setattr("rayloom.training.batch_size.working_seconds", lambda: clock[0])
    run = rayloom.train(scene, tmp_path, method=Slow, samples=16, cells=512, head_start=False, **budget)
    assert run.record.settings["batch"] == (1024 if slowed else rayloom.Method.Settings.batch)
