"""Bringing poses that may be far off to within a few pixels, before a run begins.

A scene's bounds, its carving and its head start all come from the poses, and are wrong when those are. So a small
`hash` field in generous bounds learns the poses first, and is thrown away. If they moved far, a new field takes
another *pass*, since the last one has overfitted the cameras that are still wrong.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rayloom.base.progress import log, progress_bar
from rayloom.devices.choice import current_device
from rayloom.devices.seeding import seeded
from rayloom.geometry.alignment import aligning, differences
from rayloom.geometry.cameras import Camera
from rayloom.geometry.rigs import Rig
from rayloom.geometry.space import Kind, Space
from rayloom.methods.corrections.poses import even_mixers, placed
from rayloom.methods.hash.defaults import modest_defaults
from rayloom.methods.hash.method import Hash
from rayloom.rendering.model import Capture
from rayloom.scenes.framing import Framing, frame_scene
from rayloom.scenes.photos import Photos
from rayloom.scenes.scene import Scene
from rayloom.training.budget import Budget, Counters
from rayloom.training.head_start import give_head_start
from rayloom.training.loop import Trainer
from rayloom.training.ray_sampler_gpu import sampler_for

# The settings for poses that may be far off.
FAR_OFF: dict[str, Any] = {"pose_rate": 2e-3, "pose_every": 1, "pose_wait": 0.25, "coarse_to_fine": 0.5}
# Outlines constrain a young field's depths, so an object's cameras can move sooner and faster.
_BOLDER: dict[str, Any] = {"pose_rate": 4e-3, "pose_wait": 0.08, "coarse_to_fine": 0.6}

_COARSEST, _FINEST = 8, 160  # The small field's cells across a photo.
_FAR = 14  # A picture that has shifted by more of the finest cells calls for another pass.
_SECONDS_FOR_A_PASS, _MOST_PASSES = 20, 4


def rough_poses(
    scene: Scene, photos: Photos, kind: Kind | None, seconds: float, seed: int
) -> tuple[list[Camera], float]:
    """The cameras of `photos` with better poses, in the same frame, and the time that training took for it.

    `seconds` is the whole run's budget on two cores, of which a pass takes about a tenth.
    """
    framing, given = frame_scene(scene, photos, kind, roughly=True), list(photos.cameras)
    budget, cameras, spent = Budget(steps=round(min(max(200, 65 * math.sqrt(seconds)), 2000))), given, 0.0
    for number in range(min(1 + int(seconds / _SECONDS_FOR_A_PASS), _MOST_PASSES)):
        before = cameras
        cameras, taken = _one_pass(scene, replace(photos, cameras=before), framing, budget, seed + number)
        spent += taken
        if _shifts(before, cameras, framing.space).max() < _FAR:
            break
    given_from_learnt = aligning(cameras, given)
    cameras = [camera.moved(given_from_learnt) for camera in cameras]
    shifts = _shifts(given, cameras, framing.space)
    # If most moved by less than the small field can see, they were right, and are more exact than it is.
    kept = shifts < max(1, 4 * np.median(shifts)) * (np.median(shifts) < 1 and not Rig.of(given).is_unposed)
    turned = differences(given, cameras)[0][~kept]
    found = f"moved {len(turned)} of {len(given)} cameras, by up to {turned.max(initial=0):.1f} degrees"
    log.info("The search for rough poses %s.", found if len(turned) else "found no camera to be far off")
    return [old if keep else new for old, new, keep in zip(given, cameras, kept, strict=True)], spent


def _one_pass(scene: Scene, photos: Photos, framing: Framing, budget: Budget, seed: int) -> tuple[list[Camera], float]:
    space, counters = framing.space, Counters()
    settings = modest_defaults(space, 30) | _small(space, photos) | FAR_OFF | (_BOLDER if framing.outlines else {})
    with seeded(seed):
        method = Hash(space, Hash.Settings(**settings))
        method.set_up(Capture.of(scene, None).refined(photos.cameras))
        if current_device() != method.device:
            method.to(current_device())
        if framing.points is not None:
            counters.seconds = give_head_start(method, framing.points)
    trainer = Trainer(method, sampler_for(method, photos, framing.backdrop), seed, counters)
    with progress_bar("Finding rough poses") as report:
        for step in trainer.run(budget):
            report(step.progress)
    poses: Any = method.photo_corrections["poses"]
    return poses.applied_to(photos.cameras), counters.seconds


def _small(space: Space, photos: Photos) -> dict[str, Any]:
    side = np.median([max(camera.width, camera.height) for camera in photos.cameras])
    views = float(np.clip(1 / (side * space.pixel_size), 1, 4))  # So many photos would span the grid.
    cells = {"coarsest": round(_COARSEST * views), "finest": round(min(_FINEST, max(side, 32)) * views)}
    marching = {"samples": round(96 * views**0.5), "cells": round((48 * views**0.5) ** 3), "batch": 2**15}
    return cells | marching | {"levels": 6, "table_bits": 15, "width": 16, "shader_width": 8, "refine_poses": True}


def _shifts(cameras: list[Camera], others: list[Camera], space: Space) -> np.ndarray:
    """About how far each picture shifts from one pose to the other, in the finest cells."""
    motions = placed(others, space) @ placed(cameras, space).inverse()
    twists = torch.cat([(motions - motions.mT)[:, [2, 0, 1], [1, 2, 0]] / 2, motions[:, :3, 3]], 1)
    radians = torch.linalg.solve(even_mixers(cameras, space), twists).norm(dim=1).numpy()
    return radians * _FINEST * [camera.fx / max(camera.width, camera.height) for camera in cameras]
