"""From a method's name to its class, and from flags to its settings."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rayloom.base.errors import RayloomError, explained
from rayloom.methods.base import Method, Preset

BUILT_IN = {"hash": "rayloom.methods.hash:Hash", "nerf": "rayloom.methods.nerf:Nerf"}


def find_method(method: str | type[Method]) -> type[Method]:
    """A built-in name, a class, `module:Name` (imported also from the working folder) or `path/file.py:Name`."""
    found = _imported(BUILT_IN.get(method, method)) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise RayloomError(f"{method} is not a subclass of rayloom.Method.")
    if "__dataclass_fields__" not in vars(found.Settings):  # Else its own fields would be ignored without a word.
        raise RayloomError(f"The Settings of {name_of(found)} must be decorated with @dataclass(frozen=True).")
    return found


def find_preset(method: type[Method], name: str | None) -> Preset:
    if name is not None and name not in method.presets:
        advice = f"It has: {', '.join(method.presets)}." if method.presets else "It has none; try --method nerf."
        raise RayloomError(f"The method {name_of(method)} has no preset {name!r}. {advice}")
    return method.presets[name] if name else lambda space: {}


def name_of(method: type[Method]) -> str:
    path = f"{method.__module__}:{method.__qualname__}"
    return next((name for name, known in BUILT_IN.items() if known == path), path)


def checked_settings(method: type[Method], values: Mapping[str, Any], subject: object = "", remedy: str = "") -> Any:
    """The method's `Settings`, with `values` converted to their fields' types and checked against their limits."""
    names = [field.name for field in dataclasses.fields(method.Settings)]
    if unknown := sorted(set(values) - set(names)):
        advice = remedy or f"It has: {', '.join(names)}."
        raise RayloomError(f"{subject or name_of(method)} has no setting {unknown[0]!r}. {advice}")
    with explained(subject or f"Settings of {name_of(method)}", remedy):
        return TypeAdapter(method.Settings).validate_python(dict(values))


def _imported(path: str) -> object:
    module, _, name = path.rpartition(":")
    folder = str(Path.cwd())
    if module.endswith(".py"):
        file = Path(module).expanduser().resolve()
        folder, module = str(file.parent), file.stem
    if not module or module.startswith("."):
        raise RayloomError(f"There is no method {path!r}. Choose {', '.join(BUILT_IN)}, or module:Name for your own.")
    sys.path.append(folder)
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError as error:
        raise RayloomError(f"Cannot import the method {path}: {error}. Run from the folder that holds it.") from error
    finally:
        sys.path.remove(folder)
