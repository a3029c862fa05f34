"""Mesh files. They are written here because mesh libraries round a far-off scene's positions to float32."""

import io
import json
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from rayloom.base.errors import RayloomError
from rayloom.base.store import SIGNATURE
from rayloom.meshing.mesh import Mesh
from rayloom.scenes.images import jpeg_bytes
from rayloom.scenes.ply import ply_bytes

# glTF borrows these numbers from OpenGL.
_FLOAT, _UNSIGNED_INT, _VERTICES, _INDICES, _LINEAR, _CLAMP = 5126, 5125, 34962, 34963, 9729, 33071
_UNLIT = "KHR_materials_unlit"


def files_for(path: Path) -> list[Path]:
    """All that `write_mesh` writes."""
    match path.suffix.lower():
        case ".glb" | ".ply":
            return [path]
        case ".obj":
            stem = re.sub(r"[\s#]", "_", path.stem)  # An OBJ has no way to quote a name.
            return [path, path.with_name(f"{stem}.mtl"), path.with_name(f"{stem}.jpg")]
    raise RayloomError(f"Cannot write a mesh to {path}. End its name with .glb, .ply or .obj.")


def write_mesh(path: Path, mesh: Mesh) -> None:
    match path.suffix.lower(), files_for(path):
        case ".glb", _:
            path.write_bytes(_glb(mesh))
        case ".ply", _:
            path.write_bytes(ply_bytes(*mesh.coloured_vertices(), mesh.faces, doubles=mesh.is_far_out))
        case _, [_, material, picture]:
            picture.write_bytes(jpeg_bytes(mesh.texture, comment=SIGNATURE))
            lines = f"# {SIGNATURE}\nnewmtl capture\nKd 1 1 1\nKs 0 0 0\nillum 0\nmap_Kd {picture.name}\n"
            material.write_bytes(lines.encode())
            path.write_bytes(_obj(mesh, material.name))


def write_points(path: Path, mesh: Mesh, count: int) -> None:
    path.write_bytes(ply_bytes(*mesh.scattered(count), doubles=mesh.is_far_out))


def _gltf_from_world(up: np.ndarray) -> np.ndarray:
    """The least turn that makes `up` +Y. From upside down, it is the one about X."""
    return (
        np.diag([1.0, -1, -1]) if up[1] < -1 + 1e-9 else Rotation.align_vectors([0, 1, 0], up)[0].as_matrix().round(15)
    )


def _glb(mesh: Mesh) -> bytes:
    turn, (originals, uvs, faces) = _gltf_from_world(mesh.up), mesh.seams()
    positions, normals = (part[originals] @ turn.T for part in (mesh.vertices, mesh.normals))
    offset = positions.mean(0) * mesh.is_far_out
    attributes = [part.astype("<f4") for part in (positions - offset, normals, uvs)]
    chunks = [*(part.tobytes() for part in attributes), faces.astype("<u4").tobytes(), jpeg_bytes(mesh.texture)]
    starts = np.cumsum([0, *map(len, chunks)]).tolist()
    views = [{"buffer": 0, "byteOffset": starts[i], "byteLength": len(chunk)} for i, chunk in enumerate(chunks)]
    for view, target in zip(views, [_VERTICES] * 3 + [_INDICES], strict=False):
        view["target"] = target
    accessors: list[dict[str, Any]] = [
        {"bufferView": i, "componentType": _FLOAT, "count": len(part), "type": f"VEC{part.shape[1]}"}
        for i, part in enumerate(attributes)
    ]
    accessors[0] |= {"min": attributes[0].min(0).tolist(), "max": attributes[0].max(0).tolist()}
    accessors.append({"bufferView": 3, "componentType": _UNSIGNED_INT, "count": faces.size, "type": "SCALAR"})
    surface = {"baseColorTexture": {"index": 0}, "metallicFactor": 0}
    primitive = {"attributes": {"POSITION": 0, "NORMAL": 1, "TEXCOORD_0": 2}, "indices": 3, "material": 0}
    document = {
        "asset": {"version": "2.0", "generator": "Rayloom"},
        "extensionsUsed": [_UNLIT],
        "scene": 0,
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "translation": offset.tolist(), "extras": {"gltf_from_world": turn.tolist()}}],
        "meshes": [{"primitives": [primitive]}],
        "materials": [{"pbrMetallicRoughness": surface, "doubleSided": True, "extensions": {_UNLIT: {}}}],
        "textures": [{"sampler": 0, "source": 0}],
        "samplers": [{"magFilter": _LINEAR, "minFilter": _LINEAR, "wrapS": _CLAMP, "wrapT": _CLAMP}],  # Mipmaps bleed.
        "images": [{"bufferView": 4, "mimeType": "image/jpeg"}],
        "accessors": accessors,
        "bufferViews": views,
        "buffers": [{"byteLength": starts[-1]}],
    }
    body = _chunk(b"JSON", json.dumps(document).encode(), b" ") + _chunk(b"BIN\0", b"".join(chunks), b"\0")
    return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body


def _chunk(kind: bytes, content: bytes, padding: bytes) -> bytes:
    content += padding * (-len(content) % 4)
    return struct.pack("<I4s", len(content), kind) + content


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
