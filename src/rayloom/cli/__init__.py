"""The command line: parse, call, print. A file for each command, whose heavy imports wait until it is called."""

import gc
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from rayloom.base.launch import launch
from rayloom.cli import (
    bake,
    demo,
    edit,
    evaluate,
    fit,
    importing,
    info,
    make,
    mesh,
    ntk,
    poses,
    prior,
    render,
    train,
    view,
)

app = App(
    name="rayloom",
    help="Neural radiance fields that train in a minute on a CPU.",
    version=lambda: version("rayloom"),
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo.demo,
    "make": make.make,
    "poses": poses.poses,
    "info": info.info,
    "train": train.train,
    "import": importing.import_nerf,
    "eval": evaluate.evaluate,
    "render": render.render,
    "bake": bake.bake,
    "mesh": mesh.mesh,
    "edit": edit.edit,
    "view": view.view,
    "fit": fit.fit,
    "sample": fit.sample,
    "ntk": ntk.ntk,
}
_SHARED = (train.train, evaluate.evaluate, render.render, prior.train)  # The ranks of `torchrun` can do these together.
for _order, (_name, _command) in enumerate(_COMMANDS.items()):
    app.command(_command, name=_name, sort_key=_order)
_PRIOR_COMMANDS: list[Callable[..., None]] = [prior.train, prior.fit, prior.sample, prior.generate]
_priors = App(name="prior", help="Learn a class of signals or scenes, and use that.", sort_key=len(_COMMANDS))
app.command(_priors)
for _order, _command in enumerate(_PRIOR_COMMANDS):
    _priors.command(_command, sort_key=_order)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. A user's mistake gets a line or two, and 2."""
    try:
        command, given, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    except CycloptsError as error:
        return _complain(f"{error} See --help.")
    if command not in (*_COMMANDS.values(), *_PRIOR_COMMANDS):  # Help or the version need no more imports.
        command(*given.args, **given.kwargs)
        return 0
    if launch().ranks > 1 and command not in _SHARED:
        return _complain("Several processes would each do this whole command. Run it without torchrun.")
    from rayloom.base.errors import RayloomError
    from rayloom.base.progress import show_messages

    show_messages(quiet=launch().rank > 0)
    try:
        command(*given.args, **given.kwargs)
    except RayloomError as error:
        return _complain(str(error))
    except OSError as error:
        return _complain(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")
    except MemoryError:
        return _complain("The memory ran out. Close other programs, or ask for less, for example with --downscale 2.")
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Names that a console cannot show.
    # PyTorch and Numba are a million objects that never die. Collecting among them took a quarter of a short command.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    code = run()
    gc.freeze()
    sys.exit(code)


def _complain(message: str) -> int:
    print(f"Error: {message}", file=sys.stderr)
    return 2
