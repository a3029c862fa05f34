"""Advice against the system's real shell: `sh`, or the Command Prompt."""

import json
import re
import subprocess
import sys
from pathlib import Path

import rayloom
from rayloom.base.shell import how_to_install, quoted


def pasted(line):
    """The words that a program gets when `line` is pasted after its name."""
    echo = f'{quoted(sys.executable)} -c "import json, sys; print(json.dumps(sys.argv[1:]))"'
    return json.loads(subprocess.run(f"{echo} {line}", shell=True, capture_output=True, check=True).stdout)


def test_paths_arrive_as_they_are():
    names = ["run", "my run", "R&D", "take(2)", "a^b", "it's", "$HOME", "a;b,c=d", "100%", "사진"]
    paths = [Path("scenes", name) for name in names]
    assert pasted(" ".join(map(quoted, paths))) == list(map(str, paths))


def test_the_advice_to_install_an_extra_can_be_pasted():
    assert pasted(how_to_install("cuda").partition("run: ")[2]) == ["pip", "install", ".[cuda]"]


def test_every_printed_command_quotes_what_it_fills_in():
    source = "\n".join(path.read_text("utf-8") for path in Path(rayloom.__file__).parent.rglob("*.py"))
    assert set(re.findall(r"(?<!`)rayloom (?:[a-z]+ )+\{(\w+)", source)) == {"quoted"}
