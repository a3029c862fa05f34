"""Putting a finished file in its place in one step, and telling files apart by their content."""

import hashlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

Place = str | os.PathLike[str]

_PAUSES = (0.02, 0.1, 0.5, 2)  # Seconds.


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def put(source: Path, target: Path) -> None:
    """Make `source` the file `target`. Windows renames nothing that a viewer or a virus scanner has open."""
    for pause in _PAUSES:
        try:
            source.replace(target)
            return
        except OSError:
            if not target.exists():  # Then it is `source` that is held, and that can still be read.
                shutil.copyfile(source, target)
                return
            time.sleep(pause)
    source.replace(target)


def flush(path: Path) -> None:
    """Wait until the file would survive a power cut, unless a virus scanner holds it."""
    with suppress(PermissionError), path.open("r+b") as file:
        os.fsync(file.fileno())


def unused_name(path: Path) -> Path:
    """`path`, or else the first of a-2.png, a-3.png and so on that does not exist."""
    names = (path if number == 1 else path.with_stem(f"{path.stem}-{number}") for number in count(1))
    return next(name for name in names if not os.path.lexists(name))


def write_atomically(path: Path, content: bytes) -> None:
    with open_atomically(path) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """For caches and checkpoints: what the block writes becomes `path` in one step. Results go through the store."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with partial.open("wb") as file:
            yield file
        flush(partial)
        put(partial, path)
    finally:
        partial.unlink(missing_ok=True)
