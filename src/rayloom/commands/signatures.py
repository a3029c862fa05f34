"""A command's options, read from its source. Importing it would make help, or a mistyped flag, wait for PyTorch."""

import ast
import inspect
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

REQUIRED = inspect.Parameter.empty

_ROOT = Path(__file__).parents[2]
_MEANING = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)


class Option(NamedTuple):
    name: str
    types: list[str]  # The members of its union, as they are written.
    choices: tuple[str, ...]  # Those of a `Literal`.
    default: Any
    meaning: str
    positional: bool  # In Python.


class Description(NamedTuple):
    text: str
    meanings: dict[str, str]
    python_only: str

    @classmethod
    def of(cls, docstring: str) -> "Description":
        text, _, rest = docstring.partition("\n\nArgs:\n")
        listed, _, python_only = rest.partition("\n\n")
        return cls(text, {name: " ".join(words.split()) for name, words in _MEANING.findall(listed)}, python_only)


def description_of(function: str) -> Description:
    return Description.of(ast.get_docstring(_source(function)) or "")


def options_of(function: str) -> Iterator[Option]:
    module, given, meanings = _module(function), _source(function).args, description_of(function).meanings
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    for argument, default in zip([*given.args, *given.kwonlyargs], defaults, strict=True):
        assert argument.annotation
        members, shared_meaning = _members(module, argument.annotation)
        literals = [each.slice for each in members if isinstance(each, ast.Subscript) and _is(each.value, "Literal")]
        yield Option(
            argument.arg,
            list(map(ast.unparse, members)),
            ast.literal_eval(literals[0]) if literals else (),
            REQUIRED if default is None else ast.literal_eval(_resolved(module, default)[1]),
            meanings.get(argument.arg, shared_meaning),
            argument in given.args,
        )


def takes_settings(function: str) -> bool:
    return _source(function).args.kwarg is not None


def _module(function: str) -> str:
    return f"rayloom.commands.{function}"


def _source(function: str) -> ast.FunctionDef:
    found = (node for node in _tree(_module(function)).body if isinstance(node, ast.FunctionDef))
    return next(node for node in found if node.name == function)


@cache
def _tree(module: str) -> ast.Module:
    path = _ROOT.joinpath(*module.split("."))
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())


def _is(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _members(module: str, annotation: ast.expr) -> tuple[list[ast.expr], str]:
    """The members of a union, through any aliases, and the meaning that an `Annotated` gives it."""
    module, node = (module, annotation) if _is(annotation, "Place") else _resolved(module, annotation)
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            (first, meaning), (second, _) = _members(module, left), _members(module, right)
            return first + second, meaning
        case ast.Constant(str(quoted)):
            return _members(module, ast.parse(quoted, mode="eval").body)
        case ast.Subscript(ast.Name("Annotated"), ast.Tuple([inner, ast.Constant(str(meaning))])):
            return _members(module, inner)[0], meaning
    return [node], ""


def _resolved(module: str, node: ast.expr) -> tuple[str, ast.expr]:
    """If `node` names an alias or a constant of this package, the module that defines it, and its value."""
    statements = _tree(module).body if isinstance(node, ast.Name) else []
    for statement in (inner for each in statements for inner in (each.body if isinstance(each, ast.If) else [each])):
        match statement:
            case ast.Assign([ast.Name(name)], value) if _is(node, name):
                return module, value
            case ast.ImportFrom(str(source), names) if source.startswith("rayloom."):
                if any(_is(node, alias.name) for alias in names):
                    return _resolved(source, node)
    return module, node
