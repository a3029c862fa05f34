"""The positions in a PLY point cloud."""

from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rayloom.base.errors import RayloomError
from rayloom.base.files import write_atomically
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


def write_points(path: Path, points: np.ndarray) -> None:
    """In doubles, since geo-referenced points are millions of units out."""
    properties = "".join(f"property double {axis}\n" for axis in "xyz")
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    write_atomically(path, header.encode() + points.astype("<f8").tobytes())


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
