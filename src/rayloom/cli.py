"""The command line, which is made from the signatures in `commands/`. A command is imported only once it is called."""

import argparse
import gc
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from cyclopts import App, CycloptsError, Parameter

import rayloom
from rayloom.base.launch import launch
from rayloom.base.shell import as_flags
from rayloom.commands import COMMANDS, GROUPS, Command
from rayloom.commands.printing import Show, plain
from rayloom.commands.signatures import REQUIRED, Option, description_of, options_of, takes_settings

_TYPES = {"bool": bool, "int": int, "float": float, "str": str, "Place": Path}  # What a word can stand for.
_WORDS = {"tuple[str | Sequence[float], str | Sequence[float], float]": tuple[str, str, float]}  # And several words.
_JSON = Parameter(name="--json", help="Print the result as one JSON object.", show_default=False)


class Call(NamedTuple):
    command: Command
    keywords: dict[str, Any]  # Only those that were given.
    settings: Sequence[str]  # Words that only the method or the form can read.
    as_json: bool


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Names that a console cannot show.
    # PyTorch and Numba are a million objects that never die. Collecting among them took a quarter of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    code = run(sys.argv[1:])
    gc.freeze()
    sys.exit(code)


def run(words: Sequence[str]) -> int:
    """Run one command, and return its exit code. A user's mistake gets a line or two, and 2."""
    try:
        call = parse(words)
    except CycloptsError as error:
        return _complain(f"{error} See --help.")
    if call is None:
        command, wants_help = _named(words), {"--help", "-h"}.intersection(words)
        listing = command and wants_help and takes_settings(command.function)
        return _guarded(lambda: _print_settings(command, words)) if command and listing else 0
    if launch().ranks > 1 and not call.command.shared:
        return _complain("Several processes would each do this whole command. Run it without torchrun.")
    return _guarded(lambda: _carry_out(call))


def parse(words: Sequence[str]) -> Call | None:
    """What the words ask for. If that is help or the version, it is printed."""
    app = App(
        name="rayloom",
        help="From photos or a video to radiance fields, Gaussians, meshes and web pages, on a CPU.",
        version=lambda: version("rayloom"),
        default_parameter=Parameter(negative=()),
    )
    named = _named(words)
    for order, (name, command) in enumerate(COMMANDS.items()):
        if named in (None, command):
            group, _, last = name.rpartition(" ")
            if group and group not in app:
                app.command(App(name=group, help=GROUPS[group], sort_key=order))
            text = as_flags(description_of(command.function).text)
            parent = app[group] if group else app
            parent.command(_stand_in(command) if named else lambda: None, name=last, help=text, sort_key=order)
    function, given, _ = app.parse_args(list(words), exit_on_error=False, print_error=False)
    return function(*given.args, **given.kwargs)


def _named(words: Sequence[str]) -> Command | None:
    return COMMANDS.get(" ".join(words[:1])) or COMMANDS.get(" ".join(words[:2]))


def _stand_in(command: Command) -> Callable[..., Call]:
    """A function that has the command's flags for its parameters, and only notes what it is given."""
    signature = inspect.Signature(list(_parameters(command)))

    def note(*arguments: Any, **flags: Any) -> Call:
        keywords = dict(signature.bind(*arguments, **flags).arguments)
        if command.arguments and command.arguments[0].endswith("..."):
            keywords.setdefault(next(iter(signature.parameters)), ())
        return Call(command, keywords, keywords.pop("settings", ()), keywords.pop("as_json", False))

    note.__signature__ = signature  # type: ignore[attr-defined]
    return note


def _parameters(command: Command) -> Iterator[inspect.Parameter]:
    made, options = inspect.Parameter, list(options_of(command.function))
    for name, option in zip(command.arguments, options, strict=False):
        kind = made.VAR_POSITIONAL if name.endswith("...") else made.POSITIONAL_ONLY
        yield made(option.name, kind, annotation=Annotated[_annotation(option), Parameter(name=name.rstrip("."))])
    if takes_settings(command.function):
        words = Parameter(allow_leading_hyphen=True, help="Further flags, which are listed below.")
        yield made("settings", made.VAR_POSITIONAL, annotation=Annotated[str, words])
    for option in options[len(command.arguments) :]:
        if option.name == "out" and option.positional and option.default is None:  # Only Python can use it unsaved.
            option = option._replace(default=REQUIRED)
        if annotation := _annotation(option):
            yield made(option.name, made.KEYWORD_ONLY, default=option.default, annotation=annotation)
    yield made("as_json", made.KEYWORD_ONLY, default=False, annotation=Annotated[bool, _JSON])


def _annotation(option: Option) -> Any:
    """With the first of the option's types that a word can stand for. Without one, the option is Python's alone."""
    kind: Any = next(filter(None, map((_TYPES | _WORDS).get, option.types)), None)
    if not (kind := Literal[option.choices] if option.choices else kind):
        return None
    negatable = kind is bool and option.default is not False
    details = Parameter(
        help=as_flags(option.meaning),
        negative=f"--no-{option.name.replace('_', '-')}" if negatable else (),
        show_default=False if kind is bool else None,
        allow_leading_hyphen=any("Sequence[float]" in name for name in option.types),
    )
    return Annotated[kind | None if option.default is None else kind, details]


def _carry_out(call: Call) -> None:
    function = getattr(rayloom, call.command.function)
    result = function(**call.keywords, **_settings(call.settings, function))
    _module(call.command).report(result, Show(call.as_json), **call.keywords)


def _module(command: Command) -> Any:
    return import_module(f"rayloom.commands.{command.function}")


def _settings(words: Sequence[str], function: Callable[..., Any]) -> dict[str, Any]:
    """Flags whose names only the method knows. Its `Settings` then convert and check the values."""
    settings: dict[str, Any] = {}
    waiting = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            negated = name.startswith("no-") and not equals
            key = name.removeprefix("no-" * negated).replace("-", "_")
            if key in inspect.signature(function).parameters:
                raise rayloom.RayloomError(f"There is no flag {word}. See --help.")
            settings[key], waiting = value if equals else not negated, None if equals or negated else key
        elif waiting:
            settings[waiting], waiting = word, None
        else:
            raise rayloom.RayloomError(f"{word!r} follows no flag. Put a path with spaces in quotes.")
    return settings


def _print_settings(command: Command, words: Sequence[str]) -> None:
    """After the rest of the help, which need not wait for the method's import."""
    from rich.box import ROUNDED
    from rich.console import Console
    from rich.panel import Panel
    from rich.table import Table
    from rich.text import Text

    listing, chooser = _module(command).settings_help, argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in inspect.signature(listing).parameters:
        chooser.add_argument(f"--{name}", nargs="?")
    chosen = vars(chooser.parse_known_args(words)[0])
    title, settings, remark = listing(**{name: value for name, value in chosen.items() if value})
    table = Table.grid(padding=(0, 2))
    for setting in settings:
        flags = [f"`{setting.name}={value}`" for value in (["True", "False"] if setting.type is bool else [""])]
        default = "" if setting.default in (None, ()) else f" [default: {plain(setting.default)}]"
        table.add_row(Text(as_flags("\n".join(flags)), "cyan"), Text(as_flags(setting.meaning) + default))
    console = Console(markup=False, highlight=False)
    if settings:
        console.print(Panel(table, ROUNDED, title=Text(f"Settings of {title}"), title_align="left"))
    console.print(as_flags(remark))


def _guarded(work: Callable[[], None]) -> int:
    from rayloom.base.progress import show_messages

    show_messages(quiet=launch().rank > 0)
    try:
        work()
    except rayloom.RayloomError as error:
        return _complain(as_flags(str(error)))
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except MemoryError:
        return _complain("The memory ran out. Close other programs, or ask for less.")
    except KeyboardInterrupt:
        return 130
    return 0


def _complain(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 2
