"""PLY files: reading a point cloud's positions, and writing points or a mesh."""

from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.scenes.reading import about

_BYTE_ORDERS = {"binary_little_endian": "<", "binary_big_endian": ">"}
_CODES = ("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8")
_C_NAMES = ("char", "uchar", "short", "ushort", "int", "uint", "float", "double")
_TYPES = dict(zip(_C_NAMES, _CODES, strict=True)) | {np.dtype(code).name: code for code in (*_CODES, "i8", "u8")}


def read_points(path: Path) -> np.ndarray:
    """The finite vertices, as (n, 3) float64."""
    with about(path), path.open("rb") as file:
        try:
            points = _vertices(file)
        except (ValueError, TypeError, LookupError, OverflowError):
            raise RayloomError(
                "It is cut short, or is not a PLY file that starts with vertices of x, y and z. "
                "Export it again, or remove ply_file_path."
            ) from None
    return points[np.isfinite(points).all(1)]


def ply_bytes(
    positions: np.ndarray,
    normals: np.ndarray | None = None,
    colours: np.ndarray | None = None,
    faces: np.ndarray | None = None,
    *,
    doubles: bool = False,
) -> bytes:
    """A binary file. Positions need `doubles` if they may be geo-referenced, and so millions of units out."""
    groups = [
        (positions, "x y z", "double" if doubles else "float"),
        (normals, "nx ny nz", "float"),
        (colours, "red green blue", "uchar"),
    ]
    lines, columns = ["ply", "format binary_little_endian 1.0", f"element vertex {len(positions)}"], []
    for values, names, kind in groups:
        if values is not None:
            lines += [f"property {kind} {name}" for name in names.split()]
            columns.append(np.ascontiguousarray(values, f"<{_TYPES[kind]}").view("u1"))
    tables = [np.hstack(columns)]
    if faces is not None:
        lines += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
        tables.append(np.insert(np.ascontiguousarray(faces, "<i4").view("u1"), 0, 3, axis=1))
    return "\n".join([*lines, "end_header\n"]).encode() + b"".join(table.tobytes() for table in tables)


def _vertices(file: BinaryIO) -> np.ndarray:
    encoding, count, fields = _header(file)
    if encoding == "ascii":
        columns = [[name for name, _ in fields].index(axis) for axis in "xyz"]
        rows = islice(filter(None, map(bytes.split, file)), count)
        return np.fromiter((float(row[column]) for row in rows for column in columns), float).reshape(count, 3)
    vertices = np.frombuffer(file.read(), [(name, _BYTE_ORDERS[encoding] + kind) for name, kind in fields], count)
    with np.errstate(invalid="ignore"):  # Widening a signalling NaN warns.
        return np.column_stack([vertices[axis].astype(np.float64) for axis in "xyz"])


def _header(file: BinaryIO) -> tuple[str, int, list[tuple[str, str]]]:
    """The encoding, and the count and fields of the first element."""
    encoding = ""
    elements: list[tuple[int, list[tuple[str, str]]]] = []
    for line in file:
        match line.decode("ascii", errors="replace").split():
            case ["format", encoding, _]:
                pass
            case ["element", _, count]:
                elements.append((int(count), []))
            case ["property", kind, name]:
                elements[-1][1].append((name, _TYPES[kind]))
            case ["end_header"]:
                return encoding, *elements[0]
    raise ValueError("The header has no end.")
