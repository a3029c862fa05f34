"""PLY, with a colour at each vertex, or with points alone."""

from pathlib import Path

from rayloom.meshing.mesh import Mesh
from rayloom.scenes.ply import ply_bytes


def write(path: Path, mesh: Mesh) -> None:
    path.write_bytes(ply_bytes(*mesh.coloured_vertices(), mesh.faces, doubles=mesh.is_far_out))


def write_points(path: Path, mesh: Mesh, count: int) -> None:
    path.write_bytes(ply_bytes(*mesh.scattered(count), doubles=mesh.is_far_out))
