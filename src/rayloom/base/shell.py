"""Writing flags and commands that the user can paste into this system's shell."""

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


def as_flags(message: str) -> str:
    """Messages name options as Python's keywords, in backticks. Nothing else is touched, such as a path."""

    def flag(keyword: re.Match[str]) -> str:
        name, value = keyword[1].replace("_", "-"), keyword[2].strip("'")
        return f"--no-{name}" if value == "False" else f"--{name}" if value in ("", "True") else f"--{name} {value}"

    return re.sub(r"`(\w+)=([^`]*)`", flag, message)


def how_to_install(extra: str) -> str:
    """By its folder, since Rayloom is not on PyPI. It has no full stop, which would be pasted too."""
    return f'in Rayloom\'s folder, run: pip install ".[{extra}]"'
