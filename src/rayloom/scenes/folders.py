"""Finding files that were listed on another machine, and folders of smaller copies such as images_4."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rayloom.scenes.scene import folded_name

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".tga", ".ppm", ".pgm", ".gif")


def files_in(folder: Path, suffixes: Sequence[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The files of one kind, sorted by name, without hidden ones such as macOS's ._IMG_1.jpg."""
    names = sorted(name for name in _names_in(folder) if not name.startswith("."))
    return [folder / name for name in names if name.lower().endswith(tuple(suffixes))]


def smaller_copies(folder: Path) -> list[Path]:
    """The folders beside `folder` that are named as its downscaled copies, the largest images first."""
    pattern = re.compile(rf"{re.escape(folder.name)}_(?:([0-9]+)|([0-9]+)x[0-9]+)")
    matches = filter(None, map(pattern.fullmatch, _names_in(folder.parent)))
    ranked = sorted(matches, key=lambda match: (0, int(match[1])) if match[1] else (1, -int(match[2])))
    return [folder.with_name(match[0]) for match in ranked]


class FileFinder:
    """Looks paths up as Windows and macOS would: with either separator, and heedless of case if need be.

    Each folder is listed once, so a search costs the same however many images there are.
    """

    def __init__(self) -> None:
        self._listings: dict[Path, tuple[dict[str, Path], dict[str, Path]]] = {}
        self._copies: dict[Path, list[Path]] = {}

    def file(self, base: Path, listed: str, suffixes: Sequence[str] = ()) -> Path | None:
        """The file that `listed` names from `base`, as it is or with one of `suffixes` added."""
        path = Path(listed.replace("\\", "/"))
        folder: Path | None = Path(path.anchor) if path.anchor else base
        for part in path.parent.parts[bool(path.anchor) :]:
            folder = folder and (folder / part if part == ".." else self._entry(folder, part))
        entries = (self._entry(folder, path.name + suffix) for suffix in ("", *suffixes) if folder)
        return next((entry for entry in entries if entry and entry.is_file()), None)

    def image(self, base: Path, listed: str) -> Path | None:
        """An image, or else its largest smaller copy. Suffixes are added, never swapped, because names have dots."""
        return next(filter(None, (self.file(*place, IMAGE_SUFFIXES) for place in self._places(base, listed))), None)

    def _places(self, base: Path, listed: str) -> Iterator[tuple[Path, str]]:
        yield base, listed
        parts = Path(listed.replace("\\", "/")).parts
        for depth in range(1, len(parts)):
            folder = base.joinpath(*parts[:depth])
            if folder not in self._copies:
                self._copies[folder] = smaller_copies(folder)
            for copy in self._copies[folder]:
                yield copy, "/".join(parts[depth:])
                yield copy, parts[-1]  # nerfstudio keeps only the base name.

    def _entry(self, folder: Path, name: str) -> Path | None:
        if folder not in self._listings:
            # Scene files spell names in UTF-8, whatever the locale makes of the bytes on disk.
            exact = {os.fsencode(n).decode(errors="surrogateescape"): folder / n for n in sorted(_names_in(folder))}
            self._listings[folder] = exact, {folded_name(spelling): path for spelling, path in exact.items()}
        exact, folded = self._listings[folder]
        return exact.get(name) or folded.get(folded_name(name))


def _names_in(folder: Path) -> list[str]:
    """Nothing, if there is no such folder or it is closed to us: searches try many places."""
    try:
        return [path.name for path in folder.iterdir()]
    except (OSError, ValueError):
        return []
