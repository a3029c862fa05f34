"""What ShaRF's scaffolds are taught: the share of each voxel that an instance's mesh fills, or else its visual hull."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from rayloom.base.errors import RayloomError
from rayloom.base.progress import log
from rayloom.base.threads import in_parallel
from rayloom.geometry.space import Space, transformed
from rayloom.research.priors.latent.conditional import Conditional
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.signals.shapes import MESH_SUFFIXES, inside_votes, read_mesh
from rayloom.scenes.folders import files_in

_NAMES = ("mesh", "model", "model_normalized")  # The last two are ShapeNet's.
_EIGHTHS = (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5) / 2  # Their middles, from a voxel's own.
_LEAST_WITHIN = 0.9  # The share of a mesh's surface that must lie inside the silhouettes.
_LEAST_FILLED = 0.1  # The share of the hull that it must fill.


def scaffolds_of(instances: Sequence[Posed], folders: Sequence[Path | None], model: Conditional) -> list[np.ndarray]:
    """(z, y, x) in levels of 255 for each instance. A mesh that cannot be used gives way to the silhouettes."""
    points, space, faults = model.points(model.voxels), model.field.space, []
    meshes = [mesh_in(folder) if space.kind == "object" else None for folder in folders]

    def scaffold(number: int) -> np.ndarray:
        instance, mesh = instances[number], meshes[number]
        filled = instance.hull(points).reshape(model.voxels)
        try:
            filled = filled_by(mesh, filled, space, model.resolution) if mesh else filled
        except RayloomError as fault:
            faults.append(str(fault))
        return np.rint(255 * filled).astype(np.uint8)

    scaffolds = in_parallel(scaffold, range(len(instances)))
    if faults:
        log.warning("%d meshes cannot be used. %s", len(faults), min(faults))
    used = sum(mesh is not None for mesh in meshes) - len(faults)
    if space.kind == "object":
        log.info("Scaffolds are learnt from %d meshes, and %d instances' silhouettes.", used, len(instances) - used)
    else:
        log.warning("These photos show no outlines, so scaffolds learn no shape, and use no mesh. Cut the objects out.")
    return scaffolds


def mesh_in(folder: Path | None) -> Path | None:
    """A mesh in an instance's folder or its models/: one of the usual names, or else the only one but a point cloud."""
    places = [place for place in ([folder, folder / "models"] if folder else []) if place.is_dir()]
    files = [file for place in places for file in files_in(place, MESH_SUFFIXES)]
    named = [file for file in files if file.stem.lower() in _NAMES]
    others = [file for file in files if file.suffix.lower() != ".ply"]
    return named[0] if named else others[0] if len(others) == 1 else None


def filled_by(path: Path, hull: np.ndarray, space: Space, resolution: float) -> np.ndarray:
    """Like `hull` (z, y, x), whose voxels are 1 / `resolution` apart in an object's box. The two must agree."""
    mesh, near = read_mesh(path)[1], ndimage.maximum_filter(hull, 3) > 0
    triangles = transformed(space.field_from_world, mesh.triangles)
    places = np.rint(triangles.mean(1) * resolution).T[::-1]
    if np.average(ndimage.map_coordinates(near, places, order=0), weights=mesh.area_faces) < _LEAST_WITHIN:
        raise RayloomError(
            f"{path} does not lie where the photos show the object. Give it the cameras' frame and unit."
        )
    points = (np.argwhere(near)[:, None, ::-1] + _EIGHTHS) / resolution
    filled = np.zeros_like(hull)
    filled[near] = (
        (inside_votes(triangles, points.reshape(-1, 3), mesh.is_winding_consistent) >= 2).reshape(-1, 8).mean(1)
    )
    if filled.sum() < _LEAST_FILLED * hull.sum():
        raise RayloomError(f"{path} encloses almost nothing. Close its holes, and give it the cameras' frame and unit.")
    return filled
