"""What structure from motion found, in the form in which it leaves the child process."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rayloom.capture.shots import MIN_SHOTS

FEW_FEATURES = 150  # With fewer than these, an image rarely shares enough of them with its neighbours.
ONLY_TURNS = 0.9  # When this share of the pairs shows no depth, any poses would be made up.
LEAST_PARALLAX = 3.0  # Degrees. Cameras that are closer together have collapsed, or never moved.
_SURE_TEAR = 0.75


@dataclass(frozen=True)
class Placement:
    world_from_camera: list[list[float]]
    """3x4, with OpenCV's camera axes."""
    focal: float
    principal_point: tuple[float, float]
    radial: tuple[float, float]
    error: float
    """The mean reprojection error, in pixels."""
    depth: float
    """How far away the middle of the picture is."""


@dataclass(frozen=True)
class Solution:
    """Images are known by their index among the shots."""

    features: list[int]
    partners: list[int]
    """For each image, the number of others that it matches."""
    turning: float
    """The share of matching pairs between which the camera turned, or stood still, without moving."""
    placements: dict[int, Placement] = field(default_factory=dict)
    misplaced: list[int] = field(default_factory=list)
    """Images that got a pose which their own matches contradict. They have no placement."""
    leaps: list[int] = field(default_factory=list)
    """Images at which the camera seems to jump to another side of a subject that looks the same from there."""
    has_open_loop: bool = False
    """Whether the poses have drifted so far along a walk that its two ends do not fit together."""
    tear: float = 0
    """The strength of the best match that contradicts the poses by a wide angle. True neighbours' matches have 1."""
    torn: tuple[int, int] | None = None
    """The images of that match."""
    turntable: bool = False
    """Whether the subject turns before a still background."""
    links: list[tuple[int, int, int]] = field(default_factory=list)
    """Two images that match, and the number of their matches."""
    points: list[tuple[float, float, float]] = field(default_factory=list)
    colours: list[tuple[int, int, int]] = field(default_factory=list)

    @property
    def lost(self) -> list[int]:
        return [index for index in range(len(self.features)) if index not in self.placements]

    def places(self, images: Iterable[int]) -> bool:
        return all(index in self.placements for index in images)

    @property
    def is_usable(self) -> bool:
        return self.has_enough and self.parallax >= LEAST_PARALLAX

    @property
    def has_enough(self) -> bool:
        """A few poses out of many images would only hide that the capture has failed."""
        return len(self.placements) >= max(MIN_SHOTS, min(10, len(self.features) / 2))

    @property
    def is_folded(self) -> bool:
        return self.tear >= _SURE_TEAR

    @property
    def parallax(self) -> float:
        """The degrees that most of the cameras span, as seen from what they look at."""
        positions = np.array([placement.world_from_camera for placement in self.placements.values()])[..., 3]
        radius = np.quantile(np.linalg.norm(positions - np.median(positions, axis=0), axis=1), 0.75)
        return math.degrees(2 * math.atan2(radius, np.median([each.depth for each in self.placements.values()])))

    @property
    def lacks_texture(self) -> bool:
        return bool(np.median(self.features) < FEW_FEATURES)
