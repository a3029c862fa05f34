"""Compiling kernels ahead of their use. Numba takes one core in a process, so children fill its cache on the disk."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from rayloom.base.errors import RayloomError
from rayloom.base.jit import missing_from_cache
from rayloom.base.processes import started_in_child
from rayloom.base.threads import thread_count
from rayloom.devices.computing import announce_compiling, computing
from rayloom.geometry.space import Space
from rayloom.methods.hash.kernels.rays import learn_rays
from rayloom.methods.hash.method import Hash
from rayloom.methods.splats.gaussians import new_table
from rayloom.methods.splats.kernels.learning import learn
from rayloom.methods.splats.method import Splats
from rayloom.rendering.frames import camera_rays, render_rgb
from rayloom.rendering.model import Capture
from rayloom.scenes.demo import demo_scene
from rayloom.scenes.photos import Photos
from rayloom.training.budget import Budget, Counters
from rayloom.training.sessions import Session
from rayloom.training.splats.loop import PhotoTrainer
from rayloom.training.starting import Plan

_BRIEFLY = Budget(steps=70)  # Enough for a refresh of the occupancy grid.


class Rehearsal(NamedTuple):
    """A tiny job that calls the same kernels as a real one."""

    act: Callable[[], None]
    kernel: Any  # One of them. If that is in the cache, the others are taken to be.


@contextmanager
def rehearsing(rehearsals: Iterable[Rehearsal]) -> Iterator[Callable[[], None]]:
    """Begin those that are needed, and yield a function that waits for them. They end with the block."""
    needed = [each for each in rehearsals if thread_count() > 1 and missing_from_cache(each.kernel)]
    with ExitStack() as children:
        targets = (f"{act.__module__}:{act.__name__}" for act, _ in needed)
        results = [children.enter_context(started_in_child(target, {})) for target in targets]

        def wait() -> None:
            while results:
                with suppress(RayloomError):  # What a child has left undone is compiled when it is called.
                    results.pop()()

        if needed:
            announce_compiling()
        yield wait


def _train_nerf() -> None:
    with computing("cpu", 1):
        scene = replace(demo_scene(32, 8, 0), points=np.random.default_rng(0).random((64, 3)))
        plan = Plan(Hash, {"batch": 1024, "table_bits": 12}, _BRIEFLY, kind="unbounded")
        session = Session.start(Path(), scene, Capture.of(scene, None), plan)
        session.train(None)
        render_rgb(session.run.method, scene.train[0].camera)


def _train_gaussians() -> None:
    with computing("cpu", 1):
        scene, (means, colours) = demo_scene(32, 2, 0), np.random.default_rng(0).random((2, 64, 3))
        method, camera = Splats(Space.around((-1, -1, 0), (1, 1, 2), 0.1), Splats.Settings()), scene.train[0].camera
        method.set_up(Capture.of(scene, None))
        method.take(new_table(means, np.full_like(means, 0.1), colours, 0.5, Rotation.identity(64)), camera.fx, 0.01)
        PhotoTrainer(method, Photos.load(scene.train), None, 0, Counters()).finish(_BRIEFLY, "Rehearsing")
        method.render_rgb(camera)
        method.render_camera(camera)
        method.render_rays(camera_rays(camera, method.space.field_from_world))


NERF, GAUSSIANS = Rehearsal(_train_nerf, learn_rays), Rehearsal(_train_gaussians, learn)
