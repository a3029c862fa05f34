"""Mesh files: a module for each suffix, with `write(path, mesh)`, and `companions(path)` if it writes further files.

They are written here because mesh libraries round a far-off scene's positions to float32.
"""

import pkgutil
from importlib import import_module
from pathlib import Path
from types import ModuleType

from rayloom.base.errors import RayloomError
from rayloom.meshing.mesh import Mesh


def files_for(path: Path) -> list[Path]:
    """All that `write_mesh` writes."""
    writer = _format_of(path)
    return [path, *(writer.companions(path) if hasattr(writer, "companions") else [])]


def write_mesh(path: Path, mesh: Mesh) -> None:
    _format_of(path).write(path, mesh)


def _format_of(path: Path) -> ModuleType:
    *others, last = suffixes = sorted(f".{module.name}" for module in pkgutil.iter_modules(__path__))
    if path.suffix.lower() not in suffixes:
        raise RayloomError(f"Cannot write a mesh to {path}. End its name with {', '.join(others)} or {last}.")
    return import_module(path.suffix.lower(), __name__)
