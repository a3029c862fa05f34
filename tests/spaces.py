"""A space of each kind, and rays that cross it."""

import numpy as np
import torch

from rayloom.geometry.cameras import unit
from rayloom.geometry.space import Space
from rayloom.rendering.rays import Rays

SPACES = {
    "object": Space("object", np.eye(4), (1, 0.8, 0.6), 0.01),
    "forward": Space("forward", np.eye(4), (1, 0.8, 0.4), 0.01, apex=(0.45, 0.4, -0.7)),
    "unbounded": Space("unbounded", np.eye(4), (1, 0.9, 0.8), 0.01, near=0.03, shell=0.25),
}


def as_rays(origins, directions, offsets=0.5):
    origins, directions = np.broadcast_arrays(np.atleast_2d(origins), unit(np.atleast_2d(directions).astype(float)))
    parts = origins, directions, np.broadcast_to(offsets, len(origins))
    return Rays(*(torch.tensor(np.array(part), dtype=torch.float32) for part in parts))


def random_rays(space, count, seed=0):
    rng = np.random.default_rng(seed)
    if space.kind == "forward":
        origins = space.apex + rng.normal(0, 0.1, (count, 3))
    else:
        origins = 0.4 + rng.normal(0, 0.6, (count, 3))  # Inside and outside, in every region.
    return as_rays(origins, rng.uniform(-0.1, 1, (count, 3)) - origins, rng.random(count))
