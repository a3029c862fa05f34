"""The store: the one way by which results reach the user's disk.

A command locks its output, writes into a hidden staging folder, and commits. An output folder has a record of its kind
and of each file that Rayloom wrote there, with its checksum.

- Without `force`, only a file that is listed and unchanged is replaced or removed.
- `force` also replaces a listed file that has changed, and a file that the user named.
- No other file is touched, and an input never is.
- A finished file that cannot take its place is kept beside it.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from filelock import FileLock, Timeout
from pydantic import AfterValidator, BaseModel

from rayloom.base.errors import RayloomError
from rayloom.base.files import digest, flush, put, unused_name, write_atomically
from rayloom.base.progress import log
from rayloom.base.records import MODEL_FILES, checksum, read_record
from rayloom.base.unrecorded import Listing, check_inside, listing_of

FORMAT = 1
HIDDEN = ".rayloom"  # In an output folder: its record, its lock and the staging folder.
CHECKPOINTS = ".unfinished"  # In an output folder: work that an interrupted command can go on from.
EARLIER = "earlier"  # In an output folder: replaced files of which it is not known whether the user changed them.
SIGNATURE = "Written by Rayloom"  # In each file that goes with a named one, since those have no record.
_NOBODYS = (HIDDEN, CHECKPOINTS, ".DS_Store", "Thumbs.db", "desktop.ini")
_FULL = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


class BusyError(RayloomError):
    """Another process holds the lock."""


class _Record(BaseModel):
    format: Literal[1] = 1
    kind: str
    files: dict[Annotated[str, AfterValidator(check_inside)], list[str]]


class Output:
    """A locked place for results. Write them into `staging`, under the names that they will have, and `commit`."""

    def __init__(self, folder: Path, hidden: Path, kind: str | None, listed: Listing, force: bool) -> None:
        self.folder, self.staging, self.listed, self.force = folder, hidden / "staging", listed, force
        self._hidden, self._kind = hidden, kind  # Without a kind there is no record.
        self._inputs: set[tuple[int, int]] = set()

    def protect(self, inputs: Iterable[Path]) -> None:
        """Never write these files, nor into these folders. Refuse now if the output holds one as its own."""
        self._inputs |= {_identity(path) for path in inputs if os.path.exists(path)}  # noqa: PTH110  It never raises.
        if self._kind and self._is_input(self.folder):
            raise RayloomError(f"{self.folder} is the input itself, or part of it. Choose another folder.")
        self.reserve(name for name in self.listed if self._is_input(self.folder / name))

    def reserve(self, names: Iterable[str]) -> None:
        """Refuse now, and not after the work, if one of these files could not be written."""
        for name in names:
            if objection := self._objection(name):
                raise RayloomError(f"{self.folder / name} {objection}")

    def commit(self, last: str | None = None, *, keep: bool = False) -> None:
        """Put the staged files in place, the one named `last` after the others. Unless told to `keep` them, then
        remove the listed files that they do not replace. So a kill at any point leaves a whole result."""
        files = sorted(path for path in self.staging.rglob("*") if path.is_file())
        staged = {path.relative_to(self.staging).as_posix(): digest(path) for path in files}
        self._change(staged, last, [] if keep else [name for name in self.listed if name not in staged])
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir(exist_ok=True)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those of these files that are listed and unchanged. What is staged stays so."""
        self._change({}, None, [name for name in names if name in self.listed])

    def _change(self, staged: Mapping[str, str], last: str | None, outdated: Sequence[str]) -> None:
        faults = {name: why for name, new in staged.items() if (why := self._objection(name, new))}
        gone = set(filter(self._is_removable, outdated))
        if gone or staged.keys() & self.listed.keys():  # Nothing old is given up before the new is on the disk.
            for name in staged:
                flush(self.staging / name)
        listed = {name: sums for name, sums in self.listed.items() if name not in gone}
        listed |= {name: [new] for name, new in staged.items() if name not in faults}
        # Until the old record is removed both count, so old and new files are all known as Rayloom's after a kill.
        self._write_record(self.listed)
        record = self._write_record(listed)
        for name in sorted(staged.keys() - faults.keys(), key=lambda name: (name == last, name)):
            try:
                self._place(name)
            except OSError as error:
                faults[name] = f"cannot be replaced: {error.strerror}. Close the program that has it open."
        if faults or not all([_removed(self.folder, name) for name in gone]):  # noqa: C419  Try each of them.
            self.listed = _merged([self.listed, listed])
        else:
            self.listed = listed
            for path in set(_records(self._hidden)) - {record}:
                _removed(self._hidden, path.name)
        if faults:
            spares = [self._keep_beside(name) for name in faults]
            name, why = next(iter(faults.items()))
            others = f", and {len(faults) - 1} more lie beside theirs" * (len(faults) > 1)
            raise RayloomError(f"{self.folder / name} {why} The new file is kept as {spares[0]}{others}.")

    def _objection(self, name: str, new: str | None = None) -> str | None:
        path = self.folder / name
        if any(os.path.lexists(self.folder / up) and not (self.folder / up).is_dir() for up in Path(name).parents):
            return "needs a folder where there is a file. Move that file, or choose another place."
        if not os.path.lexists(path):
            return None
        if path.is_dir():
            return "is a folder. Move it, or choose another place."
        if self._is_input(path):
            return "is an input of this command, and would be lost. Choose another place."
        if name in self.listed and (self.force or not self.listed[name]):
            return None
        try:
            if path.is_file() and digest(path) in [*self.listed.get(name, []), new]:
                return None
        except OSError as error:
            return f"cannot be read: {error.strerror}. Close the program that has it open."
        if name in self.listed:
            return "has changed since Rayloom wrote it. Move it away, or pass `force=True` to replace it."
        return "is not a file that Rayloom has a record of writing. Move it away, or choose another place."

    def _is_input(self, path: Path) -> bool:
        return bool(self._inputs) and path.exists() and _identity(path) in self._inputs

    def _is_removable(self, name: str) -> bool:
        """A file that the user changed stays, unless it would make the folder pass for the model that it was."""
        path = self.folder / name
        if not path.is_file():
            return not os.path.lexists(path)
        with suppress(OSError):
            return (self.force and name in MODEL_FILES) or digest(path) in self.listed[name]
        return False

    def _place(self, name: str) -> None:
        path = self.folder / name
        if self.listed.get(name) == [] and path.exists() and digest(path) != digest(self.staging / name):
            (self.folder / EARLIER).mkdir(exist_ok=True)
            put(path, aside := unused_name(self.folder / EARLIER / path.name))
            log.info("The earlier %s is kept as %s, in case you changed it.", name, aside)
        path.parent.mkdir(parents=True, exist_ok=True)
        put(self.staging / name, path)

    def _keep_beside(self, name: str) -> Path:
        path = self.folder / name
        spare = (path.parent if path.parent.is_dir() else self.folder) / f"{path.stem}.new{path.suffix}"
        put(self.staging / name, spare := unused_name(spare))
        return spare

    def _write_record(self, listed: Listing) -> Path | None:
        """Named after its content, so that it never has to replace a file."""
        if not (self._kind and listed):
            return None
        content = _Record(kind=self._kind, files=dict(sorted(listed.items()))).model_dump_json(indent=1).encode()
        if not (path := self._hidden / f"record-{checksum(content)}.json").exists():
            write_atomically(path, content)
        return path


@contextmanager
def output_folder(
    folder: Path,
    kind: str,
    *,
    force: bool,
    continuing: bool = False,
    inputs: Iterable[Path] = (),
    names: Iterable[str] = (),
    remedy: str = "",
) -> Iterator[Output]:
    """Lock `folder` for a result of this `kind`. It must be empty, unless forced or `continuing` what it holds.

    `inputs` are protected and `names` reserved. If nothing is committed, nothing is left behind.
    """
    if folder.exists() and not folder.is_dir():
        raise RayloomError(f"{folder} is a file. Name a folder to write into.")
    with _locked(folder / HIDDEN, folder):
        vacant = is_vacant(folder)
        if not (vacant or force or continuing):
            raise RayloomError(
                f"{folder} is not empty. Choose another folder, {remedy}or pass `force=True` to overwrite."
            )
        found, listed = (None, {}) if vacant else contents(folder)
        if found not in (None, kind):
            raise RayloomError(f"{folder} holds another kind of result ({found}). Choose another folder.")
        output = Output(folder, folder / HIDDEN, kind, listed, force)
        if not vacant:  # Finding the inputs may take time.
            output.protect(inputs)
            output.reserve(names)
        yield output


@contextmanager
def output_files(
    named: Path, files: Sequence[Path] = (), *, force: bool, inputs: Iterable[Path] = ()
) -> Iterator[Output]:
    """Lock the file that the user `named`, or instead all the `files` beside it that the name stands for."""
    hidden, files = named.with_name(f".{named.name}{HIDDEN}"), files or [named]
    with _locked(hidden, named):
        there = [path for path in files if path.is_file()]
        if there and not force:
            raise RayloomError(f"{there[0]} exists already. Choose another name, or pass `force=True` to overwrite.")
        ours = (path for path in there if path == named or SIGNATURE.encode() in path.read_bytes())
        output = Output(named.parent, hidden, None, {path.name: [digest(path)] for path in ours}, force)
        output.protect(inputs if there else ())
        output.reserve(path.name for path in files)
        yield output


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (folder.is_dir() and all(path.name in _NOBODYS for path in folder.iterdir()))


def contents(folder: Path) -> tuple[str | None, Listing]:
    """The kind of result in `folder`, if any, and those of its files that are still there."""
    records = [read_record(path, _Record, FORMAT, "Delete it.") for path in _records(folder / HIDDEN)]
    kind, listed = (records[0].kind, _merged(each.files for each in records)) if records else listing_of(folder)
    listed = {name: sums for name, sums in listed.items() if os.path.lexists(folder / name)}
    return kind if listed else None, listed


def discard(folder: Path, kind: str) -> None:
    """Remove the unchanged files of an outdated result, if it is of this kind, and then its folder if that is empty."""
    with suppress(RayloomError, OSError):
        if contents(folder)[0] == kind:
            with output_folder(folder, kind, force=False, continuing=True) as output:
                output.remove(output.listed)
            folder.rmdir()


@contextmanager
def _locked(hidden: Path, subject: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends. The next holder clears away what a killed one had staged."""
    made, staging = [folder for folder in hidden.parents if not folder.exists()], hidden / "staging"
    with ExitStack() as stack:
        try:
            hidden.mkdir(parents=True, exist_ok=True)
            lock = FileLock(hidden / "lock").acquire(blocking=False)
            stack.callback(_leave, hidden, made)
            stack.enter_context(lock)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(exist_ok=True)
        except Timeout:
            raise BusyError(f"Another process is writing {subject}. Wait for it, or choose another place.") from None
        except OSError as error:
            raise RayloomError(f"Cannot write {subject}: {error.strerror}. Choose another place.") from error
        try:
            yield
        except OSError as error:
            if error.errno not in _FULL and not Path(error.filename or "").is_relative_to(hidden):
                raise
            remedy = "Make room, or choose" if error.errno in _FULL else "Choose"
            raise RayloomError(f"Cannot write {subject}: {error.strerror}. {remedy} another place.") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _leave(hidden: Path, made: Iterable[Path]) -> None:
    """The hidden folder stays only for a record, or for the staging folder of a writer that has just begun."""
    with suppress(OSError):
        if all(path.name == "lock" for path in hidden.iterdir()):
            (hidden / "lock").unlink(missing_ok=True)
            for folder in (hidden, *made):
                folder.rmdir()


def _records(hidden: Path) -> list[Path]:
    return sorted(hidden.glob("record-*.json"))


def _merged(listings: Iterable[Listing]) -> Listing:
    merged: Listing = {}
    for listing in listings:
        for name, sums in listing.items():
            merged[name] = sorted({*merged.get(name, []), *sums})
    return merged


def _removed(folder: Path, name: str) -> bool:
    """Remove a file, and the subfolders that it leaves empty. Windows keeps one that is open, until a later commit."""
    with suppress(OSError):
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()
    return not (folder / name).exists()


def _identity(path: Path) -> tuple[int, int]:
    """The same for every path to one file: through links, or in another case."""
    status = path.stat()
    return status.st_dev, status.st_ino
