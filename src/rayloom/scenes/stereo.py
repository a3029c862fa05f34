"""Rough points on a scene's surfaces from its photos and poses, for layouts that bring no sparse points."""

from itertools import pairwise

import numpy as np
from PIL import Image

from rayloom.base.progress import log
from rayloom.base.threads import in_parallel
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.rigs import Rig
from rayloom.geometry.space import similarity
from rayloom.kernels.pixels import rays_through
from rayloom.scenes.kernels import correlate
from rayloom.scenes.photos import Photos

_VIEWS, _PATCHES, _LAYERS, _THUMBNAIL = 24, 128, 160, 256
_OFFSETS = np.mgrid[-4:5:2, -4:5:2].reshape(2, -1).T
_LEAST_CORRELATION = 0.85
_BASELINES, _FARTHEST = (0.15, 0.04, 0.01), 28  # In radii of the whole capture.


def find_points(photos: Photos) -> np.ndarray:
    """(n, 3) in the world, spread over the pictures. A few in a hundred are wrong, so use them through quantiles."""
    rig = Rig.of(photos.cameras)
    views = np.unique(np.linspace(0, len(photos) - 1, _VIEWS).round().astype(int))

    def search(baseline: float) -> np.ndarray:
        return np.concatenate(in_parallel(lambda view: _points_of(photos, rig, view, baseline), views))

    found = search(_BASELINES[0] * rig.radius)
    if len(found) and np.median(found[:, 3]) > _FARTHEST * rig.radius:
        log.warning(
            "The photos show almost no parallax, so depth will be poor. Was the camera only turned on the spot?"
        )
    for longer, shorter in pairwise(share * rig.radius for share in _BASELINES):
        closer = search(shorter)
        closer = closer[closer[:, 3] < 2.5 * longer]  # In a long capture, too near for the longer baseline to match.
        if len(closer) > 0.15 * len(found):  # So few are likely to be false matches.
            found = np.concatenate([found, closer])
    return found[:, :3]


def _points_of(photos: Photos, rig: Rig, view: int, shortest: float) -> np.ndarray:
    """(n, 4): points matched in the two nearest photos beyond the `shortest` baseline, and their distances."""
    camera, grey = _thumbnail(photos, view)
    baselines = np.linalg.norm(rig.positions - camera.position, axis=1)
    fitting = np.flatnonzero((baselines > shortest) & (rig.forward @ camera.forward > 0.7))
    others = fitting[np.argsort(baselines[fitting])[:2]]
    if not len(others) or min(grey.shape) <= 2 * _OFFSETS.max():
        return np.zeros((0, 4))
    local_from_world = similarity(1 / baselines[others].max(), camera.position)
    patches, rays = _patches(camera.moved(local_from_world), grey, np.random.default_rng(view))
    distances = 1 / np.linspace(0.005, 0.8, _LAYERS, dtype=np.float32)  # In baselines, evenly in disparity.
    scores = np.empty((len(others), len(patches), _LAYERS), np.float32)
    for other, score in zip(others, scores, strict=True):
        partner, picture = _thumbnail(photos, other)
        correlate(pack_lenses([partner.moved(local_from_world)]), picture, patches, rays, distances, score)
    agreed = scores.min(0)
    best, top = agreed.argmax(1), agreed.max(1)
    rival = np.where(abs(np.arange(_LAYERS) - best[:, None]) > 5, agreed, -1).max(1)
    sure = (top > _LEAST_CORRELATION) & (top > rival + 0.1)
    far = distances[best, None].astype(float) * baselines[others].max()
    return np.hstack([camera.position + rays[:, len(_OFFSETS) // 2] * far, far])[sure]


def _thumbnail(photos: Photos, view: int) -> tuple[Camera, np.ndarray]:
    camera = photos.cameras[view]
    small = camera.downscaled(max(1, max(camera.width, camera.height) / _THUMBNAIL))
    green = Image.fromarray(np.ascontiguousarray(photos.image(view)[..., 1]))
    return small, np.asarray(green.resize((small.width, small.height), Image.Resampling.BILINEAR), np.float32)


def _patches(camera: Camera, grey: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Normalised patches (n, k) at random places that have some texture, and their rays (n, k, 3)."""
    margin = _OFFSETS.max()
    spots = rng.integers(margin, (camera.width - margin, camera.height - margin), (3 * _PATCHES, 1, 2)) + _OFFSETS
    values = grey[spots[..., 1], spots[..., 0]]
    values -= values.mean(1, keepdims=True)
    textured = np.flatnonzero(values.std(1) > 3)[:_PATCHES]
    centres = (spots[textured] + 0.5).reshape(-1, 2).astype(np.float32)
    rays = np.empty((len(centres), 3), np.float32)
    rays_through(pack_lenses([camera]), np.zeros(len(rays), np.int64), centres, rays)
    patches = values[textured] / np.linalg.norm(values[textured], axis=1, keepdims=True)
    return patches, rays.reshape(-1, len(_OFFSETS), 3)
