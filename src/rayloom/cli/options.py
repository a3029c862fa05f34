"""Flags that several commands share, and the two ways of printing a result."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import rayloom
from rayloom.base.launch import launch
from rayloom.base.shell import quoted

Device = Annotated[Literal["auto", "cpu", "cuda"], Parameter(help="Where to compute.")]
Threads = Annotated[int | None, Parameter(help="CPU threads. By default, one for each core.")]
Force = Annotated[bool, Parameter(help="Overwrite what is in the output already.", show_default=False)]
Json = Annotated[bool, Parameter(name="--json", help="Print the result as one JSON object.", show_default=False)]
HoldOut = Annotated[int | None, Parameter(help="Keep every K-th view for testing, if the scene has no split.")]
Skip = Annotated[bool | None, Parameter(negative="--no-skip", help="Leap over empty space. By default, as trained.")]
Terminate = Annotated[
    bool | None, Parameter(negative="--no-terminate", help="End rays once they are opaque. By default, as trained.")
]
Light = Annotated[
    str | None,
    Parameter(help="For a --wild run: a training photo's name, mean, or a blend as A:B:SHARE. By default the first's."),
]
Time = Annotated[float | None, Parameter(help="For a run that moves: the instant to hold it at.")]
Codec = Annotated[Literal["png", "jpeg", "h264"], Parameter(help="How to store the voxels. PNG is the largest.")]
MaxMegabytes = Annotated[float | None, Parameter(help="The page's greatest size. By default 40, and fit for a phone.")]
Title = Annotated[str | None, Parameter(help="The page's heading. By default, the input's name.")]
Crop = Annotated[
    str | None, Parameter(help="What to keep: subject, or a box as x0,y0,z0,x1,y1,z1.", allow_leading_hyphen=True)
]
Port = Annotated[int, Parameter(help="The viewer's port on this machine. If it is taken, the next free one is used.")]
OwnMethod = Annotated[str | None, Parameter(help="module:Name, for a run of a method of your own.")]


def show(facts: Mapping[str, Any], as_json: bool, text: str | None = None) -> None:
    """Print `facts` as JSON, or else `text`, or else a line for each fact. Of several ranks, only the first prints."""
    if launch().rank > 0:
        return
    if as_json:
        print(json.dumps(facts, default=str))
    elif text is not None:
        print(text)
    else:
        width = max(map(len, facts))
        for name, value in facts.items():
            if value not in (None, []):
                print(f"{name.replace('_', ' '):{width}}  {_plain(value)}".replace("\n", "\n" + " " * (width + 2)))


def next_steps(run: Path, has_test_views: bool, own_method: str | None = None) -> str:
    """Commands to paste."""
    model = quoted(run) + (f" --method {quoted(own_method)}" if own_method else "")
    commands = [f"eval {model}"] * has_test_views
    commands += [f"view {model}", f"mesh {model} --out mesh.glb", f"bake {model} --out baked"]
    return "\n  rayloom ".join(["Next:", *commands])


def parsed_settings(tokens: Sequence[str], function: Callable[..., Any]) -> dict[str, Any]:
    """Flags whose names only the method knows. Its `Settings` then convert and check the values."""
    settings: dict[str, Any] = {}
    waiting = None
    for token in tokens:
        if token.startswith("--"):
            name, equals, value = token[2:].partition("=")
            negated = name.startswith("no-") and not equals
            key = name.removeprefix("no-" * negated).replace("-", "_")
            if key in inspect.signature(function).parameters:
                raise rayloom.RayloomError(f"There is no flag {token}. See --help.")
            settings[key], waiting = value if equals else not negated, None if equals or negated else key
        elif waiting:
            settings[waiting], waiting = token, None
        else:
            raise rayloom.RayloomError(f"{token!r} follows no flag. Put a path with spaces in quotes.")
    return settings


def _plain(value: Any) -> str:
    match value:
        case float():
            return f"{value + 0:.4g}" if abs(value) < 1000 else f"{value:.2f}"
        case [str(), *_]:
            return "\n".join(value)
        case [*items]:
            return ", ".join(map(_plain, items))
        case {**pairs}:
            return "\n".join(f"{name} = {_plain(item)}" for name, item in pairs.items())
        case _:
            return str(value)
