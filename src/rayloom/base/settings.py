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

from pydantic import BaseModel, Field

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Octaves = Annotated[int, Field(ge=0, le=16)]


class Setting(NamedTuple):
    name: str
    type: Any  # Without its limits: int, `float | None`, a `Literal`...
    default: Any  # A method's `defaults` may replace it, to suit the scene and the budget.
    meaning: str


class Listing(NamedTuple):
    """What `--help` says of a command's further keywords."""

    title: str
    settings: list[Setting]
    remark: str


def list_settings(settings: type[Any]) -> list[Setting]:
    """The fields of a `Settings` class, those of its most general parts first."""
    meanings = {name: text for base in reversed(settings.__mro__[:-1]) for name, text in _meanings(base).items()}
    if issubclass(settings, BaseModel):
        fields = settings.model_fields.items()
        known = {name: (each.annotation, None if each.is_required() else each.default) for name, each in fields}
    else:
        types, usual = get_type_hints(settings), settings()
        known = {each.name: (types[each.name], getattr(usual, each.name)) for each in dataclasses.fields(settings)}
    return [Setting(name, kind, default, meanings.get(name, "")) for name, (kind, default) in known.items()]


def _meanings(settings: type) -> dict[str, str]:
    """Python discards the strings under attributes, so they are read from the source."""
    if settings is BaseModel or not inspect.get_annotations(settings):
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
