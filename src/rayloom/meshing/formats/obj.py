"""Wavefront OBJ, with its material and its texture."""

import io
import re
from pathlib import Path

import numpy as np

from rayloom.base.store import SIGNATURE
from rayloom.meshing.mesh import Mesh
from rayloom.scenes.images import jpeg_bytes


def companions(path: Path) -> list[Path]:
    stem = re.sub(r"[\s#]", "_", path.stem)  # An OBJ has no way to quote a name.
    return [path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}.jpg")]


def write(path: Path, mesh: Mesh) -> None:
    material, picture = companions(path)
    picture.write_bytes(jpeg_bytes(mesh.texture, comment=SIGNATURE))
    lines = f"# {SIGNATURE}\nnewmtl capture\nKd 1 1 1\nKs 0 0 0\nillum 0\nmap_Kd {picture.name}\n"
    material.write_bytes(lines.encode())
    path.write_bytes(_obj(mesh, material.name))


def _obj(mesh: Mesh, material: str) -> bytes:
    _, uvs, copies = mesh.seams()
    places = max(0, 6 - int(np.log10(np.ptp(mesh.vertices, axis=0).max())))
    corners = np.stack([mesh.faces, copies, mesh.faces], 2).reshape(-1, 9) + 1
    content = io.BytesIO()
    content.write(f"mtllib {material}\nusemtl capture\n".encode())
    np.savetxt(content, mesh.vertices, "v" + f" %.{places}f" * 3)
    np.savetxt(content, uvs * (1, -1) + (0, 1), "vt %.6f %.6f")  # From the bottom left.
    np.savetxt(content, mesh.normals, "vn %.4f %.4f %.4f")
    np.savetxt(content, corners, "f" + " %d/%d/%d" * 3)
    return content.getvalue()
