"""The features and matches of a whole capture, kept on disk as they are found."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import count
from pathlib import Path

import numpy as np

from rayloom.base.processes import tell_parent
from rayloom.base.threads import in_parallel
from rayloom.capture.checkpoints import load_arrays, save_arrays
from rayloom.capture.sfm.features import Features, Search, find_features
from rayloom.capture.sfm.matching import verified_matches
from rayloom.capture.sfm.pairs import Pair, likeness_of
from rayloom.capture.shots import Shot, stations

_TOLERANCE = 0.003  # Of the side of a square image of the same area: 3 pixels at one megapixel.
_MIN_TOLERANCE = 1.5
_PAIRS_PER_FILE = 500
_PROMINENT, _ALL_PROMINENT = 2500, 60_000  # Features that are compared first: of each image, or of all if that is more.


class MatchedShots:
    """`links` holds the matches of the pairs that have some, and `tried` every pair that has been compared."""

    def __init__(self, shots: Sequence[Shot], images: Path, folder: Path, features: Sequence[Features]) -> None:
        folder.mkdir(exist_ok=True)
        self.folder, self.features = folder, features
        self.images = [images / shot.file for shot in shots]
        self.likeness = likeness_of([found.descriptors for found in features])
        for faces in stations(shots):  # The faces of a panorama do not overlap.
            self.likeness[np.ix_(faces, faces)] = -np.inf
        side = math.sqrt(np.median([math.prod(shot.size) for shot in shots]))
        self.tolerance = max(_MIN_TOLERANCE, _TOLERANCE * side)
        self._prominent = max(_PROMINENT, _ALL_PROMINENT // len(shots))
        self.links: dict[Pair, np.ndarray] = {}
        self.tried: set[Pair] = set()
        self._saved = {name: m for file in folder.glob("matches-*.npz") for name, m in load_arrays(file).items()}

    def match(self, pairs: Collection[Pair], title: str) -> None:
        named = {f"{i}-{j}": (i, j) for i, j in sorted(pairs)}
        names, done = [name for name in named if name not in self._saved], count()

        def match(name: str) -> np.ndarray:
            tell_parent([title, next(done) / len(names)])
            i, j = named[name]
            return verified_matches(self.features[i], self.features[j], self.tolerance, self._prominent)

        for start in range(0, len(names), _PAIRS_PER_FILE):
            batch = names[start : start + _PAIRS_PER_FILE]
            found = dict(zip(batch, in_parallel(match, batch), strict=True))
            save_arrays(self.folder / f"matches-{batch[0]}.npz", found)
            self._saved |= found
        self.tried.update(pairs)
        self.links.update({pair: self._saved[name] for name, pair in named.items() if len(self._saved[name])})

    def reject(self, pairs: Collection[Pair]) -> None:
        for pair in pairs:
            del self.links[pair]


def features_of(shots: Sequence[Shot], images: Path, folder: Path, search: Search) -> list[Features]:
    folder.mkdir(exist_ok=True)
    files, done = _feature_files(folder, len(shots)), count()

    def find(index: int) -> Features:
        shot, file, fraction = shots[index], files[index], next(done) / len(shots)
        if file.exists():
            return Features(**load_arrays(file))
        tell_parent(["Finding features", fraction])
        found = find_features(images / shot.file, search, images / shot.mask if shot.mask else None)
        save_arrays(file, found._asdict())
        return found

    return in_parallel(find, range(len(shots)))


def remembered_features(folder: Path, count: int, compute: Callable[[], Sequence[Features]]) -> list[Features]:
    """Saved matches are indices, so a run that continues needs the very features that they were found among."""
    folder.mkdir(exist_ok=True)
    files = _feature_files(folder, count)
    if not files[-1].exists():
        for file, found in zip(files, compute(), strict=True):
            save_arrays(file, found._asdict())
    return [Features(**load_arrays(file)) for file in files]


def _feature_files(folder: Path, count: int) -> list[Path]:
    return [folder / f"features-{index}.npz" for index in range(count)]
