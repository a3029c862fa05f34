"""Pseudo-views: a teacher's frames from between the cameras, which a field learns beside its photos."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from rayloom.geometry.cameras import Camera
from rayloom.geometry.space import Space, Triple
from rayloom.methods.steps import Batch, Moment
from rayloom.rendering.frames import render_frame
from rayloom.rendering.model import Renderer
from rayloom.rendering.rays import Rays
from rayloom.scenes.photos import Photos
from rayloom.training.ray_sampler import RaySampler

_VIEWS, _MOST_PIXELS = 24, 800_000  # More views teach no more.
_NEIGHBOURS, _LEAST_COSINE = 4, 0.5
_TOWARDS, _ASIDE = (0.25, 0.5), (-0.35, 0.35)  # A view's share of the way to one neighbour, and to another.


def camera_beside(cameras: Sequence[Camera], index: int, rng: np.random.Generator) -> Camera:
    """One of the cameras, moved part of the way to a neighbour. At the capture's rim it may stand a little outside."""
    camera = cameras[index]
    nearest = _neighbours(cameras, index)
    others = np.array([cameras[at].world_from_camera for at in np.resize(rng.permutation(nearest), 2)])
    shares, pose = np.array([rng.uniform(*_TOWARDS), rng.uniform(*_ASIDE)]), camera.world_from_camera.copy()
    turns = Rotation.from_matrix(others[:, :3, :3] @ pose[:3, :3].T).as_rotvec()
    pose[:3, :3] = Rotation.from_rotvec(shares @ turns).as_matrix() @ pose[:3, :3]
    pose[:3, 3] += shares @ (others[:, :3, 3] - camera.position)
    return camera.posed(pose).downscaled(max(1, math.sqrt(camera.width * camera.height / _MOST_PIXELS)))


def _neighbours(cameras: Sequence[Camera], index: int) -> np.ndarray:
    """The nearest that face the same way, if any do. The other faces of one panorama would give no parallax."""
    distances = np.linalg.norm(np.array([camera.position for camera in cameras]) - cameras[index].position, axis=1)
    is_alike = np.array([camera.forward for camera in cameras]) @ cameras[index].forward > _LEAST_COSINE
    order = np.argsort(distances, kind="stable")
    apart = order[distances[order] > 0]
    return next(some for some in (apart[is_alike[apart]], apart, order) if len(some))[:_NEIGHBOURS]


class PseudoViews:
    """Their cameras follow from those of the photos and the seed, so only the `pixels` need storing."""

    def __init__(self, cameras: Sequence[Camera], space: Space, backdrop: Triple | None, seed: int) -> None:
        rng = np.random.default_rng(seed)
        self._beside = np.arange(_VIEWS) * len(cameras) // _VIEWS
        self._views = Photos.blank([camera_beside(cameras, index, rng) for index in self._beside.tolist()])
        self._sampler, self._background = RaySampler(self._views, space, 0, backdrop), space.background
        self.pixels = self._views.album.pixels

    def render(self, teacher: Renderer) -> None:
        for index, camera in enumerate(self._views.cameras):
            rgba = render_frame(teacher, camera).rgba(self._background)
            self._views.image(index)[:] = rgba * (rgba[..., 3:] > 0)  # A colour without alpha could mean a mask.

    def added_to(self, batch: Batch, moment: Moment) -> Batch:
        """The batch, followed by as many rays of these views. Each counts as of the photo that its view is beside."""
        self._sampler.prepare(moment)
        tiles = np.sort(moment.rng.integers(len(self._views.masked), size=len(batch.targets), dtype=np.int32))
        own = self._sampler.draw_in(tiles, moment.rng).batch
        assert own.rays.photos is not None
        rays = own.rays._replace(photos=torch.from_numpy(self._beside[own.rays.photos.numpy()]))
        return Batch(Rays(*map(_joined, batch.rays, rays)), *map(_joined, batch[1:], own[1:]))


def _joined(first: torch.Tensor | None, second: torch.Tensor | None) -> Any:
    """By NumPy, which wakes no threads."""
    if first is None or second is None:
        return None
    return torch.from_numpy(np.concatenate([first.numpy(), second.numpy()]))
