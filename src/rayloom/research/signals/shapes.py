"""Meshes as tasks: points that are labelled inside or outside, and the way back to a surface."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.threads import in_parallel
from rayloom.research.signals.arrays import check_room
from rayloom.research.signals.kernels.solids import add_crossings
from rayloom.research.signals.tasks import Occupancy, grid_points

POINTS = 2**19
_CELLS = 96  # Along the longest side of the grid on which a fit is compared with its mesh.
_MARGIN = 0.05
_SPREADS = (0.004, 0.015, 0.06)  # Of the points about the surface. A further quarter fill the box evenly.
MESH_SUFFIXES = (".obj", ".ply", ".stl", ".off", ".glb", ".gltf")


def read_shape(source: Any, *, points: int = POINTS) -> Occupancy:
    """`source` is a mesh's file, or anything with `vertices` and triangular `faces`."""
    if points < 256:
        raise RayloomError(f"`points=` must be 256 or more, not {points}.")
    check_room("`points=`", [points], "Ask for fewer.", each=400)
    name, mesh = read_mesh(source)
    low, high = mesh.bounds
    length = float((high - low).max()) * (1 + 2 * _MARGIN)
    shape = tuple(min(_CELLS, math.ceil(_CELLS * (side / length + 2 * _MARGIN))) for side in high - low)
    extent = np.array(shape) / _CELLS
    origin = (low + high - length * extent) / 2
    triangles, rng = (np.asarray(mesh.triangles) - origin) / length, np.random.default_rng(0)
    near = _on_surface(triangles, mesh.area_faces, points * 3 // 4, rng)
    near += rng.choice(_SPREADS, (len(near), 1)) * rng.standard_normal(near.shape)
    far = rng.uniform(-_MARGIN, extent + _MARGIN, (points - len(near), 3))  # Clipped, some guard the box's faces.
    places = np.concatenate([near, far]).clip(0, extent)
    asked = np.concatenate([places, grid_points(shape).numpy()])
    votes = inside_votes(triangles, asked, mesh.is_winding_consistent)
    inside, doubtful = votes >= 2, votes % 3 > 0
    if doubtful.sum() >= inside.sum():
        raise RayloomError(f"{name} is an open surface, with no clear inside. Close its holes first.")
    if doubtful.sum() > 0.01 * inside.sum():
        log.warning("%s has holes. A point counts as inside if it is so along two of the three axes.", name)
    labels = torch.from_numpy(inside).float()[:, None]
    return Occupancy(
        shape=shape,
        points=torch.from_numpy(places).float(),
        measurements=labels[:points],
        truth=labels[points:].view(*shape, 1),
        origin=tuple(origin.tolist()),
        length=length,
    )


def surface_file(logits: np.ndarray, origin: np.ndarray, sides: np.ndarray, suffix: str) -> bytes:
    """The closed surface on which a grid of logits is 0, over the box of these `sides`, as a mesh file."""
    import trimesh  # Slow to import.
    from skimage.measure import marching_cubes

    if logits.max() <= 0:
        raise RayloomError("The fit has nothing inside it. Fit for more `steps=`, or sample it at a larger `size=`.")
    vertices, faces, *_ = marching_cubes(np.pad(logits, 1, constant_values=-1e3), 0, gradient_direction="ascent")
    vertices = origin + (vertices.astype(float) - 0.5) * sides / logits.shape
    content = trimesh.Trimesh(vertices, faces, process=False).export(file_type=suffix[1:])
    return content.encode() if isinstance(content, str) else bytes(content)


def read_mesh(source: Any) -> tuple[str, Any]:
    import trimesh  # Slow to import.

    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path and not (path.is_file() and path.suffix.lower() in MESH_SUFFIXES):
        fault = "is not a mesh" if path.exists() else "does not exist"
        raise RayloomError(f"{path} {fault}. Name a file that ends in {', '.join(MESH_SUFFIXES)}.")
    name = str(path or "The mesh")
    try:
        loaded = trimesh.load_mesh(path, process=False, skip_materials=True) if path else source
        vertices, faces = np.asarray(loaded.vertices, float), np.asarray(loaded.faces)
        corners = vertices[faces].reshape(len(faces), 3, 3)
    except Exception as error:  # Each of trimesh's readers fails in its own way.
        raise RayloomError(f"Cannot read {name} as a mesh: {error!r:.80}. Export it again.") from error
    if not (len(faces) and np.isfinite(corners).all() and np.ptp(corners, axis=1).any()):
        raise RayloomError(f"{name} has no faces, or coordinates that are not finite. Give a closed triangle mesh.")
    unique, indices = np.unique(vertices, axis=0, return_inverse=True)  # Files split vertices at texture seams.
    return name, trimesh.Trimesh(unique, indices.ravel()[faces], process=False)


def _on_surface(triangles: np.ndarray, areas: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    faces = np.searchsorted(reach := areas.cumsum(), np.arange(count) / count * reach[-1])
    return np.einsum("nc,nci->ni", rng.dirichlet(np.ones(3), count), triangles[faces])


def inside_votes(triangles: np.ndarray, points: np.ndarray, oriented: bool) -> np.ndarray:
    """Along how many axes each point of the unit cube is inside. Parts may overlap if their faces are `oriented`."""
    side = math.isqrt(len(points) // 8)

    def columns(places: np.ndarray) -> np.ndarray:
        return (places[..., :2] * side).astype(int).clip(0, side - 1)

    def vote(axis: int) -> np.ndarray:
        corners, places = np.roll(triangles, axis, -1), np.roll(points, axis, -1)
        order = np.argsort(cells := columns(places) @ [side, 1])
        starts = np.searchsorted(cells[order], np.arange(side**2 + 1))
        boxes, windings = columns(np.stack([corners.min(1), corners.max(1)], 1)), np.zeros(len(points), np.int32)
        add_crossings(corners, boxes, places[order], starts, side, windings)
        windings[order] = windings.copy()
        return windings != 0 if oriented else windings % 2 == 1

    return np.sum(in_parallel(vote, range(3)), 0)
