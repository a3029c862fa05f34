"""Settings are frozen dataclasses. A field's annotation holds its limits, and the string under it its meaning.

Each part of a method declares those that it reads, and the method's `Settings` inherit from its parts'. A subclass may
restate a field to change its default, and need not repeat the meaning.
"""

import ast
import dataclasses
import inspect
import textwrap
from itertools import pairwise
from typing import Annotated, Any, NamedTuple, get_type_hints

from pydantic import Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Octaves = Annotated[int, Field(ge=0, le=16)]


class Setting(NamedTuple):
    name: str
    type: Any  # Without its limits: int, `float | None`, a `Literal`...
    default: Any  # A method's `defaults` may replace it, to suit the scene and the budget.
    meaning: str


def list_settings(settings: type) -> list[Setting]:
    """The fields of a `Settings` class, those of its most general parts first."""
    meanings = {name: text for base in reversed(settings.__mro__[:-1]) for name, text in _meanings(base).items()}
    types, usual = get_type_hints(settings), settings()
    names = [field.name for field in dataclasses.fields(settings)]
    return [Setting(name, types[name], getattr(usual, name), meanings.get(name, "")) for name in names]


def _meanings(settings: type) -> dict[str, str]:
    """Python discards the strings under attributes, so they are read from the source."""
    if not inspect.get_annotations(settings):
        return {}
    try:
        source = textwrap.dedent(inspect.getsource(settings))
    except (OSError, TypeError):  # It was typed at a prompt.
        return {}
    meanings = {}
    for pair in pairwise(ast.iter_child_nodes(ast.parse(source).body[0])):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                meanings[name] = " ".join(text.split())
    return meanings
