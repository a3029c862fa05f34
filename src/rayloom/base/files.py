"""Writes that either happen whole or not at all, and never on top of somebody's work."""

import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from rayloom.base.errors import RayloomError

PARTIAL_SUFFIX = ".partial"
CLUTTER = (".DS_Store", "Thumbs.db", "desktop.ini")  # Left by looking at a folder.


def _partial_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    with open_atomically(path, durable=durable) as file:
        file.write(content)


@contextmanager
def open_atomically(path: Path, *, durable: bool = False) -> Iterator[BinaryIO]:
    """What the block writes replaces `path` in one step. `durable` waits for the disk, to survive a power cut too."""
    with new_file(path) as partial, partial.open("wb") as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a file to write, which replaces `path` once the block has succeeded."""
    partial = _partial_beside(path)
    try:
        yield partial
        _replace(partial, path)
    except OSError as error:
        raise RayloomError(f"Cannot write {path}: {error.strerror}. Make room, or choose another place.") from error
    finally:
        partial.unlink(missing_ok=True)


def _replace(source: Path, target: Path) -> None:
    """Windows refuses for as long as a reader, a virus scanner or a syncing service has the target open."""
    for pause in (0.02, 0.1, 0.5, 2):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. If `path` does not exist yet, it appears only once the block has succeeded."""
    if path.exists():
        yield path
        return
    partial = _partial_beside(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def held(lock_file: Path, folder: Path) -> Iterator[None]:
    """Keep other processes from writing in `folder`. The lock ends with this process, however that ends."""
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise RayloomError(f"Another process is writing in {folder}. Wait for it, or choose another folder.") from None
    with lock:
        yield


def remove_outdated(files: Iterable[Path]) -> None:
    """Delete what a finished write has replaced. Windows keeps a file that is being read, until a later write."""
    for path in list(files):
        with suppress(PermissionError):
            path.unlink(missing_ok=True)


def check_vacant(folder: Path, *, force: bool, remedy: str = "") -> None:
    """Refuse to use `folder` for output if something is in it, unless forced."""
    if folder.exists() and not folder.is_dir():
        raise RayloomError(f"{folder} is a file. Name a folder to write into.")
    if not force and folder.exists() and any(path.name not in CLUTTER for path in folder.iterdir()):
        raise RayloomError(f"{folder} is not empty. Choose another folder, {remedy}or pass --force to overwrite.")


def check_unused(files: Iterable[Path], *, force: bool) -> None:
    """Refuse to write over any of `files`, unless forced."""
    for path in files:
        if path.is_dir():
            raise RayloomError(f"{path} is a folder. Name a file to write.")
        if path.exists() and not force:
            raise RayloomError(f"{path} exists already. Choose another name, or pass --force to overwrite.")
