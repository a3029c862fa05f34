"""Rasterising for rays. Those from one point are taken for scattered pixels of a camera that is made to fit them.

So whatever works on a model's rays, such as cropping, combining and meshing, works on Gaussians too.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from rayloom.geometry.cameras import Camera
from rayloom.geometry.rigs import frame_along
from rayloom.rendering.rays import Rays, Rendered

Draw = Callable[[Camera, np.ndarray], np.ndarray]  # As `Rasteriser.draw_rays`, for this camera.

_WIDEST = 1 / 3**0.5  # The cosine at a cube's corner.
_NARROWEST = 1e-3  # As a share of the other side, so that rays in a line still span a picture.
_FACES = [frame_along(axis) for axis in np.vstack([np.eye(3), -np.eye(3)])]


def rasterised_rays(rays: Rays, draw: Draw) -> Rendered:
    origins, directions = rays.origins.numpy(), rays.directions.numpy()
    windows = np.full((len(origins), 2), (0, np.inf), np.float32) if rays.windows is None else rays.windows.numpy()
    results = np.zeros((len(origins), 5), np.float32)
    for bundle in _groups(origins, np.flatnonzero(windows[:, 0] < windows[:, 1])):
        for axes, own in _faces(directions, bundle):
            results[own] = _drawn(draw, origins[own[0]], axes, directions[own], windows[own])
    return Rendered(*map(torch.from_numpy, (results[:, :3].copy(), results[:, 3].copy(), results[:, 4].copy())))


def _groups(origins: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    if (origins == origins[:1]).all():
        return [numbers] if len(numbers) else []
    labels = np.unique(origins[numbers], axis=0, return_inverse=True)[1]
    return np.split(numbers[labels.argsort()], np.bincount(labels).cumsum())[:-1]


def _faces(directions: np.ndarray, bundle: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A camera's axes and its rays: one for all if they are close together, or else the faces of a cube."""
    own = directions[bundle]
    middle = own[:: 1 + len(own) // 256].mean(0, dtype=float)
    if (own @ middle.astype(np.float32)).min() > _WIDEST * np.linalg.norm(middle):
        yield frame_along(middle), bundle
    else:
        faces = np.hstack([own, -own]).argmax(1)
        yield from ((_FACES[face], bundle[faces == face]) for face in np.unique(faces))


def _drawn(draw: Draw, origin: np.ndarray, axes: np.ndarray, directions: np.ndarray, windows: np.ndarray) -> np.ndarray:
    local = axes.astype(np.float32) @ directions.T
    places, cosines = local[:2] / local[2], local[2]
    low, sides = places.min(1), np.ptp(places, axis=1)
    focal = float(np.sqrt(len(cosines) / np.maximum(sides, _NARROWEST * max(sides.max(), 1)).prod()))  # A ray a pixel.
    (width, height), (cx, cy) = np.ceil(focal * sides) + 2, 1 - focal * low
    camera = Camera(np.column_stack([axes.T, origin]), width, height, focal, focal, cx, cy)
    with np.errstate(divide="ignore"):
        rays = np.vstack([focal * places[0] + cx, focal * places[1] + cy, 1 / (windows.T.clip(0) * cosines)])
    results = draw(camera, np.ascontiguousarray(rays, np.float32))
    results[:, 4] *= cosines  # From depth to distance.
    return results
