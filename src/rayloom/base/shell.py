"""Writing commands that the user can paste into this system's shell."""

import os
import re
import shlex
import sys


def quoted(word: str | os.PathLike[str]) -> str:
    """One argument, for a POSIX shell or for Windows' Command Prompt, which knows no single quotes."""
    text = os.fspath(word)
    if sys.platform != "win32":
        return shlex.quote(text)
    # `subprocess.list2cmdline` quotes only for the program, and leaves & ^ ( ) to the Command Prompt.
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'


def how_to_install(extra: str) -> str:
    """By its folder, since Rayloom is not on PyPI. It has no full stop, which would be pasted too."""
    return f'in Rayloom\'s folder, run: pip install ".[{extra}]"'
