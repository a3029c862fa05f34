"""Writes reference.md from the public names' docstrings: `python docs/reference.py`."""

import inspect
import textwrap
from pathlib import Path
from typing import Annotated, get_origin

import rayloom
from rayloom.commands import COMMANDS, options
from rayloom.commands.signatures import Description

PAGE = Path(__file__).with_suffix(".md")
SHARED = [alias for alias in vars(options).values() if get_origin(alias) is Annotated]
INTRODUCTION = """# Python reference

Every public name of `rayloom`. `python docs/reference.py` writes this page from their docstrings.

A command's keywords are its flags: `hold_out=8` is `--hold-out 8`, and `skip=False` is `--no-skip`. Wherever a model, a
scene, a fit or a prior is asked for, its path will do. A mistake raises `RayloomError`."""


def wrapped(text, indent=""):
    return textwrap.fill(text, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def call_of(name, function):
    """Its signature, without the types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def function_entry(name, function):
    text, meanings, python_only = Description.of(inspect.getdoc(function))
    command = [f"The command is `rayloom {words}`." for words, each in COMMANDS.items() if each.function == name]
    listed = "\n".join(wrapped(f"- `{key}`: {meaning}", "  ") for key, meaning in meanings.items())
    return [
        f"### `{name}`",
        wrapped(call_of(name, function)),
        text,
        listed,
        wrapped(" ".join([python_only, *command]).strip()),
    ]


def class_entry(name, kind):
    fields = [f"`{field}`" for field in inspect.get_annotations(kind) if not field.startswith("_")]
    summary = " ".join(inspect.getdoc(kind).partition("\n\n")[0].split())
    return wrapped(f"- `{name}`: {summary}" + f" Fields: {', '.join(fields)}." * bool(fields), "  ")


def shared_options(functions):
    parameters = (each for function in functions for each in inspect.signature(function).parameters.values())
    meanings = {each.name: each.annotation.__metadata__[0] for each in parameters if each.annotation in SHARED}
    return "\n".join(wrapped(f"- `{name}`: {meaning}", "  ") for name, meaning in sorted(meanings.items()))


def page():
    public = {name: getattr(rayloom, name) for name in sorted(rayloom.__all__)}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    parts = [INTRODUCTION, "## Shared options", shared_options(functions.values()), "## Functions"]
    parts += [part for name, function in functions.items() for part in function_entry(name, function)]
    parts += ["## Classes", "[A method of your own](own-method.md) lists the hooks of `Method`."]
    parts += ["\n".join(class_entry(name, kind) for name, kind in public.items() if name not in functions)]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
