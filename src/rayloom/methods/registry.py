"""From a method's name to its class, and from flags to its settings."""

import dataclasses
import importlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from rayloom.base.errors import RayloomError, explained
from rayloom.methods.base import Method

BUILT_IN = {"hash": "rayloom.methods.hash:Hash"}


def find_method(method: str | type[Method]) -> type[Method]:
    """A built-in name, `module:Name` (which imports that module, also from the working folder), or a class."""
    found = _imported(BUILT_IN.get(method, method)) if isinstance(method, str) else method
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise RayloomError(f"{method} is not a subclass of rayloom.Method.")
    return found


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
    if not module or module.startswith("."):
        raise RayloomError(f"There is no method {path!r}. Choose {', '.join(BUILT_IN)}, or module:Name for your own.")
    sys.path.append(folder := str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), name, None)
    except ImportError as error:
        raise RayloomError(f"Cannot import the method {path}: {error}. Run from the folder that holds it.") from error
    finally:
        sys.path.remove(folder)
