"""From a method's name to its class, and from flags to its settings."""

import dataclasses
import importlib.util
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import TypeAdapter

from rayloom.base.errors import RayloomError, explained
from rayloom.base.settings import Setting, list_settings
from rayloom.fields.base import Preset, RadianceField, SceneModule
from rayloom.methods.base import BaseMethod

BUILT_IN = {
    "hash": "rayloom.methods.hash.method:Hash",
    "nerf": "rayloom.methods.nerf.method:Nerf",
    "nsvf": "rayloom.methods.nsvf.method:Nsvf",
    "deform": "rayloom.methods.deform:Deform",
    "splats": "rayloom.methods.splats.method:Splats",
}


def find_method(method: str | type[BaseMethod]) -> type[BaseMethod]:
    """A built-in name, a class, `module:Name` (imported also from the working folder) or `path/file.py:Name`."""
    found = _imported(BUILT_IN.get(method, method)) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, BaseMethod)):
        raise RayloomError(f"{method} is not a subclass of rayloom.Method.")
    if "__dataclass_fields__" not in vars(found.Settings):  # Else its own fields would be ignored without a word.
        raise RayloomError(f"The Settings of {name_of(found)} must be decorated with @dataclass(frozen=True).")
    return found


def settings_of(method: str | type[BaseMethod]) -> list[Setting]:
    """The name, type, default and meaning of each setting of a method, which is named as for `train`."""
    return list_settings(find_method(method).Settings)


def find_preset(method: type[SceneModule], name: str | None) -> Preset:
    if name is not None and name not in method.presets:
        advice = f"It has: {', '.join(method.presets)}." if method.presets else "It has none; try `method='nerf'`."
        raise RayloomError(f"The method {name_of(method)} has no preset {name!r}. {advice}")
    return method.presets[name] if name else lambda space: {}


def name_of(method: type[SceneModule]) -> str:
    path = f"{method.__module__}:{method.__qualname__}"
    return next((name for name, known in BUILT_IN.items() if known == path), path)


def checked_settings(
    method: type[SceneModule], values: Mapping[str, Any], subject: object = "", remedy: str = ""
) -> Any:
    """The method's `Settings`, with `values` converted to their fields' types and checked against their limits."""
    names = [field.name for field in dataclasses.fields(method.Settings)]
    if unknown := sorted(set(values) - set(names)):
        advice = remedy or f"It has: {', '.join(names)}."
        raise RayloomError(f"{subject or name_of(method)} has no setting {unknown[0]!r}. {advice}")
    with explained(subject or f"Settings of {name_of(method)}", remedy):
        return TypeAdapter(method.Settings).validate_python(dict(values))


def check_fields_shapes(method: RadianceField) -> None:
    """A wrong shape would broadcast, and fill the memory long before it raised an error."""
    if type(method).field is not RadianceField.field:
        with torch.no_grad():
            density, values = method.field(torch.full((5, 3), 0.01), torch.eye(3)[[0, 1, 2, 0, 1]])
        if density.shape != (5,) or values.shape[:-1] != (5,):
            shapes = f"{tuple(density.shape)} and {tuple(values.shape)}"
            raise RayloomError(
                f"For 5 points, `field` of {name_of(type(method))} must give (5,) and (5, 3), not {shapes}."
            )


def _imported(path: str) -> object:
    module, _, name = path.rpartition(":")
    file = Path(module).expanduser().resolve() if module.endswith(".py") else None
    if file is None and (not module or module.startswith(".")):
        raise RayloomError(f"There is no method {path!r}. Choose {', '.join(BUILT_IN)}, or module:Name for your own.")
    sys.path.append(folder := str(file.parent if file else Path.cwd()))
    try:
        found = getattr(_run_file(file) if file else importlib.import_module(module), name, None)
    except (ImportError, FileNotFoundError) as error:
        raise RayloomError(f"Cannot import the method {path}: {error}. Check the name and the folder.") from error
    finally:
        sys.path.remove(folder)
    if found is None:
        raise RayloomError(f"{module} has no {name}.")
    return found


def _run_file(file: Path) -> ModuleType:
    """Under the file's own name, unless that belongs to another module."""
    known = importlib.util.find_spec(file.stem) if file.stem.isidentifier() else None
    if known and known.origin and Path(known.origin).resolve() == file:
        return importlib.import_module(file.stem)
    name = f"{file.stem}_{zlib.crc32(bytes(file)):08x}"
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # Dataclasses look their module up there.
    spec.loader.exec_module(module)
    return module
