"""Arrays and pictures from the files that people keep them in."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Sequence
from itertools import dropwhile
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import ImageOps

from rayloom.base.errors import RayloomError
from rayloom.base.memory import require_memory
from rayloom.scenes.images import as_rgba, image_size, opened, read_rgba, resized

Source = str | PathLike[str] | ArrayLike  # A file, or what it would hold.

_BYTES_FOR_A_VALUE = 120  # Its point, its copies in the splits, and the finished pictures.
_LONGEST_TEXT = 2**22


def path_of(source: Source) -> Path | None:
    return Path(source).expanduser() if isinstance(source, str | PathLike) else None


def name_of(source: Source) -> str:
    return str(path_of(source) or "The array")


def is_picture_file(source: Source) -> bool:
    return (path := path_of(source)) is not None and path.suffix.lower() not in (".npy", ".npz", ".txt", ".csv")


def is_deep_picture(source: Source) -> bool:
    """Whether it is a grey picture of 16 bits or of floats. A scanner's values fill only a part of that range."""
    if not ((path := path_of(source)) and is_picture_file(source)):
        return False
    with opened(path) as image:
        return image.mode.startswith(("I", "F"))


def check_room(subject: str, shape: Sequence[int], remedy: str, each: int = _BYTES_FOR_A_VALUE) -> None:
    require_memory(f"{subject}: {'x'.join(map(str, shape))}", each * math.prod(shape), remedy)


def read_array(source: Source, keys: Sequence[str] = ()) -> np.ndarray:
    """Finite numbers from .npy, text or a picture, or from an .npz under one of `keys` or as its only array."""
    array = array_under(source, keys)
    if array is None:
        array = _load(path, None) if (path := path_of(source)) else _checked(source, np.asarray(source))
    if array is None:
        raise RayloomError(f"{path} does not hold just one array. Save the one that is meant as {keys[0]!r}.")
    return array


def array_under(source: Source, keys: Sequence[str]) -> np.ndarray | None:
    """The array under one of `keys`, if `source` is an .npz that has one."""
    return _load(path, keys) if (path := path_of(source)) and path.suffix.lower() == ".npz" else None


def read_picture(source: Source, downscale: float = 1) -> np.ndarray:
    """(height, width, 1 or 3) from 0 to 1: upright, over white, and with one channel if it is grey."""
    _check_downscale(downscale)
    if (path := path_of(source)) and is_picture_file(source):
        sides = [math.ceil(side / downscale) for side in image_size(path)]
        check_room(str(path), sides, "Pass a larger `downscale=`.")
        rgba = read_rgba(path, upright=True)
    else:
        array = read_array(source, ["image"])
        try:
            rgba = as_rgba(array / 65535 if array.dtype == np.uint16 else array / 1 if array.dtype == bool else array)
        except RayloomError as error:
            raise RayloomError(f"{name_of(source)}: {error}") from None
    height, width = (max(1, round(side / downscale)) for side in rgba.shape[:2])
    colours, alpha = np.split(resized(rgba, width, height) / np.float32(255), [3], 2)
    colours = colours * alpha + (1 - alpha)
    return colours[..., :1].copy() if (colours == colours[..., :1]).all() else colours


def read_grey(source: Source, downscale: float = 1, most_axes: int = 2) -> np.ndarray:
    """A picture's brightness. An array of real numbers, or a deep picture, keeps its own values."""
    if (path := path_of(source)) and is_deep_picture(source):
        return _read_deep(path, downscale)
    if not is_picture_file(source):
        array = read_array(source, ["image", "volume"]).squeeze()
        if not (array.ndim == 3 and array.shape[2] in (3, 4)):
            if not 2 <= array.ndim <= most_axes or np.iscomplexobj(array) or not array.any() or downscale != 1:
                raise RayloomError(
                    f"{name_of(source)} cannot be scanned: it is {array.dtype} {array.shape}. "
                    f"Give real values, not all 0, on {' or '.join('23'[: most_axes - 1])} axes, and no `downscale=`."
                )
            return array.astype(np.float32)
    picture = read_picture(source, downscale)
    return picture[..., 0] if picture.shape[2] == 1 else picture @ np.array([0.299, 0.587, 0.114], np.float32)


def _check_downscale(downscale: float) -> None:
    if not 1 <= downscale < math.inf:
        raise RayloomError(f"`downscale=` must be 1 or more, not {downscale}.")


def _read_deep(path: Path, downscale: float) -> np.ndarray:
    from skimage.transform import resize_local_mean  # Slow to import.

    _check_downscale(downscale)
    with opened(path) as image:
        values = np.asarray(ImageOps.exif_transpose(image), np.float32)
    values = _checked(path, values)
    shape = [max(1, round(side / downscale)) for side in values.shape]
    return values if downscale == 1 else resize_local_mean(values, shape).astype(np.float32)


def _load(path: Path, keys: Sequence[str] | None) -> np.ndarray | None:
    if not path.is_file():
        raise RayloomError(f"{path} {'is not a file' if path.exists() else 'does not exist'}. Check the path.")
    try:
        match path.suffix.lower():
            case ".txt" | ".csv":
                return _checked(path, _numbers_in(path))
            case ".npy":
                return _checked(path, np.lib.format.open_memmap(path, "r"))
            case ".npz":
                with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                    names = [name for name in archive.files if keys is None or name.lower() in keys]
                    return _checked(path, archive[names[0]]) if len(names) == 1 else None
            case ".tif" | ".tiff":  # Scanners write floats and 16 bits, which a picture would lose.
                from skimage.io import imread

                return _checked(path, imread(path))
    except (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        cause = str(error).partition(". ")[0].rstrip(".")
        raise RayloomError(f"Cannot read {path}: {cause}. Save it again as a plain array of numbers.") from None
    return read_grey(path)


def _numbers_in(path: Path) -> np.ndarray:
    """A row or a column of numbers, perhaps under a heading."""
    if path.stat().st_size > _LONGEST_TEXT:
        raise ValueError("it is too long for a list")
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), "replace")  # PowerShell and Excel write UTF-16.
    rows = [line.partition("#")[0] for line in text.replace("\N{MINUS SIGN}", "-").splitlines()]
    rows = [" ".join(rows)] if text.lstrip().startswith("[") else rows  # NumPy wraps the list that it prints.
    lines = [words for row in rows if (words := re.findall(r"[^\s,;\"'\[\]°]+", row))]
    if lines and lines[0][0][0].isalpha() and lines[0][0].lower() not in ("nan", "inf"):
        lines = lines[1:] or [list(dropwhile(lambda word: word[0].isalpha() or word in "=:", lines[0]))]
    commas = any(re.search(r"\d,\d", row) and re.search(r"\d[\s;]+-?\d", row) for row in rows)
    if commas or (len(lines) > 1 and max(map(len, lines)) > 1):
        raise ValueError("it has several columns, or commas for decimal points")
    return np.array([float(word) for words in lines for word in words])


def _checked(source: Source, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biufc" or array.size == 0:
        raise RayloomError(f"{name_of(source)} holds no numbers. Give a plain array of them.")
    check_room(name_of(source), array.shape, "Make it smaller first.")
    if not np.isfinite(array).all():
        raise RayloomError(f"{name_of(source)} holds NaN or infinity. Replace them, for example with np.nan_to_num.")
    return np.array(array, array.dtype.newbyteorder("="), order="C")
